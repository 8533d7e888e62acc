#include <Support/System.hpp>

#include <gtest/gtest.h>

#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>

namespace TestSystem {

std::filesystem::path ownProgram() { return std::filesystem::read_symlink("/proc/self/exe"); }

void setVariable(const char* name, const char* value) { value != nullptr ? setenv(name, value, 1) : unsetenv(name); }

bool isMapped(void* page) { return msync(page, 1, MS_ASYNC) == 0; }

void withPlugin(const std::string& name, const char* function, const std::function<void(void*)>& use) {
    void* plugin = dlopen((ownProgram().parent_path() / (name + ".so")).c_str(), RTLD_NOW | RTLD_LOCAL);
    ASSERT_NE(plugin, nullptr) << dlerror();
    use(dlsym(plugin, function));
    dlclose(plugin);
}

void dieAbruptly() {
    std::raise(SIGKILL);
    std::abort();
}

bool diedAbruptly(int status) { return testing::KilledBySignal(SIGKILL)(status); }

// By the name that it was started with, which may be an emulator's.
Child::Child(std::vector<std::string> arguments) {
    std::string program = testing::internal::GetArgvs().front();
    std::vector<char*> words{program.data()};
    for (std::string& argument : arguments) {
        words.push_back(argument.data());
    }
    words.push_back(nullptr);
    pid_t process = 0;
    if (posix_spawnp(&process, words[0], nullptr, nullptr, words.data(), environ) != 0) {
        throw std::runtime_error("cannot start another process");
    }
    process_ = process;
}

Child::~Child() {
    kill(static_cast<pid_t>(process_), SIGKILL);
    waitpid(static_cast<pid_t>(process_), nullptr, 0);
}

} // namespace TestSystem
