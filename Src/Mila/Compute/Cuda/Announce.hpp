#pragma once

#include <functional>
#include <memory>

struct CUstream_st;

namespace Mila::Dnn::Compute {

/// Keep the result over a capture by code that does not link `Mila::Compute`, since the pools cannot see
/// that begin. Keep it no longer: meanwhile, memory cannot change streams.
[[nodiscard]] std::shared_ptr<void> announceCapture();

namespace Detail {

/// As `announceCapture`, for graphs that never run at once: all that are captured with one `memory` reuse each
/// other's freed blocks. It starts as null, and must be kept for as long as they can be launched.
/// `belongs` tells the streams of this capture.
[[nodiscard]] std::shared_ptr<void> announceSharedCapture(std::shared_ptr<void>& memory,
                                                          std::function<bool(CUstream_st*)> belongs);

} // namespace Detail
} // namespace Mila::Dnn::Compute
