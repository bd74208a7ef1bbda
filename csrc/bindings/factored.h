// FactGraSS in one kernel, where that applies.
#pragma once

#include <ATen/core/Tensor.h>

namespace sjlt::bindings {

// `left` and `right` are (samples, tokens, features), and `right` has `appended` as one more
// feature. Returns nothing if the call needs PyTorch's own operations: off CUDA, in float64, under
// autograd or a transform, or with large masks.
std::optional<at::Tensor> project_factored(const at::Tensor& left, const at::Tensor& left_mask,
                                           const at::Tensor& right, const at::Tensor& right_mask,
                                           float appended, const std::optional<at::Tensor>& counted,
                                           int64_t k, int64_t c, const at::Tensor& spec);

}  // namespace sjlt::bindings
