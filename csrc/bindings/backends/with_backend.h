// Chooses the back end for a tensor's device.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "bindings/backends/cpu_backend.h"
#include "bindings/backends/cuda_backend.h"

namespace sjlt::bindings {

inline bool has_backend(const at::Tensor& input) {
#ifdef SJLT_WITH_CUDA
  if (input.is_cuda()) return true;
#endif
  return input.is_cpu();
}

template <class Body>
auto with_backend(const at::Tensor& input, const Body& body) {
  const c10::DeviceGuard guard(input.device());
#ifdef SJLT_WITH_CUDA
  if (input.is_cuda()) return body(CudaBackend{});
#endif
  TORCH_CHECK(input.is_cpu(), "sjlt has no native kernel for ", input.device());
  return body(CpuBackend{});
}

}  // namespace sjlt::bindings
