// The two passes of a cross-entropy, as operators, so that tracers and dispatch modes see them.
// sjlt/_core/cross_entropy.py joins them for autograd.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "bindings/backends/with_backend.h"
#include "bindings/call.h"

namespace sjlt::bindings {
namespace {

// As the kernels read them.
at::Tensor checked_logits(const at::Tensor& logits) {
  TORCH_CHECK_VALUE(logits.dim() == 3 && logits.numel() > 0,
                    "logits must be (texts, tokens, classes) and not empty, but are ",
                    logits.sizes());
  return logits.stride(2) == 1 ? logits : logits.contiguous();
}

at::Tensor checked(const char* name, const at::Tensor& tensor, at::ScalarType dtype,
                   at::IntArrayRef sizes, const at::Tensor& logits) {
  check_same_device(name, tensor, logits);
  TORCH_CHECK_VALUE(tensor.scalar_type() == dtype && tensor.sizes() == sizes, name, " must be ",
                    sizes, " of ", dtype, ", but are ", tensor.sizes(), " of ",
                    tensor.scalar_type());
  return tensor.contiguous();
}

CrossEntropyJob job_of(const at::Tensor& logits, const at::Tensor& labels,
                       const at::Tensor& normalisers, const at::Tensor& losses) {
  return {view_of(logits),
          dtype_of(logits),
          labels.numel(),
          logits.size(1),
          logits.size(2),
          labels.const_data_ptr<int64_t>(),
          view_of(normalisers).data,
          view_of(losses).data,
          nullptr};
}

std::tuple<at::Tensor, at::Tensor> cross_entropies(const at::Tensor& given_logits,
                                                   const at::Tensor& given_labels) {
  const at::Tensor logits = checked_logits(given_logits);
  const at::IntArrayRef rows = logits.sizes().slice(0, 2);
  const at::Tensor labels = checked("labels", given_labels, at::kLong, rows, logits);
  const at::Tensor losses = at::empty(rows, logits.options().dtype(sum_type(logits)));
  const at::Tensor normalisers = at::empty({rows[0], rows[1], 2}, losses.options());
  const CrossEntropyJob job = job_of(logits, labels, normalisers, losses);
  with_backend(logits, [&](auto backend) { backend.cross_entropies(job); });
  return {losses, normalisers};
}

// `given_weights` are the gradients of the losses.
at::Tensor cross_entropy_gradients(const at::Tensor& given_logits, const at::Tensor& given_labels,
                                   const at::Tensor& given_normalisers,
                                   const at::Tensor& given_weights) {
  const at::Tensor logits = checked_logits(given_logits);
  const at::IntArrayRef rows = logits.sizes().slice(0, 2);
  const at::Tensor labels = checked("labels", given_labels, at::kLong, rows, logits);
  const at::Tensor normalisers =
      checked("normalisers", given_normalisers, sum_type(logits), {rows[0], rows[1], 2}, logits);
  const at::Tensor weights = checked("weights", given_weights, sum_type(logits), rows, logits);
  at::Tensor gradients = at::empty(logits.sizes(), logits.options());
  CrossEntropyJob job = job_of(logits, labels, normalisers, weights);
  job.gradients = gradients.data_ptr();
  with_backend(logits, [&](auto backend) { backend.cross_entropy_gradients(job); });
  return gradients;
}

void register_kernels(torch::Library& library) {
  library.impl("cross_entropies", cross_entropies);
  library.impl("cross_entropy_gradients", cross_entropy_gradients);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sjlt, library) {
  library.def("cross_entropies(Tensor logits, Tensor labels) -> (Tensor, Tensor)");
  library.def(
      "cross_entropy_gradients(Tensor logits, Tensor labels, Tensor normalisers, Tensor weights) "
      "-> Tensor");
}

TORCH_LIBRARY_IMPL(sjlt, CPU, library) { register_kernels(library); }

#ifdef SJLT_WITH_CUDA
TORCH_LIBRARY_IMPL(sjlt, CUDA, library) { register_kernels(library); }
#endif

}  // namespace sjlt::bindings
