// The arguments for each sample's gradients of a scale and of a bias: sums over its rows.
#pragma once

#include "core/job.h"

namespace sjlt {

// A factor x counts as (x - mean) / √(variance + eps). Both are contiguous, with one number for
// each feature.
struct Statistics {
  const void* mean;  // null if the factors count as they are
  const void* variance;
  double eps;
  DType dtype;
};

// The tensors are (samples, rows, features), and each entry may be a contiguous run of positions.
struct FeatureSumsJob {
  View terms;
  View factors;  // its data may be null
  Statistics statistics;
  int64_t samples;
  int64_t rows;
  int64_t features;
  int64_t positions;
  DType dtype;
  // Contiguous (samples, features), unrounded.
  void* of_products;  // null if there are no factors
  void* of_terms;     // may be null if there are
};

}  // namespace sjlt
