// The direct gather: a thread owns one output row of a few samples and reads global memory itself.
// It takes any strides and starts at once, but reads the input c times.
#pragma once

#include "cuda/common/sink.cuh"

namespace sjlt::cuda {

template <class T, int kPack, int kSamples, int kRegisters, class Input>
__global__ void __launch_bounds__(kDirectThreads, kRegistersPerSm / (kRegisters * kDirectThreads))
    project_direct_kernel(Job job, const __grid_constant__ ProjectDirectPlan plan,
                          const __grid_constant__ Input input, Seed seed, Sink<T> sink) {
  wait_for_earlier_kernels();
  using Element = Pack<T, kPack>;
  uint64_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int row = peel(index, job.k);
  const Slice slice(index, job, plan, plan.lanes * kSamples * kPack);
  const auto sample = [&](int s) { return slice.sample + (s * plan.lanes + lane) * kPack; };
  if (slice.split >= plan.splits || sample(0) >= job.samples) return;

  const int band = input.tiling.band_of(row);
  const int height = input.tiling.height(band);
  const int band_row = row - input.tiling.first_row(band);
  Pack<Sum<T>, kPack> sums[kSamples] = {};

  input.read(job, plan, slice.split, [&](const Job& piece, const Tiling& tiling, TileRange tiles) {
    const T* samples[kSamples];
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
      samples[s] = piece.in.at<T>(slice.group, sample(sample(s) < job.samples ? s : 0));
    }

    const SeededMatrix matrix(tiling, seed);
    uint32_t signs = 0;
    for (uint64_t tile = tiles.first; tile < tiles.first + tiles.count;
         tile += kDirectTilesInFlight) {
      Held<Element> values[kDirectTilesInFlight][kSamples] = {};
#pragma unroll
      for (int i = 0; i < kDirectTilesInFlight; ++i) {
        const int position = matrix.rotate(band_row, height - matrix.shift(tile + i, band), height);
        const uint64_t column = matrix.first_column(tile + i) + position;
        if (position < matrix.width && column < static_cast<uint64_t>(piece.d)) {
#pragma unroll
          for (int s = 0; s < kSamples; ++s) {
            values[i][s] =
                *reinterpret_cast<const Held<Element>*>(samples[s] + column * piece.in.stride);
          }
        }
      }
      if (tile == tiles.first || tile % kTilesPerSignWord == 0) signs = matrix.sign_word(tile, row);
#pragma unroll
      for (int i = 0; i < kDirectTilesInFlight; ++i) {
        const auto sign = unit_from_top_bit<Sum<T>>(signs << matrix.sign_shift(tile + i));
#pragma unroll
        for (int s = 0; s < kSamples; ++s) sums[s].add(bit_cast<Element>(values[i][s]), sign);
      }
    }
  });

#pragma unroll
  for (int s = 0; s < kSamples; ++s) {
    if (sample(s) < job.samples) {
      sink.store(slice.split, job.out.index(slice.group, sample(s), row), sums[s]);
    }
  }
}

template <class T, class Input>
cudaError_t project(const Launch& launch, const ProjectDirectPlan& plan, const Input& input,
                    const Seed& seed) {
  return with_variant<kProjectDirect>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (!(v.packed && Input::kIsList)) {
      constexpr int kRegisters = direct_registers(v, sizeof(T));
      return run_projection<T>(
          project_direct_kernel<T, v.pack(sizeof(T)), v.samples, kRegisters, Input>, launch, plan,
          input, seed);
    }
    return cudaErrorInvalidConfiguration;
  });
}

}  // namespace sjlt::cuda
