#include "bindings/gradients/patches.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "bindings/gradients/common.h"

namespace sjlt::bindings {
namespace {

constexpr int64_t kFirstAxis = 3;  // of x's dimensions
// With more channels last, the neighbours of a pixel lie too far apart to be read together.
constexpr int64_t kMaxInterleavedChannels = 8;

int64_t taps_of(const Axes& axes) {
  int64_t taps = 1;
  for (const ConvolutionAxis& axis : axes) taps *= axis.taps;
  return taps;
}

bool has_channels_last(const at::Tensor& x) { return x.stride(2) == 1 && x.size(2) > 1; }

bool suits_kernel_by_position(const Patches& patches) {
  const at::Tensor& x = patches.x;
  return patches.groups == 1 && suits_cuda_kernels(x) && is_in_words(x, 2) &&
         taps_of(patches.axes) <= kMaxTapsByPosition &&
         x.size(0) * patches.positions() * x.size(2) <= INT32_MAX;
}

at::Tensor by_kernel(const Patches& patches, bool by_position, int64_t positions,
                     int64_t features) {
  at::Tensor x = patches.x;
  if (!by_position && has_channels_last(x) && x.size(2) > kMaxInterleavedChannels)
    x = x.contiguous();
  const int64_t count = x.size(0) * patches.groups;
  const int64_t size = positions * features;
  const at::Tensor out = at::empty({count, size}, x.options());
  PatchJob job{};
  job.x = x.const_data_ptr();
  job.sample_stride = x.stride(0);
  job.image_stride = x.stride(1);
  job.channel_stride = x.stride(2);
  const auto trivial_axes = kPatchAxes - static_cast<int>(patches.axes.size());
  for (int axis = 0; axis < kPatchAxes; ++axis) {
    const int own = axis - trivial_axes;
    job.strides[axis] = own < 0 ? 0 : x.stride(kFirstAxis + own);
    job.axes[axis] = own < 0 ? kTrivialAxis : patches.axes[own];
  }
  job.samples = x.size(0);
  job.images = x.size(1);
  job.channels = static_cast<int>(x.size(2));
  job.groups = static_cast<int>(patches.groups);
  job.dtype = dtype_of(x);
  job.out = out.data_ptr();
  job.padded_positions = positions;
  job.padded_features = features;
  with_cuda_backend(x, [&](auto backend) { backend.patches(job, by_position); });
  return out.as_strided({count, positions, features},
                        {size, by_position ? features : 1, by_position ? 1 : positions});
}

int64_t extent_of(const ConvolutionAxis& along) {
  return int64_t{along.outputs - 1} * along.stride + int64_t{along.taps - 1} * along.dilation + 1;
}

// The stretch of x that the patches cover, with any margins of zeros.
at::Tensor covered(const Patches& patches) {
  at::DimVector shape(patches.x.sizes());
  for (size_t axis = 0; axis < patches.axes.size(); ++axis)
    shape[kFirstAxis + axis] = extent_of(patches.axes[axis]);
  const auto has_margin = [](const ConvolutionAxis& along) {
    return along.padding != 0 || extent_of(along) > along.inputs;
  };
  if (std::none_of(patches.axes.begin(), patches.axes.end(), has_margin)) return patches.x;
  at::Tensor padded = patches.x.new_zeros(shape);
  at::Tensor target = padded;
  at::Tensor source = patches.x;
  for (size_t axis = 0; axis < patches.axes.size(); ++axis) {
    const int64_t dim = kFirstAxis + static_cast<int64_t>(axis);
    const int64_t padding = patches.axes[axis].padding;  // negative for a later band of the image
    const int64_t first = std::max<int64_t>(0, -padding);
    const int64_t end = std::min(source.size(dim), shape[dim] - padding);
    if (end <= first) return padded;
    source = source.narrow(dim, first, end - first);
    target = target.narrow(dim, first + padding, end - first);
  }
  target.copy_(source);
  return padded;
}

at::Tensor by_operations(const Patches& patches, bool by_position, int64_t positions,
                         int64_t features) {
  const at::Tensor x = covered(patches);
  const int64_t channels = x.size(2) / patches.groups;
  struct Dims {
    at::DimVector sizes;
    at::DimVector strides;
  };
  Dims of_positions{{x.size(1)}, {x.stride(1)}};
  Dims of_features{{channels}, {x.stride(2)}};
  for (size_t axis = 0; axis < patches.axes.size(); ++axis) {
    const ConvolutionAxis& along = patches.axes[axis];
    const int64_t stride = x.stride(kFirstAxis + static_cast<int64_t>(axis));
    of_positions.sizes.push_back(along.outputs);
    of_positions.strides.push_back(stride * along.stride);
    of_features.sizes.push_back(along.taps);
    of_features.strides.push_back(stride * along.dilation);
  }
  Dims all{{x.size(0), patches.groups}, {x.stride(0), channels * x.stride(2)}};
  for (const Dims* dims :
       {by_position ? &of_positions : &of_features, by_position ? &of_features : &of_positions}) {
    all.sizes.append(dims->sizes);
    all.strides.append(dims->strides);
  }
  const at::Tensor view = x.as_strided(all.sizes, all.strides);
  const int64_t count = x.size(0) * patches.groups;
  if (by_position) return view.reshape({count, positions, features});
  at::Tensor matrices = view.reshape({count, patches.features(), patches.positions()});
  if (positions > patches.positions() || features > patches.features()) {
    matrices = at::constant_pad_nd(
        matrices, {0, positions - patches.positions(), 0, features - patches.features()});
  }
  return matrices.transpose(1, 2);
}

}  // namespace

Patches Patches::pixels_of(const at::Tensor& x, int64_t groups) {
  Axes axes;
  for (const int64_t size : x.sizes().slice(kFirstAxis))
    axes.push_back({static_cast<int>(size), static_cast<int>(size), 1, 1, 0, 1});
  return {x, axes, groups};
}

int64_t Patches::positions() const {
  int64_t count = x.size(1);
  for (const ConvolutionAxis& axis : axes) count *= axis.outputs;
  return count;
}

int64_t Patches::features() const { return x.size(2) / groups * taps_of(axes); }

bool Patches::are_pixels() const {
  return std::all_of(axes.begin(), axes.end(), [](const ConvolutionAxis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 && axis.outputs == axis.inputs;
  });
}

bool Patches::are_by_position() const {
  const bool is_copied_by_channel = !x.is_cuda() && taps_of(axes) == 1;
  return has_channels_last(x) &&
         (are_pixels() || is_copied_by_channel || suits_kernel_by_position(*this));
}

at::Tensor Patches::matrices(int64_t padded_positions, int64_t padded_features) const {
  const bool is_padded = padded_positions > positions() || padded_features > features();
  const bool by_position = !is_padded && are_by_position();
  // Pixels mostly need no copy.
  const bool needs_kernel = is_padded || !are_pixels();
  if (needs_kernel && suits_cuda_kernels(x) && padded_positions <= INT32_MAX)
    return by_kernel(*this, by_position, padded_positions, padded_features);
  return by_operations(*this, by_position, padded_positions, padded_features);
}

}  // namespace sjlt::bindings
