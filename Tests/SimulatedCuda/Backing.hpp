// The system's memory that stands for a device's. Each system has a file for it.
#pragma once

#include <Mila/Compute/Platform/Socket.hpp>

namespace Simulated {

using Mila::Dnn::Compute::Detail::System::Descriptor;

/// Addresses that start on a device's page. They are inaccessible, unless `usable`.
std::uintptr_t takeAddresses(std::size_t bytes, bool usable);
void giveAddresses(std::uintptr_t address, std::size_t bytes);

/// A page of physical memory, which may be mapped at several addresses and in several processes.
class PageBacking {
public:
    /// What another process finds behind the page's descriptor.
    struct Label {
        std::uint64_t id; ///< Never used again.
        std::size_t bytes;
        int device;
    };

    explicit PageBacking(const Label& label);

    /// Another process's page. It can be mapped once.
    explicit PageBacking(Descriptor file);

    PageBacking(const PageBacking&) = delete;
    PageBacking& operator=(const PageBacking&) = delete;
    ~PageBacking();

    [[nodiscard]] const Label& label() const noexcept { return label_; }

    /// The caller owns the result. It is -1 if the process may open no more.
    Descriptor::Number share();

    /// Maps it within addresses that were taken, at first inaccessible.
    void map(std::uintptr_t address);
    static void allow(std::uintptr_t address, std::size_t bytes, bool writes);
    static void unmap(std::uintptr_t address, std::size_t bytes);

private:
    Label label_{};
    Descriptor file_;
    bool shared_ = false; ///< Another process may have it, so its bytes stay.
};

} // namespace Simulated
