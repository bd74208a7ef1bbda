// The projection of a product that is never formed, on the CPU and on CUDA.
#pragma once

#include "bindings/call.h"

namespace sjlt::bindings {

// It takes a seeded matrix, and (samples, tokens, ...) factors of one dtype whose product has fewer
// than 2³¹ entries. It refuses tensors that are under autograd or a transform.
bool can_add_outer(const MatrixArguments& matrix, const at::Tensor& rows,
                   const at::Tensor& columns);
// Whether these are sums that `add_outer` can write to, for such factors.
bool can_hold_outer(const at::Tensor& out, const at::Tensor& rows);

// out += factor × S vec(Σ_t rows[:, t] ⊗ columns[:, t]), for unrounded (samples, k) sums.
void add_outer(const at::Tensor& out, const MatrixArguments& matrix, const at::Tensor& rows,
               const at::Tensor& columns, double factor);

}  // namespace sjlt::bindings
