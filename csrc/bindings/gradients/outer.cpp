#include "bindings/gradients/outer.h"

#include <ATen/ops/constant_pad_nd.h>

#include "bindings/gradients/common.h"

namespace sjlt::bindings {
namespace {

// The costs that decide whether a product is formed, as measured on an H100 and an AMD EPYC. They
// are for one entry of the product, and their unit is the kernel's time for one token.
constexpr double kFormingCostPerByte = 5;  // up to float32, as float64 slows both ways alike
constexpr double kSumCost = 12;            // for each of the k sums that a pass adds to
constexpr double kTileCost = 128;          // in entries, to start a tile
constexpr double kLineCost = 64;           // in entries, for the CPU to start a row of the product
constexpr int64_t kSamplesAtOnce = 4;      // on CUDA
constexpr int64_t kMaxStagedFeatures = 12'288;  // of all tokens, to fit in shared memory
constexpr double kUnstagedCost = 2;

// Unaligned rows are padded if the product is large enough to repay the copy, which must be small.
constexpr int64_t kMinPaddedSide = 64;
constexpr int64_t kMaxPaddedBytes = int64_t{1} << 28;

bool can_add_unformed(const MatrixArguments& matrix, const at::Tensor& rows,
                      const at::Tensor& columns) {
  const auto suits = [&](const at::Tensor& factor) {
    return suits_kernels(factor) && factor.dim() == 3 && factor.device() == rows.device() &&
           factor.dtype() == rows.dtype() && factor.size(1) <= INT32_MAX;
  };
  return !matrix.tables && rows.is_floating_point() && suits(rows) && suits(columns) &&
         rows.size(2) <= INT32_MAX / columns.size(2);
}

bool suits_cublas(const at::Tensor& factor) {
  const int64_t along = factor.stride(2) == 1 ? 2 : 1;
  const int64_t pitch = factor.stride(3 - along);
  return suits_cuda_kernels(factor) && factor.scalar_type() == at::kFloat &&
         factor.stride(along) == 1 && pitch >= factor.size(along) && pitch <= INT32_MAX &&
         factor.numel() <= INT32_MAX;
}

at::Tensor product_of(const at::Tensor& rows, const at::Tensor& columns, bool allows_tf32) {
  if (!allows_tf32 || !suits_cublas(rows) || !suits_cublas(columns))
    return rows.transpose(1, 2).bmm(columns);
  at::Tensor products;
  with_cuda_backend(rows,
                    [&](auto backend) { products = backend.products_in_tf32(rows, columns); });
  return products;
}

}  // namespace

bool wants_alignment(const at::Tensor& factor, bool allows_tf32) {
  return factor.is_cuda() &&
         (factor.element_size() == 2 || (allows_tf32 && factor.scalar_type() == at::kFloat));
}

at::Tensor Outer::formed() const {
  const int64_t height = rows.size(2);
  const int64_t padding = round_up(height, cuda::kWordBytes / rows.element_size()) - height;
  const bool is_padded = padding > 0 && wants_alignment(rows, allows_tf32) && rows.stride(2) == 1 &&
                         std::min(height, columns.size(2)) >= kMinPaddedSide &&
                         bytes_of(rows) <= kMaxPaddedBytes;
  if (!is_padded) return product_of(rows, columns, allows_tf32);
  const at::Tensor padded = at::constant_pad_nd(rows, {0, padding});
  return product_of(padded, columns, allows_tf32).narrow(1, 0, height);
}

bool is_quicker_unformed(const Outer& outer, const MatrixArguments& matrix, int64_t pieces) {
  const at::Tensor& rows = outer.rows;
  const int64_t samples = rows.size(0);
  const int64_t tokens = rows.size(1);
  const int64_t height = rows.size(2);
  const int64_t width = outer.columns.size(2);
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  double token_cost = 1 + kLineCost * ratio(1, width);
  if (rows.is_cuda()) {
    token_cost = ratio(round_up(samples, kSamplesAtOnce), samples);
    if (tokens * (height + width) > kMaxStagedFeatures) token_cost *= kUnstagedCost;
  }
  const double sums = kSumCost * std::min(1.0, ratio(matrix.k, height * width));
  const double tiles = 1 + kTileCost * ratio(matrix.c, matrix.k);
  const double unformed = static_cast<double>(matrix.c * (tokens + 1)) * token_cost * tiles + sums;
  // On a GPU, a product that is formed whole shares its pass over the sums with other terms.
  const int64_t passes = rows.is_cuda() && pieces == 1 ? 0 : pieces;
  const auto bytes = static_cast<double>(std::min<int64_t>(rows.element_size(), 4));
  const double formed = kFormingCostPerByte * bytes + static_cast<double>(passes) * sums;
  return unformed < formed && can_add_unformed(matrix, rows, outer.columns);
}

void add_unformed(const at::Tensor& out, const MatrixArguments& matrix, const at::Tensor& rows,
                  const at::Tensor& columns, double factor) {
  TORCH_CHECK_VALUE(can_add_unformed(matrix, rows, columns), "the kernel cannot read the factors");
  TORCH_CHECK_VALUE(rows.sizes().slice(0, 2) == columns.sizes().slice(0, 2),
                    "the factors must have the same samples and tokens");
  const int64_t d = rows.size(2) * columns.size(2);
  check_matrix_sizes(d, matrix.k, matrix.c, matrix.offset);
  TORCH_CHECK_VALUE(is_plain_memory(out) && out.device() == rows.device() &&
                        out.scalar_type() == sum_type(rows) && out.is_contiguous() &&
                        out.sizes() == at::IntArrayRef({rows.size(0), matrix.k}),
                    "out must be contiguous (samples, k) sums of ", sum_type(rows), " on ",
                    rows.device());
  const Seed seed = checked_seed(rows, matrix.seed, matrix.seed_tensor, matrix.offset);
  const OuterJob job{
      view_of(rows),
      view_of(columns),
      dtype_of(rows),
      rows.size(0),
      rows.size(1),
      static_cast<int32_t>(rows.size(2)),
      static_cast<int32_t>(columns.size(2)),
      {d, static_cast<int32_t>(matrix.k), static_cast<int32_t>(matrix.c), seed.offset},
      factor / std::sqrt(static_cast<double>(matrix.c)),
      out.data_ptr()};
  with_backend(rows, [&](auto backend) { backend.add_outer(job, seed); });
}

}  // namespace sjlt::bindings
