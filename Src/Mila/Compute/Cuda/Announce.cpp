#include <Mila/Compute/Cuda/Announce.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

std::shared_ptr<void> announceCapture() {
    StreamTimeline::beforeCapture(nullptr);
    return processWide<Captures>().announce();
}

std::shared_ptr<void> Detail::announceSharedCapture(std::shared_ptr<void>& memory,
                                                    std::function<bool(CUstream)> belongs) {
    return std::make_shared<std::array<std::shared_ptr<void>, 2>>(
        std::array{announceCapture(), processWide<Graphs>().lend(memory, std::move(belongs))});
}

} // namespace Mila::Dnn::Compute
