#include <Mila/Compute/Pool/Lanes/Partitions.hpp>

namespace Mila::Dnn::Compute::Detail {

Lane& Partitions::laneOf(Timeline& timeline) {
    if (&timeline == context_->everything.get()) {
        if (const Lane* lane = streamless(); lane != nullptr && lane->hasCallers()) {
            Seat::moveApart();
        }
        if (streamless() == nullptr) {
            if (const Mutex::Guard guard(mutex_); streamless() == nullptr) {
                streamless_[Seat::ofThisThread()] = &main_->openStreamless(timeline);
            }
        }
        return *streamless();
    }
    if (timeline.partition() == 0) {
        return main_->laneOf(timeline);
    }
    const Mutex::Guard guard(mutex_);
    auto known = others_.find(timeline.partition());
    if (known == others_.end()) {
        std::map<std::uint64_t, std::shared_ptr<Partition>> fresh{
            {timeline.partition(), nullptr}}; // A partition that is made cannot just be dropped.
        fresh.begin()->second = std::make_shared<Partition>(store_);
        known = others_.insert(fresh.extract(fresh.begin())).position;
    }
    return known->second->laneOf(timeline);
}

std::vector<std::shared_ptr<Partition>> Partitions::all() {
    std::vector partitions{main_};
    const Mutex::Guard guard(mutex_);
    for (const auto& [number, other] : others_) {
        partitions.push_back(other);
    }
    return partitions;
}

// One that another thread has from `all` stays for now.
bool Partitions::mergeClosed() {
    const Mutex::Guard guard(mutex_);
    return std::erase_if(others_, [this](const auto& entry) {
               return entry.second.use_count() == 1 && entry.second->dissolveInto(*main_);
           }) != 0;
}

std::shared_ptr<Partition> Partitions::find(std::uint64_t number) {
    const Mutex::Guard guard(mutex_);
    const auto known = others_.find(number);
    return known != others_.end() ? known->second : nullptr;
}

std::size_t Partitions::bytesOf(std::uint64_t number) {
    std::size_t bytes = 0;
    if (const auto partition = find(number)) {
        bytes = partition->commons().bytes();
        partition->forEachLane([&bytes](const Lane& lane) { bytes += lane.bytes(); });
    }
    return bytes;
}

std::map<std::uint64_t, std::vector<Span>> Partitions::survey() {
    const auto spansOf = [](Partition& partition) {
        Survey survey;
        partition.forEachLane([&](Lane& lane) { lane.survey(survey); });
        partition.commons().survey(survey);
        return survey.spans();
    };
    const Mutex::Guard guard(mutex_);
    std::map<std::uint64_t, std::vector<Span>> spans{{0, spansOf(*main_)}};
    for (const auto& [number, other] : others_) {
        spans[number] = spansOf(*other);
    }
    return spans;
}

void Partitions::lockAll() noexcept MILA_UNCHECKED_LOCKS {
    mutex_.lock();
    main_->mutex().lock();
    std::ranges::for_each(others_, [](const auto& entry) { entry.second->mutex().lock(); });
    store_.mutex().lock();
    std::ranges::for_each(store_.all(), [](Lane& lane) { lane.lock.lock(); });
    main_->commons().lock.lock();
    std::ranges::for_each(others_, [](const auto& entry) { entry.second->commons().lock.lock(); });
}

void Partitions::unlockAll(bool inChild) noexcept MILA_UNCHECKED_LOCKS {
    for (Lane& lane : store_.all()) {
        if (inChild) {
            lane.forgetOtherThreads();
        }
        lane.lock.unlock();
    }
    store_.mutex().unlock();
    const auto unlock = [](Partition& partition) { partition.commons().lock.unlock(), partition.mutex().unlock(); };
    unlock(*main_);
    std::ranges::for_each(others_, [&](const auto& entry) { unlock(*entry.second); });
    mutex_.unlock();
}

std::size_t Partitions::metadataBytes() {
    std::size_t bytes = store_.retiredBytes();
    forEach([&bytes](Partition& partition) { bytes += sizeof(Partition) + partition.commons().metadataBytes(); });
    forEachLane([&bytes](Lane& lane) { bytes += lane.metadataBytes(); });
    return bytes;
}

} // namespace Mila::Dnn::Compute::Detail
