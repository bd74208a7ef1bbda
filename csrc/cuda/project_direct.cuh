// The direct gather: a thread owns one output row of a few samples and reads global memory itself.
// It takes any strides and starts at once, but reads the input c times.
#pragma once

#include "cuda/sink.cuh"

namespace sjlt::cuda {

template <class T, int kPack, int kSamples, int kRegisters>
__global__ void __launch_bounds__(kDirectThreads, 65536 / (kRegisters * kDirectThreads))
    project_direct_kernel(Job job, Plan plan, Tiling tiling, Seed seed, Sink<T> sink) {
  wait_for_earlier_kernels();
  using Element = Pack<T, kPack>;
  uint64_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int row = peel(index, job.k);
  const Slice slice(index, job, plan, plan.lanes * kSamples * kPack);
  const auto sample = [&](int s) { return slice.sample + (s * plan.lanes + lane) * kPack; };
  if (slice.split >= plan.splits || sample(0) >= job.samples) return;

  const T* samples[kSamples];
#pragma unroll
  for (int s = 0; s < kSamples; ++s) {
    samples[s] = job.in.at<T>(slice.group, sample(sample(s) < job.samples ? s : 0));
  }

  const SeededMatrix matrix(tiling, seed);
  const int band = matrix.band_of(row);
  const int height = matrix.height(band);
  const int band_row = row - matrix.first_row(band);
  const uint64_t begin = plan.first_tile + slice.split * plan.split_size;

  Pack<Sum<T>, kPack> sums[kSamples] = {};
  uint32_t signs = 0;
  for (uint64_t tile = begin; tile < begin + plan.split_size; tile += kDirectTilesInFlight) {
    Element values[kDirectTilesInFlight][kSamples] = {};
#pragma unroll
    for (int i = 0; i < kDirectTilesInFlight; ++i) {
      const int position = matrix.rotate(band_row, height - matrix.shift(tile + i, band), height);
      const uint64_t column = matrix.first_column(tile + i) + position;
      if (position < matrix.width && column < static_cast<uint64_t>(job.d)) {
#pragma unroll
        for (int s = 0; s < kSamples; ++s) {
          values[i][s] = *reinterpret_cast<const Element*>(samples[s] + column * job.in.stride);
        }
      }
    }
    if (tile == begin || tile % kTilesPerSignWord == 0) signs = matrix.sign_word(tile, row);
#pragma unroll
    for (int i = 0; i < kDirectTilesInFlight; ++i) {
      const auto sign = unit_from_top_bit<Sum<T>>(signs << matrix.sign_shift(tile + i));
#pragma unroll
      for (int s = 0; s < kSamples; ++s) sums[s].add(values[i][s], sign);
    }
  }

#pragma unroll
  for (int s = 0; s < kSamples; ++s) {
    if (sample(s) < job.samples) {
      sink.store(slice.split, job.out.index(slice.group, sample(s), row), sums[s]);
    }
  }
}

}  // namespace sjlt::cuda
