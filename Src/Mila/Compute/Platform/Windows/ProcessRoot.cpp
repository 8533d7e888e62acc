// The root lies in a section of memory that is named after the process. It is never closed, and goes with the process.
#include <Mila/Compute/Platform/ProcessRoot.hpp>
#include <Mila/Compute/Platform/Windows/Calls.hpp>

namespace Mila::Dnn::Compute::Detail::System {

std::atomic<void*>& findProcessRoot() {
    // The pools hold pointers to the code of the library that made them, so none may be unloaded.
    static const char withinThisCopy = 0;
    HMODULE self = nullptr;
    GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, &withinThisCopy, &self);

    // With the time of its start, since an earlier process may have had this number.
    FILETIME started{};
    FILETIME unused{};
    GetProcessTimes(GetCurrentProcess(), &started, &unused, &unused, &unused);
    const std::string name = "Local\\" MILA_COMPUTE_FAMILY "-" MILA_COMPUTE_RELEASE "-" +
                             std::to_string(processNumber()) + "-" +
                             std::to_string(std::bit_cast<std::uint64_t>(started));
    HANDLE section = CreateFileMappingA(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE, 0, sizeof(void*), name.c_str());
    void* root = section != nullptr ? MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, 0) : nullptr;
    if (root == nullptr) {
        failTo("share MilaCompute's state between the libraries of this process");
    }
    return *static_cast<std::atomic<void*>*>(root);
}

} // namespace Mila::Dnn::Compute::Detail::System
