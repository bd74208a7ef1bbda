// Each sample's gradients of a scale and of a bias, in at least float32.
#pragma once

#include <ATen/core/Tensor.h>

namespace sjlt::bindings {

// The mean, variance and eps of each channel.
using ChannelStatistics = std::tuple<at::Tensor, at::Tensor, double>;

// Tensors are (samples, rows, ...), and sums are over the rows. With `by_channel`, they are
// (samples, rows, channels, ...), and sums are also over all that follows the channels.

// Σ terms · factors, or Σ terms.
at::Tensor feature_sums(const at::Tensor& terms, const std::optional<at::Tensor>& factors,
                        bool by_channel);

// Both, in one pass. With statistics, which need `by_channel`, the factors are normalised first.
std::pair<at::Tensor, at::Tensor> both_feature_sums(
    const at::Tensor& terms, const at::Tensor& factors, bool by_channel,
    const std::optional<ChannelStatistics>& statistics);

}  // namespace sjlt::bindings
