// The transpose for c = 1, where each tile of x is y itself, rotated and with signs flipped. A warp
// keeps a stretch of y in registers and writes it to up to 32 tiles, so k can be any size.
#pragma once

#include "cuda/common/columns.cuh"

namespace sjlt::cuda {

// Negates `value` if the top bit of `bits` is set.
template <class T>
__device__ __forceinline__ T flip_by_top_bit(T value, uint32_t bits) {
  if constexpr (sizeof(T) == 2) {
    return {static_cast<uint16_t>(value.bits ^ (bits >> 16 & 0x8000))};
  } else {
    return value * unit_from_top_bit<T>(bits);
  }
}

// A split is a power of two of tiles, and lies within one sign word.
template <class T, int kSamples, int kRows, class AnyTiling>
__global__ void __launch_bounds__(kDirectThreads)
    transpose_spread_kernel(Job job, const __grid_constant__ TransposeSpreadPlan plan,
                            AnyTiling tiling, Seed seed) {
  wait_for_earlier_kernels();
  const int lane = threadIdx.x % kWarp;
  uint64_t warp = global_thread() / kWarp;
  const uint32_t first_row = peel(warp, plan.parts) * kWarp * kRows;
  const Slice slice(warp, job, plan, kSamples);
  if (slice.split >= plan.splits) return;
  const int samples = min(job.samples - slice.sample, int64_t{kSamples});
  const uint32_t k = job.k;

  T rows[kSamples][kRows];
#pragma unroll
  for (int s = 0; s < kSamples; ++s) {
    const T* sample = job.in.at<T>(slice.group, slice.sample + min(s, samples - 1));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[s][r] = sample[min(first_row + lane + r * kWarp, k - 1) * job.in.stride];
    }
  }

  const MatrixOver<AnyTiling> matrix(tiling, seed);
  const int64_t done = slice.split * plan.tiles_per_split;
  const uint64_t tile = plan.first_tile + done;
  uint32_t signs[kRows];
  matrix.template sign_words<kRows>(tile, first_row + lane, kWarp,
                                    [&](int r, uint32_t word) { signs[r] = word; });
  const Landing own = matrix.landing(tile + lane, 0);
  T* out = job.out.at<T>(slice.group, slice.sample);

  const int tiles = min(plan.tiles_per_split, plan.tiles - done);
  for (int i = 0; i < tiles; ++i) {
    const Landing landing{__shfl_sync(~0U, own.column, i), __shfl_sync(~0U, own.count, i),
                          __shfl_sync(~0U, own.start, i)};
    const uint32_t sign_shift = SeededMatrix::sign_shift(tile + i);
    const uint32_t position = SeededMatrix::rotate(first_row, k - landing.start, k);
    const bool whole = position + kWarp * kRows <= landing.count && first_row + kWarp * kRows <= k;
    T* target = out + landing.column;
#pragma unroll
    for (int s = 0; s < kSamples; ++s, target += job.out.sample_stride) {
      if (s >= samples) break;
      T values[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        values[r] = flip_by_top_bit(rows[s][r], signs[r] << sign_shift);
      if (whole) {
        store_stretch(target + position + lane, values);
        continue;
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int at = SeededMatrix::rotate(position, lane + r * kWarp, k);
        if (first_row + lane + r * kWarp < k && at < landing.count) target[at] = values[r];
      }
    }
  }
}

template <class T, class AnyTiling>
cudaError_t transpose(const Launch& launch, const TransposeSpreadPlan& plan,
                      const SeededSource<AnyTiling>& source) {
  return with_variant<kTransposeSpread>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (v.has_one_sample() || !SeededSource<AnyTiling>::kIsInterleaved) {
      return run_plan(transpose_spread_kernel<T, v.samples, v.items, AnyTiling>, launch, plan,
                      source.tiling, source.seed);
    }
    return cudaErrorInvalidConfiguration;
  });
}

}  // namespace sjlt::cuda
