// The arguments for each image's gradient of a depthwise convolution's weight.
#pragma once

#include <cstdint>

namespace sjlt {

// Along one axis of a convolution.
struct ConvolutionAxis {
  int inputs, outputs, taps, stride, padding, dilation;
};

// Tensors are contiguous, with an even number of channels last, and aligned to two elements.
struct DepthwiseJob {
  const void* x;
  const void* delta;
  void* out;  // (images, parts, taps down, taps across, channels), unrounded
  int64_t images;
  int channels;
  int parts;  // into which the output's rows are cut, so that a few images fill the GPU
  ConvolutionAxis axes[2];
};

}  // namespace sjlt
