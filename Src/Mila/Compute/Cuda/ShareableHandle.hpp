// The kind of handle by which this system passes a page of device memory to another process.
#pragma once

#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Platform/Socket.hpp>

#include <cuda.h>

namespace Mila::Dnn::Compute::Detail {

inline constexpr CUmemAllocationHandleType shareableHandle =
    System::isWindows ? CU_MEM_HANDLE_TYPE_WIN32 : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

inline void askForShareableHandles(CUmemAllocationProp& kind, const CudaDeviceProps& props) {
    if (props.attribute(System::isWindows ? CudaDeviceAttribute::HandleTypeWin32HandleSupported
                                          : CudaDeviceAttribute::HandleTypePosixFileDescriptorSupported) == 1) {
        kind.requestedHandleTypes = shareableHandle;
        kind.win32HandleMetaData = System::sharingAttributes();
    }
}

} // namespace Mila::Dnn::Compute::Detail
