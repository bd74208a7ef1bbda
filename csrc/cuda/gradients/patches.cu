// Copies a convolution's patches, in the order that reads its input best.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChannelsPerThread = 8;  // by feature

// A thread moves at least four bytes at once.
template <class Bits>
constexpr int kUnit = sizeof(Bits) == 2 ? 2 : 1;

// Where a patch starts, which may be outside the image.
struct Corner {
  int64_t index;  // in the sample, for the first channel
  int places[kPatchAxes];

  __device__ Corner(const PatchJob& job, uint32_t position) : index(0) {
#pragma unroll
    for (int axis = kPatchAxes - 1; axis >= 0; --axis) {
      const ConvolutionAxis& along = job.axes[axis];
      places[axis] = peel(position, along.outputs) * along.stride - along.padding;
      index += places[axis] * job.strides[axis];
    }
    index += position * job.image_stride;
  }
};

// How far a tap lies from the corner.
struct Tap {
  int64_t index;
  int places[kPatchAxes];

  SJLT_INLINE static Tap at(const PatchJob& job, int first, int second, int third) {
    Tap tap{0, {first, second, third}};
    for (int axis = 0; axis < kPatchAxes; ++axis) {
      tap.places[axis] *= job.axes[axis].dilation;
      tap.index += tap.places[axis] * job.strides[axis];
    }
    return tap;
  }

  __device__ bool is_inside(const PatchJob& job, const Corner& corner) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < kPatchAxes; ++axis) {
      const auto place = static_cast<uint32_t>(corner.places[axis] + places[axis]);
      inside &= place < static_cast<uint32_t>(job.axes[axis].inputs);
    }
    return inside;
  }
};

struct Taps {
  int count = 0;
  Tap taps[kMaxTapsByPosition];

  explicit Taps(const PatchJob& job) {
    for (int first = 0; first < job.axes[0].taps; ++first) {
      for (int second = 0; second < job.axes[1].taps; ++second) {
        for (int third = 0; third < job.axes[2].taps; ++third)
          taps[count++] = Tap::at(job, first, second, third);
      }
    }
  }
};

// A thread reads all taps of one unit of channels, and its neighbours the next channels. Shared
// memory brings them into the weight's order, in which a warp's share of the result is one stretch.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    by_position_kernel(const __grid_constant__ PatchJob job, const __grid_constant__ Taps list,
                       uint32_t positions, uint32_t units) {
  constexpr int kTapsInFlight = 9;
  using Unit = Pack<Bits, kUnit<Bits>>;
  wait_for_earlier_kernels();
  const int taps = list.count;
  const int lane = threadIdx.x % kWarp;
  const uint32_t first_unit = global_thread() - lane;
  if (first_unit >= units) return;
  Unit* staged = reinterpret_cast<Unit*>(shared_memory()) + (threadIdx.x - lane) * taps;

  uint32_t sample = min(first_unit + lane, units - 1);
  const int channel = peel(sample, job.channels / kUnit<Bits>) * kUnit<Bits>;
  const Corner corner(job, peel(sample, positions));
  const Bits* x =
      static_cast<const Bits*>(job.x) + sample * job.sample_stride + corner.index + channel;
  Bits* own = reinterpret_cast<Bits*>(staged + lane * taps);
  for (int first = 0; first < taps; first += kTapsInFlight) {
    Unit values[kTapsInFlight]{};
#pragma unroll
    for (int n = 0; n < kTapsInFlight; ++n) {
      if (first + n < taps && list.taps[first + n].is_inside(job, corner))
        values[n] = *reinterpret_cast<const Unit*>(x + list.taps[first + n].index);
    }
#pragma unroll
    for (int n = 0; n < kTapsInFlight; ++n) {
#pragma unroll
      for (int i = 0; i < kUnit<Bits>; ++i) {
        if (first + n < taps) own[i * taps + first + n] = values[n][i];
      }
    }
  }
  __syncwarp();

  const int words = min(units - first_unit, uint32_t{kWarp}) * taps * sizeof(Unit) / sizeof(int4);
  auto* out = reinterpret_cast<int4*>(static_cast<Unit*>(job.out) + int64_t{first_unit} * taps);
  for (int i = lane; i < words; i += kWarp) out[i] = reinterpret_cast<const int4*>(staged)[i];
}

