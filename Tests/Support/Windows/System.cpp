#include <Mila/Compute/Platform/File.hpp>
#include <Mila/Compute/Platform/Windows/Calls.hpp>
#include <Support/System.hpp>

#include <gtest/gtest.h>

// After windows.h, whose macros the public headers must bear.
#include <Mila/Compute/Compute.hpp>

namespace TestSystem {

using namespace Mila::Dnn::Compute::Detail::System;

constexpr UINT killed = 137;

std::filesystem::path ownProgram() {
    std::wstring path(32768, L'\0');
    path.resize(GetModuleFileNameW(nullptr, path.data(), oneCallOf(path.size())));
    return path;
}

void setVariable(const char* name, const char* value) {
    SetEnvironmentVariableW(pathOf(name).c_str(), value != nullptr ? pathOf(value).c_str() : nullptr);
}

bool isMapped(void* page) {
    MEMORY_BASIC_INFORMATION around{};
    return VirtualQuery(page, &around, sizeof around) != 0 && around.State != MEM_FREE;
}

void withPlugin(const std::string& name, const char* function, const std::function<void(void*)>& use) {
    HMODULE plugin = LoadLibraryW((ownProgram().parent_path() / (name + ".dll")).c_str());
    ASSERT_NE(plugin, nullptr) << GetLastError();
    use(reinterpret_cast<void*>(GetProcAddress(plugin, function)));
    FreeLibrary(plugin);
}

void dieAbruptly() {
    TerminateProcess(GetCurrentProcess(), killed);
    std::abort();
}

bool diedAbruptly(int status) { return status == static_cast<int>(killed); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): Linux needs them writable.
Child::Child(std::vector<std::string> arguments) {
    std::wstring line = L'"' + ownProgram().native() + L'"';
    for (const std::string& argument : arguments) {
        line += L' ' + pathOf(argument).native();
    }
    STARTUPINFOW startup{};
    startup.cb = sizeof startup;
    PROCESS_INFORMATION child{};
    if (!CreateProcessW(nullptr, line.data(), nullptr, nullptr, FALSE, 0, nullptr, nullptr, &startup, &child)) {
        failTo("start another process");
    }
    CloseHandle(child.hThread);
    process_ = numberOf(child.hProcess);
}

Child::~Child() {
    const Descriptor process(process_);
    TerminateProcess(handleOf(process), killed);
    WaitForSingleObject(handleOf(process), INFINITE);
}

} // namespace TestSystem
