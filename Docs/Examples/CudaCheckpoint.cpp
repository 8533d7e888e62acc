// Loads a safetensors checkpoint, such as GPT-2's model.safetensors, to the device, and checks every byte.
#include <Mila/Compute/Compute.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <fstream>

using namespace Mila::Dnn::Compute;

namespace {

template <class T> using HostView = TensorView<T, CpuMemoryResource>;

bool loadAndCheck(const std::filesystem::path& path) {
    // The file holds the header's size, a JSON header, and then the tensors' bytes.
    std::uint64_t headerBytes = 0;
    load(path, 0, HostView<std::uint64_t>(&headerBytes, 1));
    std::string header(std::min(headerBytes, std::filesystem::file_size(path)), ' ');
    load(path, sizeof headerBytes, HostView<char>(header.data(), header.size()));
    const std::uint64_t start = sizeof headerBytes + headerBytes;
    auto entries = nlohmann::json::parse(header);
    entries.erase("__metadata__");

    const Stream stream;
    const std::uint64_t allBytes = std::max<std::uint64_t>(std::filesystem::file_size(path) - start, 1);
    std::vector<std::pair<std::uint64_t, TensorBuffer<char, CudaDeviceMemoryResource>>> tensors;
    std::uint64_t loaded = 0;
    for (const auto& entry : entries) {
        const auto [from, to] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
        TensorBuffer<char, CudaDeviceMemoryResource> tensor(to - from, {}, stream);
        load(path, start + from, tensor, stream, [&](std::size_t done, std::size_t /*total*/) {
            fmt::print(stderr, "\r[{:<50}]", std::string((loaded + done) * 50 / allBytes, '#'));
        });
        loaded += tensor.bytes();
        tensors.emplace_back(start + from, std::move(tensor));
    }

    std::ifstream file(path, std::ios::binary);
    const bool same = std::ranges::all_of(tensors, [&](const auto& entry) {
        std::string wanted(entry.second.bytes(), 0);
        std::string arrived = wanted;
        file.seekg(static_cast<std::streamoff>(entry.first)).read(wanted.data(), std::ssize(wanted));
        copy(entry.second, HostView<char>(arrived.data(), arrived.size()), stream);
        return arrived == wanted;
    });
    fmt::print("\n{} tensors, {} bytes: {}\n", tensors.size(), loaded, same ? "every byte is right" : "WRONG");
    return same;
}

} // namespace

int main(int argc, char** argv) {
    try {
        return loadAndCheck(argc == 2 ? argv[1] : "model.safetensors") ? 0 : 1;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return 2;
    }
}
