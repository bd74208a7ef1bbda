// For neighbouring samples whose sums do not fit in one block. The sums of a slab of samples stay
// in the registers of the whole GPU, so all c bands read a tile while it is in the L2 cache.
#pragma once

#include "cuda/common/sink.cuh"
#include "cuda/project/inputs.cuh"

namespace sjlt::cuda {

// Keeps the blocks within a few tiles of each other. It guards no data, so a block may give up, as
// it must if other work keeps some blocks from running.
__device__ __forceinline__ void keep_pace(unsigned* arrivals, unsigned& meetings, bool& waits) {
  constexpr int kMaxPolls = 2000;
  __syncthreads();
  if (threadIdx.x == 0) {
    atomicAdd(arrivals, 1);
    ++meetings;
    for (int polls = 0; waits && *static_cast<volatile unsigned*>(arrivals) < meetings * gridDim.x;)
      waits = ++polls < kMaxPolls;
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(ResidentPlan::kThreads, ResidentPlan::kBlocksPerSm)
    project_resident_kernel(const __grid_constant__ Job job,
                            const __grid_constant__ ResidentPlan plan, Tiling tiling, Seed seed,
                            unsigned* arrivals, Sink<T> sink) {
  constexpr int kRows = ResidentPlan::rows(sizeof(T));
  constexpr int kPack = 16 / sizeof(T);
  constexpr int kTiles = sizeof(Sum<T>) / sizeof(T);  // in flight
  using Element = Pack<T, kPack>;
  wait_for_earlier_kernels();
  int split = blockIdx.x;
  const int band = peel(split, job.c);
  int first_row = peel(split, plan.blocks_per_band) * plan.kThreads + threadIdx.x;
  const int lane = peel(first_row, plan.lanes);
  const int height = tiling.height(band);
  const int row_step = ceil_div(height, kRows);
  const uint32_t stride = job.in.stride;
  const SeededMatrix matrix(tiling, seed);
  const uint64_t first_tile = plan.first_tile + split * plan.tiles_per_split;
  unsigned meetings = 0;
  bool waits = true;

  for (int slab = 0; slab < plan.sample_blocks; ++slab) {
    const int sample = (slab * plan.lanes + lane) * kPack;
    const int rows_end = first_row < row_step && sample < job.samples ? height : 0;
    const T* samples = job.in.at<T>(0, sample);
    Pack<Sum<T>, kPack> sums[kRows] = {};
    uint32_t signs[kRows];
    int shifts = 0;  // each lane has that of one tile of the sign word
    uint64_t start = tiling.first_column(first_tile) * stride;  // of the next tile
    for (int step = 0; step < static_cast<int>(plan.tiles_per_split); step += kTiles) {
      if (step % kTilesPerSignWord == 0) {
        const uint64_t tile = first_tile + step;
        keep_pace(arrivals, meetings, waits);
        shifts = height - matrix.shift(tile + threadIdx.x % kWarp, band);
        matrix.sign_words<kRows>(tile, tiling.first_row(band) + first_row, row_step,
                                 [&](int r, uint32_t word) { signs[r] = word; });
      }
      Held<Element> values[kTiles][kRows] = {};
#pragma unroll
      for (int i = 0; i < kTiles; ++i, start += tiling.width * stride) {
        const int shift = __shfl_sync(~0U, shifts, step + i);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int row = first_row + r * row_step;
          const uint32_t position = matrix.rotate(row, shift, height);
          const uint64_t place = start + position * stride;
          if (row < rows_end && position < tiling.width && place < job.d * stride)
            values[i][r] = *reinterpret_cast<const Held<Element>*>(samples + place);
        }
      }
#pragma unroll
      for (int i = 0; i < kTiles * kRows; ++i) {
        const uint32_t bits = signs[i % kRows] << matrix.sign_shift(step + i / kRows);
        sums[i % kRows].add(bit_cast<Element>(values[i / kRows][i % kRows]),
                            unit_from_top_bit<Sum<T>>(bits));
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (const int row = first_row + r * row_step; row < rows_end)
        sink.store(split, job.out.index(0, sample, tiling.first_row(band) + row), sums[r]);
    }
  }
}

template <class T>
cudaError_t project(const Launch& launch, const ResidentPlan& plan, const WholeInput<Tiling>& input,
                    const Seed& seed) {
  auto* arrivals = static_cast<unsigned*>(launch.scratch) + plan.scratch_bytes / 4 - 1;
  const auto sink = plan.splits > 1 ? Sink<T>::partial_sums(launch) : Sink<T>::output(launch.job);
  cudaError_t error = cudaMemsetAsync(arrivals, 0, sizeof *arrivals, launch.queue.stream);
  if (error == cudaSuccess)
    error = run_plan(project_resident_kernel<T>, launch, plan, input.tiling, seed, arrivals, sink);
  return error == cudaSuccess && plan.splits > 1 ? finish<T>(launch, plan.splits) : error;
}

}  // namespace sjlt::cuda
