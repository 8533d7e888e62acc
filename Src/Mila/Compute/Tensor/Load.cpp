#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Tensor/Load.hpp>

#include <fmt/format.h>

namespace Mila::Dnn::Compute {

void Detail::loadRange(const std::filesystem::path& path, std::uint64_t offset, const MemoryRun& to,
                       const StreamRef& stream, const Progress& progress) {
    const auto file = System::File::toRead(path);
    if (const std::uint64_t size = file.size(); offset > size || to.bytes > size - offset) {
        throw std::out_of_range(fmt::format("{} is too short: it has {} bytes, and {} were asked for from offset {}",
                                            file.name(), size, to.bytes, offset));
    }
    const auto read = [&](const RunPart& part) {
        file.read(part.bytes.data(), part.bytes.size(), offset + part.offset);
    };
    relayThroughHost({&to, 1}, false, read, stream, progress, cachedFileGrain);
}

} // namespace Mila::Dnn::Compute
