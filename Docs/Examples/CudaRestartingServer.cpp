// A server that restarts finds its weights still on the card, because another process holds them.
// usage: PROGRAM FILE. It loads the file as the weights, and then starts itself twice as the server.
#include <Mila/Compute/Compute.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <numeric>

using namespace Mila::Dnn::Compute;

namespace {

constexpr const char* tokenVariable = "WEIGHTS_TOKEN"; // Other users can read a command line, but not the environment.

std::size_t sumOf(TensorView<const std::uint8_t, CudaDeviceMemoryResource> weights) {
    TensorBuffer<std::uint8_t, CpuMemoryResource> onHost(weights.size());
    copy(weights, onHost);
    return std::accumulate(onHost.data(), onHost.data() + onHost.size(), std::size_t{0});
}

void serve(const char* token) {
    const Import held(token, Access::readOnly);
    const auto table = nlohmann::json::parse(held.note());
    const TensorView<const std::uint8_t, CudaDeviceMemoryResource> weights(
        held.translate<std::uint8_t>(table["address"]), table["bytes"].get<std::size_t>());
    fmt::print("server {} found {} bytes of weights, and loaded none\n", getpid(), weights.size());
    std::fflush(stdout);
    if (sumOf(weights) == table["sum"]) {
        std::raise(SIGKILL); // It crashes, with the weights open.
    }
}

bool runServer(char** arguments) {
    const pid_t server = fork();
    if (server == 0) {
        execv("/proc/self/exe", arguments);
        _exit(1);
    }
    int status = 0;
    return waitpid(server, &status, 0) == server && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
}

} // namespace

int main(int argc, char** argv) {
    if (const char* token = std::getenv(tokenVariable)) {
        serve(token);
        return 1;
    }
    if (argc != 2) {
        fmt::print(stderr, "usage: {} FILE\n", argv[0]);
        return 2;
    }
    const Region<CudaDeviceMemoryResource> region("weights");
    TensorBuffer<std::uint8_t, Region<CudaDeviceMemoryResource>> weights(std::filesystem::file_size(argv[1]), region);
    load(argv[1], 0, weights);

    const nlohmann::json table{{"address", reinterpret_cast<Address>(weights.data())},
                               {"bytes", weights.size()},
                               {"sum", sumOf(weights.view())}};
    const Export shared(region, Access::readOnly, {}, table.dump());
    setenv(tokenVariable, shared.token().c_str(), 1);
    const bool served = runServer(argv);
    return served && runServer(argv) ? 0 : 1; // The second one is the restart.
}
