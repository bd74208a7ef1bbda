// The current GPU: its limits, its stream, its scratch space and its errors.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/kernels.h"

namespace sjlt::bindings {

struct Gpu : cuda::Device {
  int generation;
  int float64_slowdown;  // beside float32

  cuda::Queue queue() const {
    return {c10::cuda::getCurrentCUDAStream(), shared_per_block, generation == 9};
  }
};

const Gpu& current_device();

void check_launch(cudaError_t error);

inline c10::DataPtr scratch_space(int64_t bytes) {
  return bytes > 0 ? c10::cuda::CUDACachingAllocator::get()->allocate(bytes) : c10::DataPtr();
}

inline bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace sjlt::bindings
