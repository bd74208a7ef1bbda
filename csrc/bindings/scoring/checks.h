// Keeps a direct call of a kernel within its memory.
#pragma once

#include "bindings/call.h"

namespace sjlt::bindings {

inline void check_dense(const char* name, const at::Tensor& tensor, at::ScalarType dtype,
                        at::IntArrayRef sizes, const at::Tensor& input) {
  check_same_device(name, tensor, input);
  TORCH_CHECK_VALUE(
      tensor.scalar_type() == dtype && tensor.sizes() == sizes && tensor.is_contiguous(), name,
      " must be a contiguous ", sizes, " of ", dtype, ", but is ", tensor.sizes(), " of ",
      tensor.scalar_type());
}

}  // namespace sjlt::bindings
