// What a pool does around a fork.
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Regions.hpp>

namespace Mila::Dnn::Compute {

// A source that the child loses may hold the pool's locks over a driver's call, and the driver has locks of its own
// around a fork. So that pool is not stopped, but for its figures.
void Pool::beforeFork() noexcept {
    if (!source_->shape().lostInFork) {
        growth_->mutex().lock();
        partitions_.lockAll();
        context_.extensibles.mutex().lock();
        growth_->lostMutex().lock();
    }
    regions_->mutex().lock();
    context_.usage.mutex().lock();
    handlerMutex_.lock();
}

void Pool::afterFork(bool inChild) noexcept {
    handlerMutex_.unlock();
    context_.usage.mutex().unlock();
    regions_->mutex().unlock();
    if (source_->shape().lostInFork) {
        if (inChild) {
            divert(forGood, lost_ = true);
        }
        return;
    }
    if (inChild) {
        growth_->forgetOtherThreads();
    }
    growth_->lostMutex().unlock();
    context_.extensibles.mutex().unlock();
    partitions_.unlockAll(inChild);
    growth_->mutex().unlock();
    if (inChild) {
        sleeper_.forgetOtherThreads();
    }
}

} // namespace Mila::Dnn::Compute
