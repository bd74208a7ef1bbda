#include "bindings/gradients/outer.h"

#include "bindings/backends/with_backend.h"

namespace sjlt::bindings {

bool can_add_outer(const MatrixArguments& matrix, const at::Tensor& rows,
                   const at::Tensor& columns) {
  const auto suits = [&](const at::Tensor& factor) {
    return is_plain_memory(factor) && factor.dim() == 3 && factor.device() == rows.device() &&
           factor.dtype() == rows.dtype() && factor.size(1) <= INT32_MAX;
  };
  return !matrix.tables && has_backend(rows) && rows.is_floating_point() && suits(rows) &&
         suits(columns) && rows.size(2) <= INT32_MAX / columns.size(2);
}

bool can_hold_outer(const at::Tensor& out, const at::Tensor& rows) {
  return is_plain_memory(out) && out.device() == rows.device() &&
         out.scalar_type() == sum_type(rows) && out.is_contiguous();
}

void add_outer(const at::Tensor& out, const MatrixArguments& matrix, const at::Tensor& rows,
               const at::Tensor& columns, double factor) {
  TORCH_CHECK_VALUE(can_add_outer(matrix, rows, columns), "the kernel cannot read the factors");
  TORCH_CHECK_VALUE(rows.sizes().slice(0, 2) == columns.sizes().slice(0, 2),
                    "the factors must have the same samples and tokens");
  const int64_t d = rows.size(2) * columns.size(2);
  check_matrix_sizes(d, matrix.k, matrix.c, matrix.offset);
  TORCH_CHECK_VALUE(
      can_hold_outer(out, rows) && out.sizes() == at::IntArrayRef({rows.size(0), matrix.k}),
      "out must be contiguous (samples, k) sums of ", sum_type(rows), " on ", rows.device());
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
