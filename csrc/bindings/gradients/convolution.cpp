#include "bindings/gradients/convolution.h"

#include <ATen/ops/empty.h>

#include "bindings/gradients/common.h"
#include "bindings/gradients/patches.h"

namespace sjlt::bindings {
namespace {

// Fewer positions are not padded, as such a product is seldom formed.
constexpr int64_t kMinPaddedPositions = 8;

Axes checked_axes(const Convolved& convolved) {
  const at::Tensor& x = convolved.x;
  const at::Tensor& delta = convolved.delta;
  const size_t count = convolved.kernel.size();
  TORCH_CHECK_VALUE(count >= 1 && count <= kPatchAxes && convolved.stride.size() == count &&
                        convolved.padding.size() == count && convolved.dilation.size() == count &&
                        x.sizes().size() == count + 3 && delta.dim() == x.dim() &&
                        x.sizes().slice(0, 2) == delta.sizes().slice(0, 2) &&
                        convolved.groups > 0 && x.size(2) % convolved.groups == 0 &&
                        delta.size(2) % convolved.groups == 0 && x.device() == delta.device() &&
                        x.dtype() == delta.dtype(),
                    "the tensors do not belong to this convolution");
  Axes axes;
  for (size_t axis = 0; axis < count; ++axis) {
    const int64_t inputs = x.sizes()[3 + axis];
    const int64_t outputs = delta.sizes()[3 + axis];
    TORCH_CHECK_VALUE(std::max(inputs, outputs) <= INT32_MAX / 2,
                      "a convolution's sides must be under 2³⁰");
    axes.push_back({static_cast<int>(inputs), static_cast<int>(outputs), convolved.kernel[axis],
                    convolved.stride[axis], convolved.padding[axis], convolved.dilation[axis]});
  }
  return axes;
}

bool suits_depthwise_kernel(const Convolved& convolved) {
  const auto suits = [&](const at::Tensor& tensor) {
    return suits_cuda_kernels(tensor) && tensor.size(2) == convolved.groups &&
           tensor.numel() / (tensor.size(0) * tensor.size(1)) <= INT32_MAX;
  };
  return convolved.groups % 2 == 0 && convolved.kernel.size() <= 2 && suits(convolved.x) &&
         suits(convolved.delta);
}

// (samples, channels, taps...). No matrix product suits a depthwise convolution.
at::Tensor depthwise_gradients(const Convolved& convolved, const Axes& axes) {
  constexpr int64_t kEnoughThreads = 1 << 17;
  const auto with_channels_last = [](const at::Tensor& tensor) {
    const at::Tensor images = tensor.movedim(2, -1).contiguous();
    const auto address = reinterpret_cast<intptr_t>(images.const_data_ptr());
    return address % (2 * images.element_size()) == 0 ? images : images.clone();
  };
  const at::Tensor x = with_channels_last(convolved.x);
  const at::Tensor delta = with_channels_last(convolved.delta);
  // The kernel takes a 1-D convolution as a 2-D one of height 1.
  const ConvolutionAxis down = axes.size() == 2 ? axes.front() : kTrivialAxis;
  const ConvolutionAxis across = axes.back();
  const int64_t images = x.size(0) * x.size(1);
  const int64_t channels = convolved.groups;
  const int64_t threads = images * down.taps * channels / 2;
  const int64_t parts = std::min<int64_t>(ceil_div(kEnoughThreads, threads), down.outputs);
  const at::Tensor sums =
      at::empty({x.size(0), x.size(1) * parts, int64_t{down.taps} * across.taps, channels},
                x.options().dtype(sum_type(x)));
  const DepthwiseJob job{
      x.const_data_ptr(),         delta.const_data_ptr(),  sums.data_ptr(), images,
      static_cast<int>(channels), static_cast<int>(parts), {down, across}};
  with_cuda_backend(x, [&](auto backend) { backend.depthwise_sums(job, dtype_of(x)); });
  const at::Tensor by_sample = sums.size(1) == 1 ? sums.select(1, 0) : sums.sum(1);
  return by_sample.transpose(1, 2).contiguous();
}

void hand_over(const Patches& patches, const at::Tensor& delta, bool allows_tf32,
               int64_t first_sample, const PartReceivers& receivers) {
  const int64_t features = patches.features();
  int64_t padded_positions = patches.positions();
  int64_t padded_features = features;
  if (wants_alignment(delta, allows_tf32) && !patches.are_by_position() &&
      padded_positions >= kMinPaddedPositions) {
    const int64_t word = cuda::kWordBytes / delta.element_size();
    padded_positions = round_up(padded_positions, word);
    padded_features = round_up(features, word);
  }
  const Patches pixels = Patches::pixels_of(delta, patches.groups);
  const Outer product{pixels.matrices(padded_positions, pixels.features()),
                      patches.matrices(padded_positions, padded_features), allows_tf32};
  if (patches.groups == 1 && padded_features == features) {
    receivers.of_product(first_sample, product);
    return;
  }
  const at::Tensor formed = span_of(product.formed(), 2, 0, features);
  receivers.of_formed(first_sample, formed.reshape({delta.size(0), delta.size(2), features}));
}

}  // namespace

void for_each_part(const Convolved& convolved, const PartReceivers& receivers) {
  const WithoutAutograd guard;
  const Patches whole{convolved.x, checked_axes(convolved), convolved.groups};
  if (suits_depthwise_kernel(convolved)) {
    receivers.of_formed(0, depthwise_gradients(convolved, whole.axes));
    return;
  }
  const at::Tensor& x = convolved.x;
  const at::Tensor& delta = convolved.delta;
  // These count the bytes that one sample needs.
  const int64_t feature_bytes = whole.features() * x.element_size();
  const int64_t patch_bytes =
      whole.are_pixels() ? 0 : whole.groups * whole.positions() * feature_bytes;
  const bool may_be_formed_here = whole.groups > 1 || (wants_alignment(x, convolved.allows_tf32) &&
                                                       feature_bytes % cuda::kWordBytes != 0);
  const int64_t held = patch_bytes + (may_be_formed_here ? delta.size(2) * feature_bytes : 0);
  const int64_t samples = even_size(x.size(0), held == 0 ? x.size(0) : convolved.max_bytes / held);

  // A large image is taken in bands, along its first axis.
  const int64_t height = delta.size(3);
  const int64_t room = std::max(convolved.max_bytes, bytes_of(x) / x.size(0));
  const int64_t band =
      even_size(height, height / ceil_div(std::max<int64_t>(1, patch_bytes), room));
  for (int64_t first = 0; first < x.size(0); first += samples) {
    Patches patches{span_of(x, 0, first, samples), whole.axes, whole.groups};
    const at::Tensor own_delta = span_of(delta, 0, first, samples);
    ConvolutionAxis& banded = patches.axes.front();
    for (int64_t top = 0; top < height; top += band) {
      banded.outputs = static_cast<int>(std::min(band, height - top));
      banded.padding = static_cast<int>(whole.axes.front().padding - top * banded.stride);
      hand_over(patches, span_of(own_delta, 3, top, band), convolved.allows_tf32, first, receivers);
    }
  }
}

}  // namespace sjlt::bindings
