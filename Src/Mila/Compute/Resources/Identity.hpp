#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <memory_resource>

namespace Mila::Dnn::Compute::Detail {

/// For `self.do_is_equal(other)`: whether `other` answers with this call too, and gives the same `identity`.
/// Unlike `dynamic_cast`, it works for objects that were made in code without run-time type information.
bool hasSameIdentity(const std::pmr::memory_resource& self, const void* identity,
                     const std::pmr::memory_resource& other) noexcept;

} // namespace Mila::Dnn::Compute::Detail
