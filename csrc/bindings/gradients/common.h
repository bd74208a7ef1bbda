// What the work on per-sample gradients shares. It runs on any device: where no kernel suits, it
// uses PyTorch's own operations.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>

#include "bindings/backends/with_backend.h"
#include "bindings/call.h"
#include "cuda/plan/factored.h"

namespace sjlt::bindings {

// Sketches have no derivatives. Going past autograd also makes each view several times as quick.
struct WithoutAutograd {
  c10::NoGradGuard no_grad;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
};

inline bool suits_kernels(const at::Tensor& tensor) {
  return has_backend(tensor) && is_plain_memory(tensor);
}

inline bool suits_cuda_kernels(const at::Tensor& tensor) {
  return tensor.is_cuda() && suits_kernels(tensor);
}

// For a tensor that suits CUDA's kernels, which none does in a build without them.
template <class Body>
void with_cuda_backend([[maybe_unused]] const at::Tensor& input,
                       [[maybe_unused]] const Body& body) {
#ifdef SJLT_WITH_CUDA
  const c10::DeviceGuard guard(input.device());
  body(CudaBackend{});
#endif
}

// Whether dimension `dim` is contiguous, and always starts and ends at a multiple of kWordBytes.
inline bool is_in_words(const at::Tensor& tensor, int64_t dim) {
  int64_t steps = tensor.size(dim);
  for (int64_t other = 0; other < tensor.dim(); ++other) {
    if (other != dim && tensor.size(other) > 1) steps |= tensor.stride(other);
  }
  const auto address = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  return tensor.stride(dim) == 1 &&
         (address | steps * tensor.element_size()) % cuda::kWordBytes == 0;
}

// Of the fewest pieces that make up the length, if they are about equal.
inline int64_t even_size(int64_t length, int64_t max_size) {
  return ceil_div(length, ceil_div(length, std::max<int64_t>(1, max_size)));
}

// At most `size` places from `first` on.
inline at::Tensor span_of(const at::Tensor& tensor, int64_t dim, int64_t first, int64_t size) {
  if (size >= tensor.size(dim) && first == 0) return tensor;
  return tensor.narrow(dim, first, std::min(size, tensor.size(dim) - first));
}

inline int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

}  // namespace sjlt::bindings
