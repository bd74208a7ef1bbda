// Single kernels for the usual calls of GraSS and FactGraSS. Each returns nothing if the call needs
// PyTorch's own operations: off CUDA, under autograd or a transform, or outside its limits.
#pragma once

#include <ATen/core/Tensor.h>

namespace sjlt::bindings {

// These columns of the tensors' flattened concatenation. It takes one dtype, and no copy.
std::optional<at::Tensor> gather_columns(const std::vector<at::Tensor>& inputs,
                                         const at::Tensor& columns);

// `left` and `right` are (samples, tokens, features), and `right` has `appended` as one more
// feature. It takes small masks, and no float64.
std::optional<at::Tensor> project_factored(const at::Tensor& left, const at::Tensor& left_mask,
                                           const at::Tensor& right, const at::Tensor& right_mask,
                                           float appended, const std::optional<at::Tensor>& counted,
                                           int64_t k, int64_t c, const at::Tensor& spec);

}  // namespace sjlt::bindings
