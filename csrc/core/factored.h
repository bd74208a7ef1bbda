// The arguments of FactGraSS: y = S vec(Σ_t left[t, mask] ⊗ right[t, mask]) for every sample.
#pragma once

#include "core/job.h"

namespace sjlt {

struct Factor {
  View in;  // (samples, tokens, features)
  DType dtype;
  int64_t features;
  const int64_t* mask;
  int32_t kept;    // the mask's size
  float appended;  // the value of the feature after the last, which stands for a bias
};

struct FactoredJob {
  Factor left;
  Factor right;
  int64_t tokens;
  const bool* counted;  // (samples, tokens), or null if all tokens count
};

}  // namespace sjlt
