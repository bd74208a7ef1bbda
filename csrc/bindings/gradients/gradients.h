// Single CUDA kernels for the usual calls on gradients. Call each only if its `can_`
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

// As `token_sums` in sjlt/_core/tokens.py. It takes aligned (samples, tokens, features).
bool can_sum_tokens(const at::Tensor& terms, const std::optional<at::Tensor>& factors);
at::Tensor sum_tokens(const at::Tensor& terms, const std::optional<at::Tensor>& factors);

// For `depthwise_sums` there. It takes (images, height, width, an even number of channels), and for
// each of the two axes the taps, stride, padding and dilation.
bool can_sum_depthwise(const at::Tensor& x, const at::Tensor& delta);
at::Tensor sum_depthwise(const at::Tensor& x, const at::Tensor& delta,
                         const std::array<std::array<int, 4>, 2>& axes);

// As `project_tokens` there. It takes aligned, contiguous tokens of at most 32 tiles, and no
// float64.
bool can_project_tokens(const at::Tensor& tokens, int64_t k);
at::Tensor project_tokens(const at::Tensor& tokens, int64_t k, int64_t seed);

}  // namespace sjlt::bindings
