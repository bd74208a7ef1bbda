// Σ_t rows[:, t] ⊗ columns[:, t], for (samples, tokens, features) factors: the per-sample gradient
// of a matrix. It is either formed, or projected straight from its factors.
#pragma once

#include "bindings/call.h"

namespace sjlt::bindings {

struct Outer {
  at::Tensor rows;
  at::Tensor columns;
  bool allows_tf32 = false;

  // (samples, the rows' features, the columns' features)
  at::Tensor formed() const;
};

// Whether cuBLAS multiplies such a factor at full speed only if its lines are whole words.
bool wants_alignment(const at::Tensor& factor, bool allows_tf32);

// Whether `add_unformed` can take it, and should take less time than forming it in so many pieces.
bool is_quicker_unformed(const Outer& outer, const MatrixArguments& matrix, int64_t pieces);

// Adds factor × its projection to contiguous, unrounded (samples, k) sums. It takes plain memory, a
// seeded matrix, and fewer than 2³¹ entries.
void add_unformed(const at::Tensor& out, const MatrixArguments& matrix, const at::Tensor& rows,
                  const at::Tensor& columns, double factor);

}  // namespace sjlt::bindings
