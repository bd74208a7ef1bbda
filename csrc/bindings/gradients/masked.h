// Single CUDA kernels for the usual calls of GraSS and FactGraSS. Call each only if its `can_`
// function agrees. That refuses what needs PyTorch's own operations: tensors off CUDA, under
// autograd or a transform, or outside the kernel's limits.
#pragma once

#include "bindings/call.h"

namespace sjlt::bindings {

// These columns of the tensors' flattened concatenation. It takes one dtype, and no copy.
bool can_gather_columns(const std::vector<at::Tensor>& inputs, const at::Tensor& columns);
at::Tensor gather_columns(const std::vector<at::Tensor>& inputs, const at::Tensor& columns);

// As `factgrass` in sjlt/_core/grass.py. It takes a seeded matrix, small masks, and no float64.
bool can_project_factored(const MatrixArguments& matrix, const at::Tensor& left,
                          const at::Tensor& left_mask, const at::Tensor& right,
                          const at::Tensor& right_mask, const std::optional<at::Tensor>& counted);
at::Tensor project_factored(const MatrixArguments& matrix, const at::Tensor& left,
                            const at::Tensor& left_mask, const at::Tensor& right,
                            const at::Tensor& right_mask, float appended,
                            const std::optional<at::Tensor>& counted);

}  // namespace sjlt::bindings
