// What the tests ask of the operating system, on any of them.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace TestSystem {

std::filesystem::path ownProgram();

/// Null removes it. The value is in UTF-8.
void setVariable(const char* name, const char* value);

/// Whether the page at this address is reserved or in use.
bool isMapped(void* page);

/// Loads a library of the tests', calls `use` with its function, and unloads it. `name` lacks the ending.
void withPlugin(const std::string& name, const char* function, const std::function<void(void*)>& use);

/// Ends this process at once, as a crash or the system would.
[[noreturn]] void dieAbruptly();
bool diedAbruptly(int status);

/// This program again, with other arguments. It is killed with this object.
class Child {
public:
    explicit Child(std::vector<std::string> arguments);
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child();

private:
    std::intptr_t process_ = 0;
};

} // namespace TestSystem
