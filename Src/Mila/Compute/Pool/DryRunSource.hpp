#pragma once

#include <Mila/Compute/Pool/PageSource.hpp>

namespace Mila::Dnn::Compute {

/// Addresses with no memory behind them. It counts the driver calls that a GPU would get.
class DryRunSource final : public PageSource {
public:
    DryRunSource() noexcept : PageSource({Layout::stitchedRange, 2 * Detail::mebibyte, capacity}) {}

    Address reserve(std::size_t bytes) override {
        countCalls();
        return next_.fetch_add(bytes);
    }

    Handle create(std::size_t /*bytes*/) override {
        countCalls();
        return 0;
    }

    void map(Address /*address*/, std::size_t /*bytes*/, Handle /*page*/) override { countCalls(); }
    void enable(Address /*address*/, std::size_t /*bytes*/) override { countCalls(); }
    void unreserve(Address /*address*/, std::size_t /*bytes*/) noexcept override { countCalls(); }
    void destroy(Handle /*page*/) noexcept override { countCalls(); }
    void unmap(Address /*address*/, std::size_t /*bytes*/) noexcept override { countCalls(); }

private:
    static constexpr std::size_t capacity = std::size_t{1} << 44;

    // Above any real address, so that touching one faults.
    std::atomic<Address> next_{Address{1} << 60};
};

} // namespace Mila::Dnn::Compute
