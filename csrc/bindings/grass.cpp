#include "bindings/grass.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include "bindings/call.h"
#include "bindings/cuda_backend.h"

namespace sjlt::bindings {
namespace {

// Whether a kernel may simply read the tensor's memory, on the device of `like`.
bool is_plain(const at::Tensor& tensor, const at::Tensor& like) {
  const bool differentiated =
      (tensor.requires_grad() && at::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
  return tensor.is_cuda() && tensor.device() == like.device() && tensor.numel() > 0 &&
         !differentiated && !at::isTensorSubclassLike(tensor) && !tensor.is_neg();
}

std::optional<Factor> factor_of(const at::Tensor& values, const at::Tensor& mask, float appended,
                                const at::Tensor& spec) {
  if (!is_plain(values, spec) || !is_plain(mask, spec) || dtype_of(values) == DType::kFloat64 ||
      !mask.is_contiguous() || mask.numel() > INT16_MAX) {
    return std::nullopt;
  }
  return Factor{view_of(values),
                dtype_of(values),
                values.size(2),
                mask.const_data_ptr<int64_t>(),
                static_cast<int32_t>(mask.numel()),
                appended};
}

}  // namespace

std::optional<at::Tensor> gather_columns(const std::vector<at::Tensor>& inputs,
                                         const at::Tensor& columns) {
  if (inputs.empty() || !is_plain(columns, columns) || !columns.is_contiguous()) return {};
  std::vector<std::vector<Piece>> launches;
  int64_t width = 0;
  for (const at::Tensor& input : inputs) {
    if (!is_plain(input, columns) || input.dtype() != inputs[0].dtype() ||
        input.size(0) != inputs[0].size(0))
      return {};
    const std::optional<View> view = view_as_rows(input);
    if (!view) return {};
    if (launches.empty() || launches.back().size() == cuda::kMaxPieces) launches.emplace_back();
    launches.back().push_back({*view, input.numel() / input.size(0), static_cast<uint64_t>(width)});
    width += launches.back().back().d;
  }
#ifdef SJLT_WITH_CUDA
  const c10::DeviceGuard guard(columns.device());
  at::Tensor kept = at::empty({inputs[0].size(0), columns.numel()}, inputs[0].options());
  for (const std::vector<Piece>& pieces : launches)
    CudaBackend::gather_columns(pieces, columns, width, kept);
  return kept;
#else
  return {};
#endif
}

std::optional<at::Tensor> project_factored(const at::Tensor& left, const at::Tensor& left_mask,
                                           const at::Tensor& right, const at::Tensor& right_mask,
                                           float appended, const std::optional<at::Tensor>& counted,
                                           int64_t k, int64_t c, const at::Tensor& spec) {
  if (!is_plain(spec, spec) || (counted && !is_plain(*counted, spec))) return {};
  const at::IntArrayRef tokens = left.sizes().slice(0, 2);
  TORCH_CHECK_VALUE(left.dim() == 3 && right.dim() == 3 && right.sizes().slice(0, 2) == tokens &&
                        (!counted || counted->sizes() == tokens),
                    "the factors must have the same samples and tokens");
  const std::optional<Factor> first = factor_of(left, left_mask, 0, spec);
  const std::optional<Factor> second = factor_of(right, right_mask, appended, spec);
  if (!first || !second) return {};
#ifdef SJLT_WITH_CUDA
  const c10::DeviceGuard guard(spec.device());
  const int64_t d = int64_t{first->kept} * second->kept;
  check_matrix_sizes(d, k, c);
  const at::Tensor flags = counted ? counted->contiguous() : at::Tensor();
  at::Tensor sums = at::empty({tokens[0], k}, spec.options().dtype(at::kFloat));
  const Job job{{},
                nullptr,
                view_of(sums),
                1,
                tokens[0],
                d,
                static_cast<int32_t>(k),
                static_cast<int32_t>(c),
                DType::kFloat32,
                true};
  const FactoredJob factors{*first, *second, tokens[1],
                            counted ? flags.const_data_ptr<bool>() : nullptr};
  if (CudaBackend::project_factored(job, factors, checked_seed(spec, 0, spec, 0, d))) return sums;
#endif
  return {};
}

}  // namespace sjlt::bindings
