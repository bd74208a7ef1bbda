#pragma once

#include <ATen/core/Tensor.h>

#include "core/matrix.h"

namespace sjlt::bindings {

// The unrounded projection of a checked list of CPU tensors.
at::Tensor project_list_on_cpu(at::TensorList inputs, at::IntArrayRef offsets, int64_t k, int64_t c,
                               const Seed& seed);

}  // namespace sjlt::bindings
