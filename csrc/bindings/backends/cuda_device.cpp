#include "bindings/backends/cuda_device.h"

#include <array>
#include <optional>
#include <string>

#include "bindings/backends/cuda_backend.h"

namespace sjlt::bindings {
namespace {

int device_attribute(cudaDeviceAttr attribute,
                     c10::DeviceIndex index = c10::cuda::current_device()) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, index));
  return value;
}

std::optional<Gpu> pretended;

const Gpu& gpu_at(c10::DeviceIndex index) {
  if (pretended) return *pretended;
  thread_local std::array<Gpu, C10_COMPILE_TIME_MAX_GPUS> devices{};
  Gpu& device = devices.at(index);
  if (device.num_sms == 0) {
    // Memory moves its bus's width twice a cycle, and clocks are in kHz.
    const int64_t bandwidth = int64_t{device_attribute(cudaDevAttrMemoryClockRate, index)} *
                              device_attribute(cudaDevAttrGlobalMemoryBusWidth, index) / 4'000'000;
    device = {{device_attribute(cudaDevAttrMultiProcessorCount, index),
               device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, index),
               device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index),
               device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
               device_attribute(cudaDevAttrClockRate, index) / 1000, static_cast<int>(bandwidth)},
              device_attribute(cudaDevAttrComputeCapabilityMajor, index),
              device_attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio, index)};
  }
  return device;
}

}  // namespace

const Gpu& current_device() { return gpu_at(c10::cuda::current_device()); }

void check_launch(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    const std::string arch = c10::str(device_attribute(cudaDevAttrComputeCapabilityMajor), '.',
                                      device_attribute(cudaDevAttrComputeCapabilityMinor));
    TORCH_CHECK(false, "sjlt was not built for this GPU (compute capability ", arch,
                "). In its source folder, run: TORCH_CUDA_ARCH_LIST=", arch,
                " pip install --no-build-isolation --no-deps --force-reinstall .");
  }
  C10_CUDA_CHECK(error);
}

const cuda::Device& CudaBackend::limits_of(c10::DeviceIndex index) { return gpu_at(index); }

void CudaBackend::pretend_limits(const cuda::Device& limits) {
  pretended = Gpu{limits, current_device().generation, current_device().float64_slowdown};
}

}  // namespace sjlt::bindings
