// Rounds rows to the codes of a packed store. docs/store-format.md defines them.
#pragma once

#include "core/portable.h"

namespace sjlt {

constexpr int64_t kRoundedPart = 4096;  // the numbers of a row whose sums are taken together

// All tensors are contiguous.
struct RoundingJob {
  double* values;       // (rows, k). Each is replaced by its level, which is an odd integer.
  const double* steps;  // for each row, the distance between levels
  uint8_t* codes;       // (rows, code_bytes), with the first code in the lowest bits
  double* sums;         // (rows, parts, 2): of value × level, and of level²
  int64_t rows;
  int64_t k;
  int bits;

  SJLT_INLINE int64_t parts() const { return ceil_div(k, kRoundedPart); }
  SJLT_INLINE int64_t code_bytes() const { return ceil_div(k * bits, 8); }

  // A NaN gets the code 0.
  SJLT_INLINE int code_of(double value, double step) const {
    const double place = value / step + (1 << (bits - 1));
    const double highest = (1 << bits) - 1;
    const double above_zero = place > 0 ? place : 0;
    return static_cast<int>(above_zero < highest ? above_zero : highest);
  }
  SJLT_INLINE double level_of(int code) const { return 2 * code + 1 - (1 << bits); }
};

}  // namespace sjlt
