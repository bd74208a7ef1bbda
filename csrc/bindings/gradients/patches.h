// A convolution's input as the matrices whose products give its weight's gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/convolution.h"

namespace sjlt::bindings {

using Axes = c10::SmallVector<ConvolutionAxis, kPatchAxes>;

// A sample's positions are (images, outputs), and a group's features are (channels, taps).
struct Patches {
  at::Tensor x;  // (samples, images, channels, one dimension for each axis)
  Axes axes;
  int64_t groups;

  // Each pixel by itself.
  static Patches pixels_of(const at::Tensor& x, int64_t groups);

  int64_t positions() const;
  int64_t features() const;
  bool are_pixels() const;
  // Whether `matrices` has contiguous features. Otherwise it has contiguous positions.
  bool are_by_position() const;

  // (samples × groups, positions, features). The caller may ask for more of either, unless they
  // `are_by_position`. Further positions hold zeros, and further features anything.
  at::Tensor matrices(int64_t padded_positions, int64_t padded_features) const;
};

}  // namespace sjlt::bindings
