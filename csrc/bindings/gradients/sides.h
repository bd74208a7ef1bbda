// The two-sided method's projection of each token's features.
#pragma once

#include <ATen/core/Tensor.h>

namespace sjlt::bindings {

// Python's Side, which says when the factors are applied.
struct Side {
  int64_t size;
  int64_t shrunk_size;
  int64_t seed;
  std::optional<at::Tensor> factors;  // on the tokens' device, and in their dtype
};

// Shrinks the last dimension, unless it has that size already.
at::Tensor shrunk(const at::Tensor& tokens, const Side& side);
// The same, and also with the factors of a side that keeps its size.
at::Tensor finished(const at::Tensor& tokens, const Side& side);

}  // namespace sjlt::bindings
