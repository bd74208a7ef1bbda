// What writing a store needs: checksums of tensors, and rows in a few bits.
#pragma once

#include <ATen/core/Tensor.h>

namespace sjlt::bindings {

// As core/block_sums.h defines them, in int64, for one tensor after another. All are contiguous,
// and on the multipliers' device.
at::Tensor block_sums(const std::vector<at::Tensor>& tensors, const at::Tensor& multipliers);

// As core/rounding.h defines it, for (rows, k) values and (rows, 1) steps in float64. It replaces
// the values by their levels. Gives the codes, and the (rows, 2) sums of value × level and level².
std::pair<at::Tensor, at::Tensor> round_rows(const at::Tensor& values, const at::Tensor& steps,
                                             int64_t bits);

}  // namespace sjlt::bindings
