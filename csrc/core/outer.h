// The arguments of out += factor × S vec(Σ_t rows[t] ⊗ columns[t]) for every sample.
#pragma once

#include "core/job.h"
#include "core/matrix.h"

namespace sjlt {

// No size is zero, and height × width fits in an int32.
struct OuterJob {
  View rows;     // (samples, tokens, height)
  View columns;  // (samples, tokens, width)
  DType dtype;
  int64_t samples;
  int64_t tokens;
  int32_t height;
  int32_t width;
  Tiling tiling;
  double factor;  // with the matrix's own scale
  void* out;      // contiguous (samples, k) sums

  // Kernels first copy each token's row and column side by side, as its features.
  SJLT_INLINE int64_t features() const { return int64_t{height} + width; }
};

}  // namespace sjlt
