#include "bindings/gradients/masked.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "bindings/backends/cuda_backend.h"
#include "cuda/plan/factored.h"

namespace sjlt::bindings {
namespace {

// Whether a kernel may simply read the tensor's memory, on the device of `like`.
bool is_plain(const at::Tensor& tensor, const at::Tensor& like) {
  return tensor.is_cuda() && tensor.device() == like.device() && is_plain_memory(tensor);
}

bool is_plain_mask(const at::Tensor& mask, const at::Tensor& like) {
  return is_plain(mask, like) && mask.scalar_type() == at::kLong && mask.is_contiguous();
}

bool is_plain_factor(const at::Tensor& values, const at::Tensor& like) {
  return is_plain(values, like) && values.dim() == 3 && values.size(0) <= INT32_MAX &&
         dtype_of(values) != DType::kFloat64;
}

Factor factor_of(const at::Tensor& values, const at::Tensor& mask, float appended) {
  const auto kept = static_cast<int32_t>(mask.numel());
  return {view_of(values), dtype_of(values), values.size(2), mask.const_data_ptr<int64_t>(), kept,
          appended};
}

}  // namespace

bool can_gather_columns(const std::vector<at::Tensor>& inputs, const at::Tensor& columns) {
  const auto suits = [&](const at::Tensor& input) {
    return is_plain(input, columns) && input.dtype() == inputs[0].dtype() &&
           input.size(0) == inputs[0].size(0) && view_as_rows(input).has_value();
  };
  return !inputs.empty() && is_plain_mask(columns, columns) &&
         std::all_of(inputs.begin(), inputs.end(), suits);
}

at::Tensor gather_columns(const std::vector<at::Tensor>& inputs, const at::Tensor& columns) {
  std::vector<std::vector<Piece>> launches;
  int64_t width = 0;
  for (const at::Tensor& input : inputs) {
    const std::optional<View> view = view_as_rows(input);
    if (!view) C10_THROW_ERROR(ValueError, "the kernel cannot read the list");
    if (launches.empty() || launches.back().size() == cuda::kMaxPieces) launches.emplace_back();
    launches.back().push_back({*view, input.numel() / input.size(0), static_cast<uint64_t>(width)});
    width += launches.back().back().d;
  }
  const c10::DeviceGuard guard(columns.device());
  at::Tensor kept = at::empty({inputs.at(0).size(0), columns.numel()}, inputs[0].options());
  for (const std::vector<Piece>& pieces : launches)
    CudaBackend::gather_columns(pieces, columns, width, kept);
  return kept;
}

bool can_project_factored(const MatrixArguments& matrix, const at::Tensor& left,
                          const at::Tensor& left_mask, const at::Tensor& right,
                          const at::Tensor& right_mask, const std::optional<at::Tensor>& counted) {
  const auto is_absent_or_plain = [&](const std::optional<at::Tensor>& tensor) {
    return !tensor || is_plain(*tensor, left);
  };
  if (matrix.tables || matrix.offset != 0 || !is_plain_factor(left, left) ||
      !is_plain_factor(right, left) || !is_plain_mask(left_mask, left) ||
      !is_plain_mask(right_mask, left) || !is_absent_or_plain(matrix.seed_tensor) ||
      !is_absent_or_plain(counted)) {
    return false;
  }
  check_matrix_sizes(1, matrix.k, matrix.c, 0);
  return cuda::suits_factored(left_mask.numel(), right_mask.numel(), matrix.k, matrix.c,
                              CudaBackend::limits_of(left.device().index()));
}

at::Tensor project_factored(const MatrixArguments& matrix, const at::Tensor& left,
                            const at::Tensor& left_mask, const at::Tensor& right,
                            const at::Tensor& right_mask, float appended,
                            const std::optional<at::Tensor>& counted) {
  const at::IntArrayRef tokens = left.sizes().slice(0, 2);
  TORCH_CHECK_VALUE(right.sizes().slice(0, 2) == tokens && (!counted || counted->sizes() == tokens),
                    "the factors must have the same samples and tokens");
  const Seed seed = checked_seed(left, matrix.seed, matrix.seed_tensor, 0);
  const c10::DeviceGuard guard(left.device());
  const at::Tensor flags = counted ? counted->contiguous() : at::Tensor();
  at::Tensor sums = at::empty({tokens[0], matrix.k}, left.options().dtype(at::kFloat));
  const Job job = job_into(sums, left_mask.numel() * right_mask.numel(), matrix.c, DType::kFloat32);
  const FactoredJob factors{factor_of(left, left_mask, 0), factor_of(right, right_mask, appended),
                            tokens[1], counted ? flags.const_data_ptr<bool>() : nullptr};
  CudaBackend::project_factored(job, factors, seed);
  return sums;
}

}  // namespace sjlt::bindings
