// The arguments of out += Σ factor × S x over some terms x, for every sample.
#pragma once

#include "core/job.h"
#include "core/matrix.h"

namespace sjlt {

// A (samples, d) tensor with contiguous samples, which meets the matrix from column `offset` on.
struct Term {
  const void* data;
  int64_t sample_stride;
  int64_t d;
  uint64_t offset;
  double factor;  // with the matrix's own scale
  DType dtype;    // float64 if the sums are, and otherwise any other
};

struct TermsJob {
  int64_t samples;
  int32_t k;
  int32_t c;
  DType dtype;  // of the sums: float32 or float64
  void* out;    // contiguous (samples, k) sums

  SJLT_INLINE Tiling tiling(const Term& term) const { return {term.d, k, c, term.offset}; }
};

constexpr int kMaxTerms = 96;  // of one job

}  // namespace sjlt
