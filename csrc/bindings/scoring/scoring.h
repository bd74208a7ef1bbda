// Products of stored rows with queries. core/scoring.h defines them. They have no derivatives.
#pragma once

#include <ATen/core/Tensor.h>

namespace sjlt::bindings {

// Rounds each query to whole multiples of its unit, which the digits must be able to hold. Gives
// the digits, for rows in which the codes start after `skipped_bytes`, and the sum of each query.
std::pair<at::Tensor, at::Tensor> to_digits(const at::Tensor& queries, const at::Tensor& units,
                                            int64_t digit_count, int64_t bits,
                                            int64_t skipped_bytes, int64_t row_bytes);

// Takes (rows, bytes) codes, and digits from `to_digits`. Adds their products to `out`, which is
// (queries, rows) in float64.
void add_code_products(const at::Tensor& codes, const at::Tensor& digits, const at::Tensor& out);

// Only on a CPU. Takes whole packed rows, and what cpu/packed_products.h names, with the starts and
// the factors as (queries, 1). Gives the (queries, rows) products, and the rows' stored norms.
std::pair<at::Tensor, at::Tensor> packed_products(const at::Tensor& rows, const at::Tensor& digits,
                                                  const at::Tensor& starts,
                                                  const at::Tensor& factors,
                                                  const at::Tensor& in_basis);

// Takes (rows, columns) floats with a stride of 1, and at most four queries in float64. Gives a row
// of products for each query, and then a row of squared norms.
at::Tensor float_products(const at::Tensor& rows, const at::Tensor& queries);

// Only on a CPU. Takes (queries, width) scores in float64, and gives the (queries, top) places of
// the highest, the best first.
at::Tensor top_places(const at::Tensor& scores, int64_t top);

}  // namespace sjlt::bindings
