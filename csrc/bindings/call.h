// Turns tensors into the plain structs that the back ends take.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/job.h"

namespace sjlt::bindings {

// A job, with the tensors that keep its memory alive.
struct Call {
  at::Tensor input;
  at::Tensor output;
  Job job;
};

void check_matrix_sizes(int64_t d, int64_t k, int64_t c);

// Checks the input and allocates the output. It copies the input only if its other dimensions
// cannot be described by two strides.
Call prepare_call(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, bool transposed,
                  bool unrounded);

}  // namespace sjlt::bindings
