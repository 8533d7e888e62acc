#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <functional>
#include <string_view>

namespace Mila::Dnn::Compute::Detail {

/// While it lives, `fork` on any thread calls its owner: before, to take its locks, and after, to release them.
/// So a child finds no lock held and no record half-written. Declare it last, after all that those calls use.
///
/// Newer owners are locked first and released last, since they may call older ones.
class ForkGuard {
public:
    /// The owner has `beforeFork()` and `afterFork(bool inChild)`, which do not throw or allocate.
    template <class Owner>
    explicit ForkGuard(Owner& owner, std::string_view kind = {})
        : kind_(kind), owner_(&owner), before_([](void* self) { static_cast<Owner*>(self)->beforeFork(); }),
          after_([](void* self, bool inChild) { static_cast<Owner*>(self)->afterFork(inChild); }) {
        enlist();
    }

    ForkGuard(const ForkGuard&) = delete;
    ForkGuard& operator=(const ForkGuard&) = delete;
    ~ForkGuard();

    /// Calls `visit` on each owner of that kind. Meanwhile none comes or goes, and nobody forks.
    static void forEachOwner(std::string_view kind, const std::function<void(void*)>& visit);

private:
    struct List;

    void enlist();

    std::string_view kind_;
    void* owner_;
    void (*before_)(void*);
    void (*after_)(void*, bool);
    ForkGuard* older_ = nullptr;
    ForkGuard* newer_ = nullptr;
};

} // namespace Mila::Dnn::Compute::Detail
