// The arguments of the kernels for each sample's gradient of a convolution's weight.
#pragma once

#include "core/dtypes.h"

namespace sjlt {

// Along one axis of a convolution.
struct ConvolutionAxis {
  int inputs, outputs, taps, stride, padding, dilation;
};

constexpr ConvolutionAxis kTrivialAxis{1, 1, 1, 1, 0, 1};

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

constexpr int kPatchAxes = 3;  // a convolution with fewer gets trivial ones in front

// Copies the inputs that each output of a convolution sees. A patch's features are (channels,
// taps), as in the weight. A sample's positions are (images, outputs).
struct PatchJob {
  const void* x;  // (samples, images, channels, three axes), with these strides
  int64_t sample_stride;
  int64_t image_stride;
  int64_t channel_stride;
  int64_t strides[kPatchAxes];
  ConvolutionAxis axes[kPatchAxes];
  int64_t samples;
  int64_t images;
  int channels;
  int groups;
  DType dtype;
  void* out;
  // Of a sample's group in `out`. Further positions get zeros, and further features nothing.
  int64_t padded_positions;
  int64_t padded_features;

  SJLT_INLINE int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  SJLT_INLINE int64_t positions() const {
    return images * axes[0].outputs * axes[1].outputs * axes[2].outputs;
  }
};

constexpr int kMaxTapsByPosition = 32;

}  // namespace sjlt
