#include "bindings/call.h"

#include <ATen/ops/empty.h>
#include <c10/core/WrapDimMinimal.h>

namespace sjlt::bindings {
namespace {

DType dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    default:
      C10_THROW_ERROR(TypeError,
                      c10::str("the input must be float16, bfloat16, float32 or float64, but is ",
                               tensor.scalar_type()));
  }
}

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};
using Axes = c10::SmallVector<Axis, 4>;

// The dimensions from `begin` to `end`, with neighbours merged where one stride serves both.
Axes merged_axes(const at::Tensor& tensor, int64_t begin, int64_t end) {
  Axes axes;
  for (int64_t dim = begin; dim < end; ++dim) {
    const Axis axis{tensor.size(dim), tensor.stride(dim)};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().stride == axis.size * axis.stride) {
      axes.back() = {axes.back().size * axis.size, axis.stride};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// Fills in the job's groups, samples and views. Returns false if two axes are not enough.
bool describe(Call& call, int64_t dim) {
  Axes axes = merged_axes(call.input, 0, dim);
  const Axes inner = merged_axes(call.input, dim + 1, call.input.dim());
  axes.append(inner);
  if (axes.size() > 2 || inner.size() > 1) return false;
  const Axis sample = axes.empty() ? Axis{} : axes.back();
  const Axis group = axes.size() < 2 ? Axis{} : axes.front();
  const int64_t size = call.output.size(dim);

  Job& job = call.job;
  job.groups = group.size;
  job.samples = sample.size;
  // Kernels only read the input; asking for a mutable pointer would copy a lazy clone.
  job.in = {const_cast<void*>(call.input.const_data_ptr()), group.stride, sample.stride,
            call.input.stride(dim)};
  const int64_t last = job.in.index(group.size - 1, sample.size - 1, call.input.size(dim) - 1);
  job.in_end = static_cast<const char*>(job.in.data) + (last + 1) * call.input.element_size();
  job.out = {call.output.data_ptr(), size * sample.size, inner.empty() ? size : 1,
             inner.empty() ? 1 : sample.size};
  return true;
}

}  // namespace

void check_matrix_sizes(int64_t d, int64_t k, int64_t c) {
  TORCH_CHECK_VALUE(d >= 1, "original_dim must be at least 1, but is ", d);
  TORCH_CHECK_VALUE(k >= 1 && k <= INT32_MAX, "proj_dim must be from 1 to ", INT32_MAX, ", but is ",
                    k);
  TORCH_CHECK_VALUE(c >= 1 && c <= k, "c must be from 1 to proj_dim (", k, "), but is ", c);
}

Call prepare_call(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, bool transposed,
                  bool unrounded) {
  dim = c10::maybe_wrap_dim(dim, input.dim(), /*wrap_scalar=*/false);
  const int64_t d = transposed ? size : input.size(dim);
  const int64_t k = transposed ? input.size(dim) : size;
  check_matrix_sizes(d, k, c);
  unrounded = unrounded && element_bytes(dtype_of(input)) == 2;

  Call call{unrounded && transposed ? input.to(at::kFloat) : input, {}, {}};
  at::DimVector sizes(input.sizes());
  sizes[dim] = size;
  call.output =
      at::empty(sizes, input.options().dtype(unrounded ? at::kFloat : input.scalar_type()));
  call.job.d = d;
  call.job.k = static_cast<int32_t>(k);
  call.job.c = static_cast<int32_t>(c);
  call.job.dtype = dtype_of(call.input);
  call.job.unrounded = unrounded && !transposed;
  if (call.output.numel() > 0 && !describe(call, dim)) {
    call.input = call.input.contiguous();
    describe(call, dim);
  }
  return call;
}

}  // namespace sjlt::bindings
