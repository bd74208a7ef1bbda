// The arguments of the kernels that multiply stored rows by queries.
#pragma once

#include "core/dtypes.h"

namespace sjlt {

// Kernels take a row's codes a step at a time. Rows start and end at multiples of a unit.
constexpr int kStepBytes = 64;
constexpr int kUnitBytes = 16;

constexpr int kMaxDigits = 3;
constexpr int32_t kMaxOfThreeDigits = 127 * 0x010101;
// Adding 128 to each signed digit of a number makes them the bytes of the sum.
constexpr int32_t kDigitBiases = 0x808080;

// Exact products of rows of unsigned codes with queries in fixed point.
//
// A byte holds 8 / bits codes. Their places in it, from the lowest bits up, are its phases. A query
// is the sum of its digits times 1, 256 and so on, and each digit is a vector of int8. A vector is
// stored as (steps, phases, kStepBytes), so one shift and one mask line a step's codes up with it.
// For CUDA, each kStepBytes are also transposed as 4 × 4 words, as the tensor cores take them.
struct CodeJob {
  const uint8_t* codes;
  int64_t rows;
  int64_t row_stride;
  int64_t row_bytes;
  int bits;
  const int8_t* digits;  // (queries, digits_per_query) vectors
  int64_t queries;
  int digits_per_query;
  // (queries, rows), to which the products are added. They are integers, so any order is exact.
  double* out;

  SJLT_INLINE int64_t steps() const { return ceil_div(row_bytes, kStepBytes); }
  SJLT_INLINE int64_t vectors() const { return queries * digits_per_query; }
  SJLT_INLINE int64_t vector_bytes() const { return steps() * kStepBytes * (8 / bits); }

  // Joins the digits of a query's entries for one step, in the order in which they are stored.
  template <int kCodes>
  void read_entries(int64_t query, int64_t step, int32_t (&entries)[kCodes]) const {
    for (int32_t& entry : entries) entry = 0;
    for (int digit = 0; digit < digits_per_query; ++digit) {
      const int8_t* vector = digits + (query * digits_per_query + digit) * vector_bytes();
      const int8_t* of_step = vector + step * kCodes;
      for (int i = 0; i < kCodes; ++i) entries[i] += of_step[i] * (1 << 8 * digit);
    }
  }
};

// Rounds queries to whole units, and writes their digits for a CodeJob.
struct DigitJob {
  const double* queries;  // (count, k)
  const double* units;    // one for each query
  int64_t count;
  int64_t k;
  int64_t first_code;  // where a query starts among the codes of a row. The other digits are zero.
  int64_t steps;
  int phases;
  int digits_per_query;
  int8_t* digits;
  double* sums;  // to which each query's rounded entries are added

  SJLT_INLINE int64_t vector_bytes() const { return steps * kStepBytes * phases; }

  // Fills one place of a query's vectors, which meets this byte of its step. Returns the entry.
  SJLT_INLINE int32_t write(int64_t query, int64_t place, int byte) const {
    const int64_t step_start = place & -(int64_t{kStepBytes} * phases);
    const int64_t phase = (place - step_start) / kStepBytes;
    const int64_t column = step_start + int64_t{byte} * phases + phase - first_code;
    const double rounded =
        is_below(column, k) ? rint(queries[query * k + column] / units[query]) : 0;
    // A query of zeros, or one that is not finite, gives NaN here. Its unit then sets its scores.
    const int32_t entry = fabs(rounded) <= kMaxOfThreeDigits ? static_cast<int32_t>(rounded) : 0;
    const int32_t bytes = (entry + kDigitBiases) ^ kDigitBiases;
    for (int digit = 0; digit < digits_per_query; ++digit) {
      const int64_t vector = query * digits_per_query + digit;
      digits[vector * vector_bytes() + place] = static_cast<int8_t>(bytes >> 8 * digit);
    }
    return entry;
  }
};

// Calls `body` with the bits as a constant.
template <class Body>
auto with_bits(int bits, Body&& body) {
  if (bits == 1) return body(std::integral_constant<int, 1>{});
  if (bits == 2) return body(std::integral_constant<int, 2>{});
  return body(std::integral_constant<int, 4>{});
}

constexpr int kMaxFloatQueries = 4;
constexpr int kSegmentColumns = 8192;

// Products in float64 of rows of floats with a few queries. Either stride is 1.
//
// Each segment of the columns has sums of its own, so that a few long rows still make many tasks.
struct FloatJob {
  const void* data;
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
  const double* queries;  // (query_count, columns)
  int query_count;
  double* out;  // (segments, query_count + 1, rows). The last of each segment is of the squares.

  SJLT_INLINE int64_t segments() const { return ceil_div(columns, kSegmentColumns); }
  SJLT_INLINE double* sums(int64_t segment, int query) const {
    return out + (segment * (query_count + 1) + query) * rows;
  }
};

}  // namespace sjlt
