// A repeatable projection under tables, in ATen calls. Only programs that were exported with sjlt
// 0.2 in deterministic mode call it.
#pragma once

#include "bindings/call.h"

namespace sjlt::bindings {

inline at::Tensor project_tables_in_order(const at::Tensor& input, int64_t k, int64_t dim,
                                          const at::Tensor& indices, const at::Tensor& signs,
                                          int64_t offset, bool unrounded) {
  constexpr int64_t kTermsPerPiece = 1 << 22;  // bounds the memory
  const at::Tensor columns = input.movedim(dim, 0);
  const int64_t samples = columns[0].numel();
  const int64_t c = indices.size(1);
  const int64_t step = std::max<int64_t>(1, kTermsPerPiece / std::max<int64_t>(1, samples * c));
  const at::Tensor sums = input.new_zeros({k, samples}, at::kDouble);
  for (int64_t first = 0; first < columns.size(0); first += step) {
    const int64_t count = std::min(step, columns.size(0) - first);
    const at::Tensor values = columns.narrow(0, first, count).reshape({count, 1, samples});
    const at::Tensor terms =
        values.to(at::kDouble).mul(signs.narrow(0, offset + first, count).unsqueeze(2));
    sums.index_add_(0, indices.narrow(0, offset + first, count).flatten().to(at::kLong),
                    terms.flatten(0, 1));
  }
  at::DimVector sizes(columns.sizes());
  sizes[0] = k;
  const at::Tensor y = sums.mul_(std::pow(c, -0.5)).view(sizes).movedim(0, dim);
  return y.to(unrounded ? sum_type(input) : input.scalar_type()).contiguous();
}

}  // namespace sjlt::bindings