// A thread copies all taps of a few channels for one unit of positions, and its neighbours for the
// next positions.
template <class Bits, int kPositions>
__global__ void __launch_bounds__(kThreads)
    by_feature_kernel(const __grid_constant__ PatchJob job, uint32_t positions) {
  using Unit = Pack<Bits, kPositions>;
  wait_for_earlier_kernels();
  const int group_channels = job.channels / job.groups;
  const int64_t units = job.padded_positions / kPositions;
  int64_t sample = global_thread();
  const uint32_t position = peel(sample, units) * kPositions;
  const int first = peel(sample, ceil_div(group_channels, kChannelsPerThread)) * kChannelsPerThread;
  const int group = peel(sample, job.groups);
  if (sample >= job.samples) return;

  const Corner corners[2] = {Corner(job, position), Corner(job, position + kPositions - 1)};
  const int channels = min(kChannelsPerThread, group_channels - first);
  const Bits* x = static_cast<const Bits*>(job.x) + sample * job.sample_stride +
                  (group * group_channels + first) * job.channel_stride;
  const int64_t taps = job.taps();
  const int64_t first_feature = (sample * job.groups + group) * job.padded_features + first * taps;
  Unit* out = static_cast<Unit*>(job.out) + first_feature * units + position / kPositions;

  const auto copy = [&](const Tap& tap) {
    Unit values[kChannelsPerThread]{};
#pragma unroll
    for (int i = 0; i < kPositions; ++i) {
      const bool is_read = position + i < positions && tap.is_inside(job, corners[i]);
      const Bits* source = x + corners[i].index + tap.index;
#pragma unroll
      for (int n = 0; n < kChannelsPerThread; ++n, source += job.channel_stride) {
        if (is_read && n < channels) values[n][i] = *source;
      }
    }
#pragma unroll
    for (int n = 0; n < kChannelsPerThread; ++n) {
      if (n < channels) out[n * taps * units] = values[n];
    }
  };
  for (int deep = 0; deep < job.axes[0].taps; ++deep) {
    for (int down = 0; down < job.axes[1].taps; ++down) {
#pragma unroll 1
      for (int across = 0; across < job.axes[2].taps; ++across, out += units)
        copy(Tap::at(job, deep, down, across));
    }
  }
}

template <class Body>
cudaError_t with_bits(DType dtype, const Body& body) {
  if (element_bytes(dtype) == 2) return body(uint16_t{});
  return element_bytes(dtype) == 4 ? body(uint32_t{}) : body(uint64_t{});
}

template <class Bits, int kPositions>
cudaError_t launch_by_feature(const PatchJob& job, const Queue& queue) {
  const int64_t threads = job.samples * job.groups * (job.padded_positions / kPositions) *
                          ceil_div(job.channels / job.groups, kChannelsPerThread);
  return enqueue(by_feature_kernel<Bits, kPositions>, ceil_div(threads, kThreads), kThreads, 0,
                 queue, job, static_cast<uint32_t>(job.positions()));
}

}  // namespace

cudaError_t patches_by_position(const PatchJob& job, const Queue& queue) {
  if (job.taps() > kMaxTapsByPosition) return cudaErrorInvalidValue;
  return with_bits(job.dtype, [&](auto bits) {
    using Bits = decltype(bits);
    const int64_t units = job.samples * job.positions() * (job.channels / kUnit<Bits>);
    const int shared_bytes = kThreads * job.taps() * kUnit<Bits> * sizeof(Bits);
    return enqueue(by_position_kernel<Bits>, ceil_div(units, kThreads), kThreads, shared_bytes,
                   queue, job, Taps(job), static_cast<uint32_t>(job.positions()),
                   static_cast<uint32_t>(units));
  });
}

cudaError_t patches_by_feature(const PatchJob& job, const Queue& queue) {
  return with_bits(job.dtype, [&](auto bits) {
    using Bits = decltype(bits);
    if (job.padded_positions % kUnit<Bits> != 0) return launch_by_feature<Bits, 1>(job, queue);
    return launch_by_feature<Bits, kUnit<Bits>>(job, queue);
  });
}

}  // namespace sjlt::cuda
