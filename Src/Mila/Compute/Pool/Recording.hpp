#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <string>

namespace Mila::Dnn::Compute {

/// Writes every allocation and free of the process to a trace, for `mila-compute replay`, and ends any
/// earlier recording. `MILA_COMPUTE_TRACE=PATH` does the same. Throws `std::system_error`.
void startRecording(const std::string& path);

/// Ends the recording, if there is one.
void stopRecording() noexcept;

/// Marks the end of a step in the recording, if there is one.
void recordStep() noexcept;

namespace Detail {

/// While it lives, this thread's allocations are recorded under a budget's name.
class BudgetLabel {
public:
    explicit BudgetLabel(const std::string& name) noexcept;
    BudgetLabel(const BudgetLabel&) = delete;
    BudgetLabel& operator=(const BudgetLabel&) = delete;
    ~BudgetLabel();

private:
    const std::string* outer_;
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
