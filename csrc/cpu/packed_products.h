// Whole products of packed rows with a few queries, in one pass over the rows.
#pragma once

#include "cpu/kernels.h"

namespace sjlt::cpu {

// A row's head starts with a float64 norm and a float32 scale. Its bfloat16 weights come next.
constexpr int kHeadBytes = 16;

// The result is (code product + start) × factor × scale + weights · in_basis.
struct PackedJob {
  CodeJob codes;        // its output starts as zeros, and ends as the result
  const uint8_t* rows;  // with the codes' stride
  int64_t directions;
  const double* in_basis;  // (queries, directions)
  const double* starts;    // one for each query
  const double* factors;   // one for each query
  double* norms;           // for a copy of each row's
};

void packed_products(const PackedJob& job, const Threads& threads);

// Other work on the rows, which is done once for each, while it is in the cache.
struct RowVisitor {
  int64_t lead_bytes = 0;  // that it reads before each row's codes
  std::function<void(int64_t first_row, int64_t last_row)> visit;  // may be empty
};

void code_products(const CodeJob& job, const RowVisitor& visitor, const Threads& threads);

}  // namespace sjlt::cpu
