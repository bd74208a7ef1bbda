// The arguments of the cross-entropy of each row of logits, and of its gradient.
#pragma once

#include "core/job.h"

namespace sjlt {

// A row with this label is never read. Its loss and its gradient are zero.
constexpr int64_t kIgnoredLabel = -100;

// Turns a row's logits into log-probabilities. As one number, a large logit would round it.
template <class S>
struct Normaliser {
  S largest;
  S log_sum;  // of exp(logit - largest)

  template <class Values>
  SJLT_INLINE Values log_probability(const Values& logits) const {
    return (logits - largest) - log_sum;
  }
};

// All but the logits are contiguous, and no size is zero.
struct CrossEntropyJob {
  View logits;  // (texts, tokens, classes), with a stride of 1
  DType dtype;
  int64_t rows;  // texts × tokens
  int64_t tokens;
  int64_t classes;
  const int64_t* labels;
  // The forward pass writes these for each row, in the type of the sums. The backward pass reads
  // them, and finds the losses' gradients in the place of the losses.
  void* normalisers;
  void* losses;
  void* gradients;  // of the logits, which only the backward pass has

  template <class T>
  SJLT_INLINE const T* row(int64_t number) const {
    return logits.at<T>(number / tokens, number % tokens);
  }
  template <class T>
  SJLT_INLINE Normaliser<Sum<T>>& normaliser(int64_t number) const {
    return static_cast<Normaliser<Sum<T>>*>(normalisers)[number];
  }
  template <class T>
  SJLT_INLINE Sum<T>& loss(int64_t number) const {
    return static_cast<Sum<T>*>(losses)[number];
  }
  template <class T>
  SJLT_INLINE T* gradient(int64_t number) const {
    return static_cast<T*>(gradients) + number * classes;
  }
};

}  // namespace sjlt
