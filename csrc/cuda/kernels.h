// What the CUDA back end offers to the bindings.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/plan.h"

namespace sjlt::cuda {

struct Queue {
  cudaStream_t stream;
  int shared_per_block;
  bool is_hopper;
};

struct Launch {
  Job job;
  Plan plan;
  void* scratch;  // plan.scratch_bytes of device memory
  Queue queue;
};

cudaError_t project(const Launch& launch, const Seed& seed);
cudaError_t project(const Launch& launch, const Tables& tables);
cudaError_t transpose(const Launch& launch, const Seed& seed);
cudaError_t transpose(const Launch& launch, const Tables& tables);

// Writes the seeded matrix as (d, c) tables.
cudaError_t write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                         const Queue& queue);

}  // namespace sjlt::cuda
