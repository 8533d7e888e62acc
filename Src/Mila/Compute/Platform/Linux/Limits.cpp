#include <Mila/Compute/Platform/Linux/Limits.hpp>

#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <limits>
#include <locale>
#include <sstream>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

/// The kernel writes numbers in one way, whatever the program's locale.
template <class Stream> Stream plainText(const std::string& source) {
    Stream stream(source);
    stream.imbue(std::locale::classic());
    return stream;
}

/// The file's first word, if that is a number.
std::optional<std::size_t> numberIn(const std::string& path) {
    std::size_t value = 0;
    return plainText<std::ifstream>(path) >> value ? std::optional(value) : std::nullopt;
}

/// The number on the line that starts with `key`.
std::optional<std::size_t> numberIn(const std::string& path, const std::string& key) {
    auto file = plainText<std::ifstream>(path);
    for (std::string word; file >> word; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
        if (std::size_t value = 0; word == key && file >> value) {
            return value;
        }
    }
    return std::nullopt;
}

std::optional<std::size_t> least(std::optional<std::size_t> first, std::optional<std::size_t> second) {
    return first && second ? std::min(first, second) : std::max(first, second);
}

bool listsMemory(const std::string& names) { return (',' + names + ',').find(",memory,") != std::string::npos; }

/// What one group's limit leaves. The kernel drops cached files before it enforces that.
std::optional<std::size_t> roomInGroup(const std::string& folder, bool version2) {
    const auto limit = numberIn(folder + (version2 ? "/memory.max" : "/memory.limit_in_bytes"));
    if (!limit) {
        return std::nullopt;
    }
    std::size_t used = numberIn(folder + (version2 ? "/memory.current" : "/memory.usage_in_bytes")).value_or(0);
    for (const std::string cache : {"inactive_file", "active_file"}) {
        used -= std::min(used, numberIn(folder + "/memory.stat", version2 ? cache : "total_" + cache).value_or(0));
    }
    return *limit - std::min(*limit, used);
}

/// The process's group, from lines of the form `NUMBER:CONTROLLERS:PATH`.
std::string ownGroup(const std::string& root, bool version2) {
    auto file = plainText<std::ifstream>(root + "/proc/self/cgroup");
    for (std::string number, controllers, path;
         std::getline(file, number, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
        if (version2 ? controllers.empty() : listsMemory(controllers)) {
            return path;
        }
    }
    return {};
}

/// The least that the process's groups and their parents leave.
std::optional<std::size_t> roomInGroups(const std::string& root) {
    std::optional<std::size_t> room;
    auto mounts = plainText<std::ifstream>(root + "/proc/self/mountinfo");
    for (std::string line; std::getline(mounts, line);) {
        const std::size_t dash = line.find(" - cgroup");
        if (dash == std::string::npos) {
            continue;
        }
        std::string skipped;
        std::string topGroup;
        std::string folder;
        std::string type;
        std::string options;
        plainText<std::istringstream>(line) >> skipped >> skipped >> skipped >> topGroup >> folder;
        plainText<std::istringstream>(line.substr(dash)) >> skipped >> type >> skipped >> options;
        const bool version2 = type == "cgroup2";
        if (!version2 && !listsMemory(options)) {
            continue;
        }
        folder.insert(0, root);
        std::string below = ownGroup(root, version2); // A container's mount starts at its own group.
        below.erase(0, topGroup != "/" && below.starts_with(topGroup) ? topGroup.size() : 0);
        for (; below.find('/') != std::string::npos; below.erase(below.rfind('/'))) {
            room = least(room, roomInGroup(folder + below, version2));
        }
        room = least(room, roomInGroup(folder, version2));
    }
    return room;
}

std::optional<std::size_t> limitOn(decltype(RLIMIT_AS) resource) noexcept {
    rlimit limit{};
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? std::optional(limit.rlim_cur)
                                                                               : std::nullopt;
}

} // namespace

std::size_t totalMemory() noexcept {
    struct sysinfo machine{};
    return sysinfo(&machine) == 0 && machine.totalram != 0 ? machine.totalram * machine.mem_unit : std::size_t{1} << 46;
}

std::optional<std::size_t> availableMemory() { return availableMemoryUnder(""); }

std::optional<std::size_t> availableMemoryUnder(const std::string& root) {
    const auto kibibytes = numberIn(root + "/proc/meminfo", "MemAvailable:");
    return least(kibibytes ? std::optional(*kibibytes << 10) : std::nullopt, roomInGroups(root));
}

std::optional<std::size_t> addressRoom() {
    const auto limit = limitOn(RLIMIT_AS);
    if (!limit) {
        return std::nullopt;
    }
    const std::size_t used = numberIn("/proc/self/statm").value_or(0) * static_cast<std::size_t>(getpagesize());
    return *limit - std::min(*limit, used);
}

bool chargesForWritableSpace() noexcept {
    constexpr std::size_t neverOvercommit = 2;
    try {
        static constinit std::atomic<int> strict{-1}; // A guarded static could be left locked by a fork.
        if (strict < 0) {
            strict = numberIn("/proc/sys/vm/overcommit_memory") == neverOvercommit ? 1 : 0;
        }
        return strict != 0 || limitOn(RLIMIT_DATA);
    } catch (const std::bad_alloc&) {
        return true;
    }
}

} // namespace Mila::Dnn::Compute::Detail::System
