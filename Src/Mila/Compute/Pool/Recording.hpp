#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <string>

namespace Mila::Dnn::Compute {

/// Writes the process's allocations and frees, and the order of its streams, to a trace for `mila-compute replay`. It
/// ends any earlier recording. Only the pools whose names contain `memory` are recorded, and slowed.
/// `MILA_COMPUTE_TRACE=PATH` and `MILA_COMPUTE_TRACE_MEMORY=NAME` do the same. The path is in UTF-8.
/// Throws `std::system_error`.
void startRecording(const std::string& path, std::string memory = {});

/// Ends the recording, if there is one.
void stopRecording() noexcept;

/// Marks the end of a step in the recording, if there is one.
void recordStep() noexcept;

namespace Detail {

/// A trace has no more stream numbers than this.
inline constexpr std::size_t mostRecordedStreams = 4096;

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
