// Each image's gradient of a depthwise convolution's weight. No matrix product suits it.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kOutputs = 8;  // along a row, at once

// A thread sums kTaps neighbours in one row of the kernel, for two channels. If the taps and the
// outputs both step by one input, it reads each input once for all of them.
template <class T, int kTaps, bool kSlides>
__global__ void __launch_bounds__(kThreads)
    depthwise_kernel(const __grid_constant__ DepthwiseJob job) {
  using Pair = Pack<T, 2>;
  using Sums = Pack<Sum<T>, 2>;
  const auto& [down, across] = job.axes;
  const int pairs = job.channels / 2;
  wait_for_earlier_kernels();
  int64_t image = global_thread();
  const int pair = peel(image, pairs);
  const int kernel_row = peel(image, down.taps);
  const int first_tap = peel(image, (across.taps + kTaps - 1) / kTaps) * kTaps;
  const int part = peel(image, job.parts);
  if (image >= job.images) return;

  const auto read = [&](const Pair* row, int place, int length) {
    Pair values{};
    if (static_cast<unsigned>(place) < static_cast<unsigned>(length)) values = row[place * pairs];
    return Sums{{widen(values[0]), widen(values[1])}};
  };
  Sums sums[kTaps]{};
  const int rows = (down.outputs + job.parts - 1) / job.parts;
  for (int row = part * rows; row < min(down.outputs, (part + 1) * rows); ++row) {
    const int input_row = row * down.stride + kernel_row * down.dilation - down.padding;
    if (input_row < 0 || input_row >= down.inputs) continue;
    const Pair* deltas = static_cast<const Pair*>(job.delta) + pair +
                         (image * down.outputs + row) * across.outputs * pairs;
    const Pair* inputs = static_cast<const Pair*>(job.x) + pair +
                         (image * down.inputs + input_row) * across.inputs * pairs;
    for (int first = 0; first < across.outputs; first += kOutputs) {
      const int start = first * across.stride + first_tap * across.dilation - across.padding;
      Sums window[kOutputs + kTaps - 1];
#pragma unroll
      for (int i = 0; kSlides && i < kOutputs + kTaps - 1; ++i) {
        window[i] = read(inputs, start + i, across.inputs);
      }
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        const Sums delta = read(deltas, first + i, across.outputs);
        // An output past the end could meet a NaN that a stride leaves out.
        const int length = first + i < across.outputs ? across.inputs : 0;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          const int place = start + i * across.stride + tap * across.dilation;
          const Sums input = kSlides ? window[i + tap] : read(inputs, place, length);
          sums[tap][0] += delta[0] * input[0];
          sums[tap][1] += delta[1] * input[1];
        }
      }
    }
  }
  const int64_t first = ((image * job.parts + part) * down.taps + kernel_row) * across.taps;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (first_tap + tap >= across.taps) break;
    static_cast<Sums*>(job.out)[(first + first_tap + tap) * pairs + pair] = sums[tap];
  }
}

template <class T, int kTaps>
cudaError_t launch(const DepthwiseJob& job, const Queue& queue) {
  const auto& [down, across] = job.axes;
  const int64_t threads =
      job.images * job.parts * down.taps * ceil_div(across.taps, kTaps) * (job.channels / 2);
  const bool slides = across.stride == 1 && across.dilation == 1;
  return enqueue(slides ? depthwise_kernel<T, kTaps, true> : depthwise_kernel<T, kTaps, false>,
                 ceil_div(threads, kThreads), kThreads, 0, queue, job);
}

}  // namespace

cudaError_t depthwise_sums(const DepthwiseJob& job, DType dtype, const Queue& queue) {
  return with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    return job.axes[1].taps <= 3 ? launch<T, 3>(job, queue) : launch<T, 7>(job, queue);
  });
}

}  // namespace sjlt::cuda
