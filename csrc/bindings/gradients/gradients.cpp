#include "bindings/gradients/gradients.h"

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

bool can_sum_tokens(const at::Tensor& terms, const std::optional<at::Tensor>& factors) {
  const auto suits = [&](const at::Tensor& tensor) {
    if (!is_plain(tensor, terms) || tensor.dim() != 3 || tensor.stride(2) != 1) return false;
    const int64_t steps = tensor.stride(0) | tensor.stride(1) | tensor.size(2);
    const auto address = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
    return tensor.sizes() == terms.sizes() && tensor.dtype() == terms.dtype() &&
           (address | steps * tensor.element_size()) % cuda::kWordBytes == 0;
  };
  return suits(terms) && (!factors || suits(*factors)) &&
         terms.size(0) * terms.size(2) <= INT32_MAX;
}

at::Tensor sum_tokens(const at::Tensor& terms, const std::optional<at::Tensor>& factors) {
  TORCH_CHECK_VALUE(can_sum_tokens(terms, factors), "the kernel cannot read the tensors");
  const c10::DeviceGuard guard(terms.device());
  at::Tensor sums =
      at::empty({terms.size(0), terms.size(2)}, terms.options().dtype(sum_type(terms)));
  CudaBackend::token_sums(terms, factors, sums);
  return sums;
}

bool can_sum_depthwise(const at::Tensor& x, const at::Tensor& delta) {
  const auto suits = [&](const at::Tensor& tensor) {
    const auto address = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
    return tensor.dim() == 4 && tensor.is_contiguous() && tensor.dtype() == x.dtype() &&
           tensor.size(0) == x.size(0) && tensor.size(3) == x.size(3) &&
           tensor.numel() / x.size(0) <= INT32_MAX && address % (2 * x.element_size()) == 0;
  };
  return is_plain(x, x) && is_plain(delta, x) && suits(x) && suits(delta) && x.size(3) % 2 == 0;
}

at::Tensor sum_depthwise(const at::Tensor& x, const at::Tensor& delta,
                         const std::array<std::array<int, 4>, 2>& axes) {
  constexpr int64_t kEnoughThreads = 1 << 17;
  TORCH_CHECK_VALUE(can_sum_depthwise(x, delta), "the kernel cannot read the tensors");
  const auto axis = [&](int dim) {
    const auto [taps, stride, padding, dilation] = axes.at(dim - 1);
    const auto inputs = static_cast<int>(x.size(dim));
    return ConvolutionAxis{inputs,  static_cast<int>(delta.size(dim)), taps, stride, padding,
                           dilation};
  };
  const int64_t threads = x.size(0) * axis(1).taps * x.size(3) / 2;
  const auto parts = static_cast<int>(std::min(ceil_div(kEnoughThreads, threads), delta.size(1)));
  const c10::DeviceGuard guard(x.device());
  at::Tensor sums = at::empty({x.size(0), parts, axis(1).taps, axis(2).taps, x.size(3)},
                              x.options().dtype(sum_type(x)));
  const auto channels = static_cast<int>(x.size(3));
  const DepthwiseJob job{
      x.const_data_ptr(), delta.const_data_ptr(), sums.data_ptr(), x.size(0), channels, parts,
      {axis(1), axis(2)}};
  CudaBackend::depthwise_sums(job, dtype_of(x));
  return sums;
}

bool can_project_tokens(const at::Tensor& tokens, int64_t k) {
  if (!is_plain(tokens, tokens) || tokens.dim() == 0 || !tokens.is_contiguous()) return false;
  const int64_t d = tokens.size(-1);
  const auto address = reinterpret_cast<intptr_t>(tokens.const_data_ptr());
  return dtype_of(tokens) != DType::kFloat64 && k > 0 && k <= d && d <= kTilesPerSignWord * k &&
         d <= INT32_MAX / 2 && tokens.numel() / d * k <= INT32_MAX &&
         (address | (d | k) * tokens.element_size()) % cuda::kWordBytes == 0;
}

at::Tensor project_tokens(const at::Tensor& tokens, int64_t k, int64_t seed) {
  TORCH_CHECK_VALUE(can_project_tokens(tokens, k), "the kernel cannot read the tokens");
  const c10::DeviceGuard guard(tokens.device());
  const Call call = prepare_call(tokens, k, -1, 1, 0, /*transposed=*/false, /*unrounded=*/false);
  CudaBackend::project_short_rows(call.job, {static_cast<uint64_t>(seed), nullptr, 0});
  return call.output;
}

}  // namespace sjlt::bindings
