// The transpose of one sample whose tiles are only a few columns wide. A thread owns whole tiles,
// so no shift is shared. In a turn, a warp owns the tiles of kWords sign words.
//
// A cell holds a row of y with its signs. Each band is held twice in a row, so the cells of a
// tile's columns follow one another whatever its shift. Each warp's shared memory holds:
//
//   | results | the cells of each word | each row's two cells |
#pragma once

#include "cuda/common/columns.cuh"
#include "cuda/transpose/results.cuh"

namespace sjlt::cuda {

template <class T, int kWords>
__global__ void __launch_bounds__(kDirectThreads,
                                  kRegistersPerSm / kDirectThreads / kNarrowRegisters)
    transpose_narrow_kernel(Job job, const __grid_constant__ TransposeNarrowPlan plan,
                            Tiling tiling, Seed seed, Sum<T> scale) {
  constexpr int kColumns = TransposeNarrowPlan::kColumns;
  struct alignas(2 * sizeof(Sum<T>)) Cell {
    Sum<T> value;
    uint32_t signs;
  };
  struct alignas(8) CellsOfRow {
    uint32_t first;
    uint32_t second;
  };
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, 1);
  const SeededMatrix matrix(tiling, seed);
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  char* memory = shared_memory() + warp * plan.warp_bytes;
  auto* results = reinterpret_cast<T*>(memory);
  auto* cells = reinterpret_cast<Cell*>(memory + plan.cells_offset);
  auto* cells_of_rows = reinterpret_cast<CellsOfRow*>(memory + plan.rows_offset);
  const int word_cells = 2 * job.k;
#pragma unroll 1
  for (int row = lane; row < job.k; row += kWarp) {
    const int band = matrix.band_of(row);
    const uint32_t first = row + matrix.first_row(band);
    const uint32_t second = first + matrix.height(band);
    const Sum<T> value = widen(*job.in.at<T>(slice.group, slice.sample, row));
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      cells[word * word_cells + first].value = value;
      cells[word * word_cells + second].value = value;
    }
    cells_of_rows[row] = {first, second};
  }

  // Columns count from the aligned address before the block's first, which keeps them in 32 bits.
  const uint64_t first_tile = plan.first_tile + slice.split * plan.tiles_per_split;
  const int64_t origin = matrix.first_column(first_tile);
  T* first_out = job.out.at<T>(slice.group, slice.sample) + origin;
  const int lead = lead_of(first_out);
  T* out = first_out - lead;
  const int columns = static_cast<int>(plan.tiles_per_split) * matrix.width;
  const int low = lead + clamp(-origin, 0, columns);
  const int high = lead + clamp(job.d - origin, 0, columns);
  const int span = kWords * kWarp * matrix.width;

  SeededMatrix rest = matrix.from_tile(first_tile + warp * kWords * kWarp + lane);
#pragma unroll 1
  for (int base = warp * span; lead + base < high; base += kDirectThreads / kWarp * span) {
#pragma unroll 1
    for (int row = lane; row < job.k; row += kWarp) {
      const auto [first, second] = cells_of_rows[row];
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const uint32_t signs = rest.from_tile(word * kWarp).sign_word(0, row);
        cells[word * word_cells + first].signs = signs;
        cells[word * word_cells + second].signs = signs;
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < matrix.width; first += kColumns) {
      Sum<T> sums[kWords][kColumns] = {};
      const Cell* band_cells = cells + first;
      rest.for_each_band<kWords>(0, kWarp, [&](const int32_t* shifts, int height) {
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          const Cell* own = band_cells + word * word_cells + shifts[word];
#pragma unroll
          for (int i = 0; i < kColumns; ++i) {
            const auto [value, signs] = own[i];
            const auto sign = unit_from_top_bit<Sum<T>>(signs << matrix.sign_shift(lane));
            sums[word][i] = fma(sign, value, sums[word][i]);
          }
        }
        band_cells += 2 * height;
      });
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        T* target = results + lead + (word * kWarp + lane) * matrix.width + first;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const T result = narrow<T>(sums[word][i] * scale);
          if (i < matrix.width - first) target[i] = result;
        }
      }
    }
    __syncwarp();
    const int end = min(high - base, lead + span);
    store_results(out + base, results, min(max(low - base, lead), end), end, lane, kWarp);
    rest = rest.from_tile(kWords * kDirectThreads);
  }
}

template <class T, class AnyTiling>
cudaError_t transpose(const Launch& launch, const TransposeNarrowPlan& plan,
                      const SeededSource<AnyTiling>& source) {
  return with_variant<kTransposeNarrow>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (fits_narrow(v, sizeof(T))) {
      return run_plan(transpose_narrow_kernel<T, v.items>, launch, plan, source.tiling, source.seed,
                      static_cast<Sum<T>>(launch.job.scale()));
    }
    return cudaErrorInvalidConfiguration;
  });
}

}  // namespace sjlt::cuda
