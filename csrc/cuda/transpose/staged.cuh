// The staged transpose keeps y in shared memory, beside the signs and shifts of the tiles at hand,
// so that a column costs no hashing and global memory sees only the stores.
//
// A thread takes kColumns columns at a time, a warp apart. If that is more than one, each band is
// followed by a repeat of its first rows, so that those columns never wrap.
#pragma once

#include "cuda/common/columns.cuh"

namespace sjlt::cuda {

// Calls visit(place, row) for every row in shared memory, shared out among the block's threads.
template <int kColumns, class Seeded, class Visit>
__device__ __forceinline__ void for_staged_rows(const Seeded& tiling,
                                                const TransposeStagedPlan& plan, Visit&& visit) {
  const int bands = kColumns > 1 ? tiling.c : 1;
  const int pitch = kColumns > 1 ? plan.band_pitch : tiling.k;
  for (int band = 0; band < bands; ++band) {
    const int height = kColumns > 1 ? tiling.height(band) : tiling.k;
#pragma unroll 2
    for (int i = threadIdx.x; i < pitch; i += blockDim.x) {
      visit(band * pitch + i, tiling.first_row(band) + (i < height ? i : i - height));
    }
  }
}

template <class T, int kSamples, int kColumns, int kThreads, class AnyTiling>
__global__ void __launch_bounds__(kThreads, 1)
    transpose_staged_kernel(Job job, const __grid_constant__ TransposeStagedPlan plan,
                            AnyTiling tiling, Seed seed, Sum<T> scale) {
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, kSamples);
  const MatrixOver<AnyTiling> matrix(tiling, seed);
  auto* rows = reinterpret_cast<Pack<T, kSamples>*>(shared_memory());
  auto* signs =
      reinterpret_cast<uint32_t*>(shared_memory() + round_up(plan.staged_rows * sizeof(*rows), 16));
  auto* shifts = signs + plan.chunk_words * plan.staged_rows;
  const int samples = min(job.samples - slice.sample, int64_t{kSamples});
  for_staged_rows<kColumns>(matrix, plan, [&](int place, int row) {
    rows[place] = read_row<T, kSamples>(job, slice, row);
  });

  int first_place = threadIdx.x;
  const int first_lane = peel(first_place, plan.lanes);
  int place_step = blockDim.x;
  const int lane_step = peel(place_step, plan.lanes);

  const int64_t done = slice.split * plan.tiles_per_split;
  const uint64_t end = plan.first_tile + min(done + plan.tiles_per_split, plan.tiles);
  for (uint64_t tile = plan.first_tile + done; tile < end;) {
    const int skipped = tile % kTilesPerSignWord;
    const int tiles = min(end - tile, uint64_t(plan.chunk_words * kTilesPerSignWord - skipped));
    const int words = ceil_div(skipped + tiles, kTilesPerSignWord);
    __syncthreads();
    if (plan.chunk_words == 1) {
      for_staged_rows<kColumns>(
          matrix, plan, [&](int place, int row) { signs[place] = matrix.sign_word(tile, row); });
    } else {
      for (int i = threadIdx.x; i < words * job.k; i += blockDim.x) {
        signs[i] = matrix.sign_word(tile + i / job.k * kTilesPerSignWord, i % job.k);
      }
    }
    for (int i = threadIdx.x; i < tiles * job.c; i += blockDim.x) {
      shifts[i] = matrix.shift(tile + i / job.c, i % job.c);
    }
    __syncthreads();

    // Columns count from the chunk's first, which keeps them in 32 bits.
    const int64_t origin = matrix.first_column(tile);
    const int low = clamp(-origin, 0, matrix.width);
    const int high = min(job.d - origin, int64_t{tiles} * matrix.width);
    T* out = job.out.at<T>(slice.group, slice.sample) + origin;
    for (int place = first_place, lane = first_lane; place < tiles;) {
      const int position = lane / kWarp * kWarp * kColumns + lane % kWarp;
      const uint32_t* tile_signs = signs + (skipped + place) / kTilesPerSignWord * plan.staged_rows;
      const uint32_t sign_shift = SeededMatrix::sign_shift(skipped + place);
      Pack<Sum<T>, kSamples> sums[kColumns] = {};
#pragma unroll 1
      for (int band = 0; band < job.c; ++band) {
        const int first =
            (kColumns > 1 ? band * plan.band_pitch : matrix.first_row(band)) +
            SeededMatrix::rotate(position, shifts[place * job.c + band], matrix.height(band));
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          sums[i].add_from(rows + first + i * kWarp,
                           unit_from_top_bit<Sum<T>>(tile_signs[first + i * kWarp] << sign_shift));
        }
      }

      const int column = place * matrix.width + position;
      const int tile_end = min(high, (place + 1) * matrix.width);
      const int warp_column = column - lane % kWarp;
      const bool whole = warp_column >= low && warp_column + kWarp * kColumns <= tile_end;
      T* target = out + column;
#pragma unroll
      for (int s = 0; s < kSamples; ++s, target += job.out.sample_stride) {
        if (s >= samples) break;
        T values[kColumns];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) values[i] = narrow<T>(sums[i][s] * scale);
        if (kColumns > 1 && whole) {
          store_stretch(target, values);
          continue;
        }
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const int own = column + i * kWarp;
          if (own >= low && own < tile_end) target[i * kWarp] = values[i];
        }
      }
      lane += lane_step;
      place += place_step + (lane >= plan.lanes ? 1 : 0);
      lane -= lane >= plan.lanes ? plan.lanes : 0;
    }
    tile += tiles;
  }
}

template <class T, class AnyTiling>
cudaError_t transpose(const Launch& launch, const TransposeStagedPlan& plan,
                      const SeededSource<AnyTiling>& source) {
  return with_variant<kTransposeStaged>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (v.has_one_sample() || !SeededSource<AnyTiling>::kIsInterleaved) {
      return run_plan(transpose_staged_kernel<T, v.samples, v.items,
                                              transpose_threads(v, sizeof(T)), AnyTiling>,
                      launch, plan, source.tiling, source.seed,
                      static_cast<Sum<T>>(launch.job.scale()));
    }
    return cudaErrorInvalidConfiguration;
  });
}

}  // namespace sjlt::cuda
