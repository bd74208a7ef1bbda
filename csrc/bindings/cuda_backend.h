// Runs jobs on PyTorch's current device and stream, with scratch space from its allocator.
#pragma once

#include <ATen/core/Tensor.h>

#include "cuda/plan.h"

namespace sjlt::bindings {

struct CudaBackend {
  static void run(const Job& job, const Seed& seed, bool transposed);
  static void run(const Job& job, const Tables& tables, bool transposed);
  static void write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs);
  // Raises an IndexError for a row outside [0, k). See the definition for when it looks.
  static void check_rows(const at::Tensor& indices, int64_t k);
};

}  // namespace sjlt::bindings
