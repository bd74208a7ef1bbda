#include "bindings/call.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/WrapDimMinimal.h>

#include <numeric>
#include <utility>

namespace sjlt::bindings {
namespace {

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

// Whether two strides reach all samples, of which only one lies behind `dim`.
bool has_two_axes(const at::Tensor& input, int64_t dim) {
  const size_t inner = merged_axes(input, dim + 1, input.dim()).size();
  return inner <= 1 && merged_axes(input, 0, dim).size() + inner <= 2;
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
  job.in_end = job.end_of_input(call.input.size(dim));
  job.out = {call.output.data_ptr(), size * sample.size, inner.empty() ? size : 1,
             inner.empty() ? 1 : sample.size};
  return true;
}

// PyTorch copies a view element by element, so wide elements move several times as fast.
void copy_in_words(const at::Tensor& target, const at::Tensor& source) {
  int64_t bits = 16;  // the lowest that is set gives the widest word
  for (const at::Tensor* each : {&target, &source}) {
    int64_t counts = each->stride(-1) == 1 ? each->size(-1) | each->storage_offset() : 1;
    for (int64_t dim = 0; dim < each->dim() - 1; ++dim) counts |= each->stride(dim);
    bits |= counts * each->element_size() | reinterpret_cast<intptr_t>(each->const_data_ptr());
  }
  const int64_t bytes = bits & -bits;
  if (bytes <= source.element_size()) {
    target.copy_(source);
    return;
  }
  const at::ScalarType word =
      bytes == 16 ? at::kComplexDouble : (bytes == 8 ? at::kLong : at::kInt);
  target.view(word).copy_(source.view(word));
}

}  // namespace

bool is_plain_memory(const at::Tensor& tensor) {
  const bool differentiated =
      (tensor.requires_grad() && at::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
  return !at::isTensorSubclassLike(tensor) && tensor.numel() > 0 && !differentiated &&
         !tensor.is_neg() && !tensor._is_zerotensor();
}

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

at::ScalarType sum_type(const at::Tensor& tensor) {
  return dtype_of(tensor) == DType::kFloat64 ? at::kDouble : at::kFloat;
}

View view_of(const at::Tensor& tensor) {
  const auto stride = [&](int64_t from_end) {
    return from_end <= tensor.dim() ? tensor.stride(-from_end) : 0;
  };
  return {const_cast<void*>(tensor.const_data_ptr()), stride(3), stride(2), stride(1)};
}

std::optional<View> view_as_rows(const at::Tensor& tensor) {
  const Axes columns = merged_axes(tensor, 1, tensor.dim());
  if (columns.size() > 1) return std::nullopt;
  return View{view_of(tensor).data, 0, tensor.size(0) > 1 ? tensor.stride(0) : 0,
              columns.empty() ? 1 : columns[0].stride};
}

std::optional<std::pair<View, int64_t>> view_as_matrices(const at::Tensor& tensor) {
  const Axes axes = merged_axes(tensor, 1, tensor.dim());
  if (axes.size() != 2) return std::nullopt;
  return {{{view_of(tensor).data, tensor.stride(0), axes[0].stride, axes[1].stride}, axes[1].size}};
}

void check_matrix_sizes(int64_t d, int64_t k, int64_t c, int64_t offset) {
  TORCH_CHECK_VALUE(
      1 <= c && c <= k && k <= INT32_MAX && d >= 1 && offset >= 0 && d - 1 <= INT64_MAX - offset,
      "no matrix has original_dim=", d, ", proj_dim=", k, ", c=", c, " and offset=", offset);
}

void check_same_device(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  TORCH_CHECK_VALUE(tensor.device() == input.device(), name, " must be on the input's device, ",
                    input.device(), ", but is on ", tensor.device());
}

// The last number of a module's seed tensor is read where that tensor lives. So whatever writes to
// the buffer changes the matrix, with no copy on the host to go stale.
Seed checked_seed(const at::Tensor& input, int64_t seed,
                  const std::optional<at::Tensor>& seed_tensor, int64_t offset) {
  Seed matrix{static_cast<uint64_t>(seed), nullptr, static_cast<uint64_t>(offset)};
  if (seed_tensor) {
    check_same_device("sizes_and_seed", *seed_tensor, input);
    TORCH_CHECK_VALUE(seed_tensor->scalar_type() == at::kLong && seed_tensor->dim() == 1 &&
                          seed_tensor->numel() > 0,
                      "sizes_and_seed must be an int64 vector, but is ", seed_tensor->scalar_type(),
                      seed_tensor->sizes());
    matrix.stored = seed_tensor->const_data_ptr<int64_t>() +
                    (seed_tensor->size(0) - 1) * seed_tensor->stride(0);
  }
  return matrix;
}

TableTensors::TableTensors(const at::Tensor& input, const at::Tensor& indices,
                           const at::Tensor& signs, int64_t offset, int64_t d)
    : offset_(offset) {
  for (const auto& [name, table] : {std::pair{"rand_indices", &indices}, {"rand_signs", &signs}}) {
    check_same_device(name, *table, input);
    TORCH_CHECK_TYPE(at::isIntegralType(table->scalar_type(), /*includeBool=*/false), name,
                     " must hold integers, but is ", table->scalar_type());
  }
  TORCH_CHECK_VALUE(indices.dim() == 2 && offset >= 0 && indices.size(0) - offset >= d &&
                        signs.sizes() == indices.sizes(),
                    "rand_indices and rand_signs must both have shape [", d + offset,
                    ", c], but have ", indices.sizes(), " and ", signs.sizes());
  indices_ = indices.to(at::kLong).contiguous();
  signs_ = signs.to(at::kChar).contiguous();
}

Tables TableTensors::view() const {
  const int64_t c = indices_.size(1);
  return {indices_.const_data_ptr<int64_t>() + offset_ * c,
          signs_.const_data_ptr<int8_t>() + offset_ * c, static_cast<int32_t>(c)};
}

std::optional<at::DimVector> better_order(const at::Tensor& input, int64_t dim) {
  if (input.dim() < 3 || input.numel() == 0 || has_two_axes(input, dim)) return std::nullopt;
  at::DimVector order(input.dim());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + dim, order.begin() + dim + 1, order.end());
  std::stable_sort(order.begin(), order.end() - 1,
                   [&](int64_t a, int64_t b) { return input.stride(a) > input.stride(b); });
  if (!has_two_axes(input.permute(order), input.dim() - 1)) return std::nullopt;
  return order;
}

at::Tensor in_original_order(const at::Tensor& tensor, at::IntArrayRef order) {
  at::DimVector sizes(order.size());
  for (int64_t i = 0; i < tensor.dim(); ++i) sizes[order[i]] = tensor.size(i);
  at::Tensor result = at::empty(sizes, tensor.options());
  copy_in_words(result.permute(order), tensor);
  return result;
}

Call prepare_call(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, int64_t offset,
                  bool transposed, bool unrounded) {
  dim = c10::maybe_wrap_dim(dim, input.dim(), /*wrap_scalar=*/false);
  const int64_t d = transposed ? size : input.size(dim);
  const int64_t k = transposed ? input.size(dim) : size;
  check_matrix_sizes(d, k, c, offset);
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
    const at::Tensor view =
        std::exchange(call.input, at::empty(input.sizes(), call.input.options()));
    copy_in_words(call.input, view);
    describe(call, dim);
  }
  return call;
}

Job job_into(const at::Tensor& sums, int64_t d, int64_t c, DType dtype) {
  const auto k = static_cast<int32_t>(sums.size(1));
  const bool unrounded = sums.element_size() > 2;
  return {{}, nullptr, view_of(sums),           1,     sums.size(0),
          d,  k,       static_cast<int32_t>(c), dtype, unrounded};
}

}  // namespace sjlt::bindings
