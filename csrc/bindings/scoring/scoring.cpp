#include "bindings/scoring/scoring.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "bindings/backends/with_backend.h"
#include "bindings/scoring/checks.h"

namespace sjlt::bindings {
namespace {

bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kUnitBytes == 0;
}

CodeJob checked_code_job(const at::Tensor& codes, const at::Tensor& digits, const at::Tensor& out) {
  TORCH_CHECK_VALUE(codes.scalar_type() == at::kByte && codes.dim() == 2 && codes.stride(1) == 1 &&
                        is_aligned(codes) && codes.stride(0) % kUnitBytes == 0 &&
                        codes.size(1) % kUnitBytes == 0,
                    "codes must be rows of bytes that start and end at multiples of ", kUnitBytes);
  TORCH_CHECK_VALUE(digits.dim() == 5 && is_aligned(digits) && digits.size(1) <= kMaxDigits,
                    "digits must be aligned, and (queries, at most 3, steps, phases, 64)");
  const int64_t rows = codes.size(0);
  const int64_t queries = digits.size(0);
  const int64_t phases = digits.size(3);
  TORCH_CHECK_VALUE(phases == 2 || phases == 4 || phases == 8, "a byte cannot hold ", phases,
                    " codes");
  const int64_t steps = ceil_div(codes.size(1), kStepBytes);
  check_dense("digits", digits, at::kChar, {queries, digits.size(1), steps, phases, kStepBytes},
              codes);
  check_dense("out", out, at::kDouble, {queries, rows}, codes);
  return {codes.const_data_ptr<uint8_t>(),
          rows,
          codes.stride(0),
          codes.size(1),
          static_cast<int>(8 / phases),
          digits.const_data_ptr<int8_t>(),
          queries,
          static_cast<int>(digits.size(1)),
          out.data_ptr<double>()};
}

}  // namespace

std::pair<at::Tensor, at::Tensor> to_digits(const at::Tensor& queries, const at::Tensor& units,
                                            int64_t digit_count, int64_t bits,
                                            int64_t skipped_bytes, int64_t row_bytes) {
  const int64_t count = queries.size(0);
  check_dense("queries", queries, at::kDouble, {count, queries.size(1)}, queries);
  check_dense("units", units, at::kDouble, {count, 1}, queries);
  TORCH_CHECK_VALUE(bits == 1 || bits == 2 || bits == 4, "bits must be 1, 2 or 4");
  TORCH_CHECK_VALUE(digit_count >= 1 && digit_count <= kMaxDigits, "digit_count must be 1, 2 or 3");
  const int64_t phases = 8 / bits;
  const int64_t steps = ceil_div(row_bytes, kStepBytes);
  const at::Tensor digits = at::empty({count, digit_count, steps, phases, kStepBytes},
                                      queries.options().dtype(at::kChar));
  const at::Tensor sums = at::zeros({count, 1}, queries.options());
  const DigitJob job{queries.const_data_ptr<double>(),
                     units.const_data_ptr<double>(),
                     count,
                     queries.size(1),
                     skipped_bytes * phases,
                     steps,
                     static_cast<int>(phases),
                     static_cast<int>(digit_count),
                     digits.data_ptr<int8_t>(),
                     sums.data_ptr<double>()};
  if (digits.numel() > 0) with_backend(queries, [&](auto backend) { backend.to_digits(job); });
  return {digits, sums};
}

void add_code_products(const at::Tensor& codes, const at::Tensor& digits, const at::Tensor& out) {
  const CodeJob job = checked_code_job(codes, digits, out);
  if (codes.numel() == 0 || digits.numel() == 0) return;
  with_backend(codes, [&](auto backend) { backend.code_products(job); });
}

std::pair<at::Tensor, at::Tensor> packed_products(const at::Tensor& rows, const at::Tensor& digits,
                                                  const at::Tensor& starts,
                                                  const at::Tensor& factors,
                                                  const at::Tensor& in_basis) {
  TORCH_CHECK_VALUE(rows.is_cpu() && rows.dim() == 2, "rows must be a matrix on the CPU");
  const int64_t queries = digits.size(0);
  const int64_t directions = in_basis.size(-1);
  check_dense("in_basis", in_basis, at::kDouble, {queries, directions}, rows);
  check_dense("starts", starts, at::kDouble, {queries, 1}, rows);
  check_dense("factors", factors, at::kDouble, {queries, 1}, rows);
  const int64_t first_code = cpu::kHeadBytes + directions * int64_t{sizeof(BFloat16)};
  TORCH_CHECK_VALUE(first_code < rows.size(1), "the rows are too short for their weights");
  const at::Tensor out = at::zeros({queries, rows.size(0)}, in_basis.options());
  const at::Tensor norms = at::empty({rows.size(0)}, in_basis.options());
  const at::Tensor codes = rows.slice(1, first_code - first_code % kUnitBytes);
  const cpu::PackedJob job{checked_code_job(codes, digits, out),
                           rows.const_data_ptr<uint8_t>(),
                           directions,
                           in_basis.const_data_ptr<double>(),
                           starts.const_data_ptr<double>(),
                           factors.const_data_ptr<double>(),
                           norms.data_ptr<double>()};
  TORCH_CHECK_VALUE(digits.numel() > 0, "there must be a query");
  CpuBackend::packed_products(job);
  return {out, norms};
}

at::Tensor float_products(const at::Tensor& rows, const at::Tensor& queries) {
  TORCH_CHECK_VALUE(rows.dim() == 2 && (rows.stride(0) == 1 || rows.stride(1) == 1),
                    "rows must be a matrix with a stride of 1");
  TORCH_CHECK_VALUE(queries.dim() == 2 && queries.size(0) <= kMaxFloatQueries,
                    "queries must be a matrix with at most ", kMaxFloatQueries, " rows");
  check_dense("queries", queries, at::kDouble, {queries.size(0), rows.size(1)}, rows);
  FloatJob job{rows.const_data_ptr(),
               dtype_of(rows),
               rows.size(0),
               rows.size(1),
               rows.stride(0),
               rows.stride(1),
               queries.const_data_ptr<double>(),
               static_cast<int>(queries.size(0)),
               nullptr};
  const at::Tensor sums =
      at::empty({job.segments(), job.query_count + 1, job.rows}, queries.options());
  job.out = sums.data_ptr<double>();
  if (sums.numel() > 0) with_backend(rows, [&](auto backend) { backend.float_products(job); });
  return job.segments() == 1 ? sums[0] : sums.sum(0);
}

at::Tensor top_places(const at::Tensor& scores, int64_t top) {
  TORCH_CHECK_VALUE(scores.is_cpu() && scores.dim() == 2, "scores must be a matrix on the CPU");
  check_dense("scores", scores, at::kDouble, scores.sizes(), scores);
  const int64_t width = scores.size(1);
  TORCH_CHECK_VALUE(width <= int64_t{1} << cpu::kSpareBits, "there are too many scores");
  TORCH_CHECK_VALUE(top >= 1 && top <= width, "top must be from 1 to ", width);
  const at::Tensor places = at::empty({scores.size(0), top}, scores.options().dtype(at::kLong));
  CpuBackend::top_places(
      {scores.const_data_ptr<double>(), scores.size(0), width, top, places.data_ptr<int64_t>()});
  return places;
}

}  // namespace sjlt::bindings
