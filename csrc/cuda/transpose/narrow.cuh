// The transpose of one sample whose tiles are only a few columns wide. A thread owns a whole tile,
// so no shift is shared, and a warp owns the 32 tiles of a sign word.
#pragma once

#include "cuda/common/columns.cuh"

namespace sjlt::cuda {

template <class T>
__global__ void __launch_bounds__(kDirectThreads)
    transpose_narrow_kernel(Job job, const __grid_constant__ TransposeNarrowPlan plan,
                            Tiling tiling, Seed seed, Sum<T> scale) {
  struct alignas(2 * sizeof(Sum<T>)) Row {
    Sum<T> value;
    uint32_t signs;
  };
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, 1);
  const SeededMatrix matrix(tiling, seed);
  const int lane = threadIdx.x % kWarp;
  auto* rows = reinterpret_cast<Row*>(shared_memory() + threadIdx.x / kWarp * plan.warp_bytes);
  auto* results = reinterpret_cast<T*>(rows + job.k);
  for (int row = lane; row < job.k; row += kWarp)
    rows[row].value = widen(*job.in.at<T>(slice.group, slice.sample, row));

  for (int step = threadIdx.x; step < plan.tiles_per_split; step += kDirectThreads) {
    const uint64_t tile = plan.first_tile + slice.split * plan.tiles_per_split + step;
    for (int row = lane; row < job.k; row += kWarp) rows[row].signs = matrix.sign_word(tile, row);
    __syncwarp();
    for (int first = 0; first < matrix.width; first += TransposeNarrowPlan::kColumns) {
      Sum<T> sums[TransposeNarrowPlan::kColumns] = {};
#pragma unroll 1
      for (int band = 0, first_row = 0; band < job.c; first_row += matrix.height(band++)) {
        const int height = matrix.height(band);
        int row = matrix.rotate(first, matrix.shift(tile, band), height);
#pragma unroll
        for (Sum<T>& sum : sums) {
          const auto [value, signs] = rows[first_row + row];
          sum = fma(unit_from_top_bit<Sum<T>>(signs << matrix.sign_shift(lane)), value, sum);
          row = add_then_min(row, 1 - height, row + 1);
        }
      }
#pragma unroll
      for (int i = 0; i < TransposeNarrowPlan::kColumns; ++i) {
        if (first + i < matrix.width)
          results[lane * matrix.width + first + i] = narrow<T>(sums[i] * scale);
      }
    }
    __syncwarp();
    const int64_t origin = matrix.first_column(tile - lane);
    T* out = job.out.at<T>(slice.group, slice.sample) + origin;
    const int end = clamp(job.d - origin, 0, kWarp * matrix.width);
    for (int i = clamp(-origin, 0, end) + lane; i < end; i += kWarp) out[i] = results[i];
  }
}

template <class T, class AnyTiling>
cudaError_t transpose(const Launch& launch, const TransposeNarrowPlan& plan,
                      const SeededSource<AnyTiling>& source) {
  return run_plan(transpose_narrow_kernel<T>, launch, plan, source.tiling, source.seed,
                  static_cast<Sum<T>>(launch.job.scale()));
}

}  // namespace sjlt::cuda
