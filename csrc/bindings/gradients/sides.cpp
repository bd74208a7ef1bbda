#include "bindings/gradients/sides.h"

#include "bindings/gradients/common.h"
#include "bindings/operators/operators.h"

namespace sjlt::bindings {
namespace {

bool suits_short_rows(const at::Tensor& tokens, const Side& side) {
  const int64_t d = tokens.size(-1);
  const int64_t k = side.shrunk_size;
  const auto suits = [&](const at::Tensor& tensor) {
    return suits_cuda_kernels(tensor) && tensor.is_contiguous() && tensor.size(-1) == d &&
           tensor.device() == tokens.device() && tensor.dtype() == tokens.dtype() &&
           is_in_words(tensor, tensor.dim() - 1);
  };
  return suits(tokens) && (!side.factors || suits(*side.factors)) &&
         dtype_of(tokens) != DType::kFloat64 && k > 0 && k <= d && d <= kTilesPerSignWord * k &&
         d <= INT32_MAX / 2 && tokens.numel() / d * k <= INT32_MAX &&
         k * tokens.element_size() % cuda::kWordBytes == 0;
}

at::Tensor times_factors(const at::Tensor& tokens, const Side& side) {
  return side.factors ? tokens.mul(*side.factors) : tokens;
}

}  // namespace

at::Tensor shrunk(const at::Tensor& tokens, const Side& side) {
  if (tokens.size(-1) == side.shrunk_size) return tokens;
  const WithoutAutograd guard;
  if (!suits_short_rows(tokens, side)) {
    return seeded_operator<false>().call(times_factors(tokens, side), side.shrunk_size, -1, 1,
                                         side.seed, std::nullopt, 0, false);
  }
  const Call call =
      prepare_call(tokens, side.shrunk_size, -1, 1, 0, /*transposed=*/false, /*unrounded=*/false);
  const void* factors = side.factors ? side.factors->const_data_ptr() : nullptr;
  const Seed seed{static_cast<uint64_t>(side.seed), nullptr, 0};
  with_cuda_backend(tokens,
                    [&](auto backend) { backend.project_short_rows(call.job, factors, seed); });
  return call.output;
}

at::Tensor finished(const at::Tensor& tokens, const Side& side) {
  if (side.size != side.shrunk_size) return shrunk(tokens, side);
  const WithoutAutograd guard;
  return times_factors(tokens, side);
}

}  // namespace sjlt::bindings
