#include "OwnBuffers.hpp"

#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <string_view>

namespace Mila::Python {

// Tensors are made in libtorch_cpu, whatever their device. Of libtorch_cuda's calls, only resizing is for a tensor.
bool wantsOwnBuffer(const void* caller) {
    struct Answer {
        const void* caller = nullptr;
        bool own = false;
    };
    thread_local constinit std::array<Answer, 61> known{}; // The loader takes a millisecond to find a name.
    Answer& answer = known[reinterpret_cast<std::uintptr_t>(caller) % known.size()];
    if (Dl_info code{}; answer.caller != caller) {
        answer = {caller, dladdr(caller, &code) != 0 &&
                              std::string_view(code.dli_fname).ends_with("libtorch_cuda.so") &&
                              std::string_view(code.dli_sname != nullptr ? code.dli_sname : "").find("resize") ==
                                  std::string_view::npos};
    }
    return answer.own;
}

} // namespace Mila::Python
