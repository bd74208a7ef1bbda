// What the CUDA back end offers to the bindings.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/plan.h"

namespace sjlt::cuda {

struct Launch {
  Job job;
  Plan plan;
  void* scratch;  // plan.scratch_bytes of device memory
  int shared_per_block;
  cudaStream_t stream;
};

cudaError_t project(const Launch& launch, const Seed& seed);
cudaError_t project(const Launch& launch, const Tables& tables);
cudaError_t transpose(const Launch& launch, const Seed& seed);
cudaError_t transpose(const Launch& launch, const Tables& tables);

// Writes the seeded matrix as (d, c) tables.
cudaError_t write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                         cudaStream_t stream);

}  // namespace sjlt::cuda
