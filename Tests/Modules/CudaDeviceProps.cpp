import Compute.CudaDeviceProps;

using namespace Mila::Dnn::Compute;

int main() {
    CudaDeviceProps props;
    props.major = 8;
    props.minor = 6;
    props.setAttribute(CudaDeviceAttribute::WarpSize, 32);
    const bool reloads = devicesFromJson(toJson({&props, 1})).front() == props;
    return reloads && props.getComputeCapabilityLabel().compare("sm_86") == 0 ? 0 : 1;
}
