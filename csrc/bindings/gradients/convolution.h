// Each sample's gradient of a convolution's weight, in parts that take little memory.
#pragma once

#include <functional>

#include "bindings/gradients/outer.h"

namespace sjlt::bindings {

// Python's Convolved. Tensors are (samples, images of each, channels, positions...).
struct Convolved {
  at::Tensor x;
  at::Tensor delta;
  std::vector<int> kernel;
  std::vector<int> stride;
  std::vector<int> padding;  // at the start
  std::vector<int> dilation;
  int64_t groups;
  int64_t max_bytes;  // of patches and gradients at once
  bool allows_tf32;
};

// A part is a term of the gradients of some samples, from the first on. A large image gives several
// terms for the same samples. Each goes to one of these.
struct PartReceivers {
  std::function<void(int64_t first_sample, const Outer& product)> of_product;
  std::function<void(int64_t first_sample, const at::Tensor& values)> of_formed;
};

void for_each_part(const Convolved& convolved, const PartReceivers& receivers);

}  // namespace sjlt::bindings
