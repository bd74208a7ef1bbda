// The transpose for a y that is too large for shared memory, and is streamed from the cache
// instead.
//
// Hashing a sign costs more than all other work on a term. One hash gives a row's signs in 32
// tiles, but those meet that row in different places. So a first kernel hashes each row once, and
// writes the signs tile by tile, in chunks of 32 words:
//
//   bit i of word w of chunk n is the sign of row (1024 n + 32 i + w) mod height of the band
//
// A thread takes columns a warp apart, and so finds all their signs in two words.
#pragma once

#include <algorithm>

#include "cuda/common/columns.cuh"

namespace sjlt::cuda {

// Swaps bit i of word j with bit j of word i.
__device__ __forceinline__ void transpose_bits(uint32_t (&words)[32]) {
  uint32_t mask = 0xffff;
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2, mask ^= mask << distance) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if ((i & distance) != 0) continue;
      const uint32_t different = (words[i] >> distance ^ words[i + distance]) & mask;
      words[i] ^= different << distance;
      words[i + distance] ^= different;
    }
  }
}

template <class AnyTiling>
__global__ void __launch_bounds__(kDirectThreads)
    write_signs_kernel(const __grid_constant__ TransposeStreamedPlan plan, AnyTiling tiling,
                       Seed seed, uint32_t* signs) {
  wait_for_earlier_kernels();
  const MatrixOver<AnyTiling> matrix(tiling, seed);
  const auto pitch = static_cast<uint32_t>(plan.words_per_tile(tiling.c));
  uint32_t group = global_thread();
  uint32_t band = peel(group, pitch);
  signs += band;
  const int lane = peel(band, kWarp);
  const int chunk = peel(band, plan.chunks);
  const int64_t first = int64_t{group} * kTilesPerSignWord - plan.first_tile % kTilesPerSignWord;
  if (first >= plan.tiles) return;

  const int height = matrix.height(band);
  uint32_t words[32];
  int row = (chunk * plan.kChunkRows + lane) % height;
#pragma unroll
  for (int i = 0; i < 32; ++i, row = SeededMatrix::rotate(row, kWarp, height)) {
    words[i] = matrix.sign_word(plan.first_tile + first, matrix.first_row(band) + row);
  }
  transpose_bits(words);
#pragma unroll
  for (int i = 0; i < kTilesPerSignWord; ++i) {
    if (is_below(first + i, plan.tiles)) signs[(first + i) * pitch] = words[i];
  }
}

// A tile has at least kWarp * kColumns columns, and there are at most kWarp bands.
template <class T, class AnyTiling>
__global__ void __launch_bounds__(kDirectThreads, kRegistersPerSm / (streamed_registers(sizeof(T)) *
                                                                     kDirectThreads))
    transpose_streamed_kernel(Job job, const __grid_constant__ TransposeStreamedPlan plan,
                              AnyTiling tiling, Seed seed, const uint32_t* signs, Sum<T> scale) {
  constexpr int kColumns = TransposeStreamedPlan::kColumns;
  constexpr int kStretch = kWarp * kColumns;
  wait_for_earlier_kernels();
  const MatrixOver<AnyTiling> matrix(tiling, seed);
  const int lane = threadIdx.x % kWarp;
  uint32_t warp = global_thread() / kWarp;
  const int begin = peel(warp, plan.parts) * plan.turns * kStretch;
  const uint32_t tile = peel(warp, static_cast<uint32_t>(plan.tiles));
  const Slice slice(warp, job, plan, 1);
  if (slice.split > 0) return;
  const Landing own = matrix.landing(plan.first_tile + tile, min(lane, job.c - 1));
  const T* in = job.in.at<T>(slice.group, slice.sample);
  T* out = job.out.at<T>(slice.group, slice.sample) + own.column + lane;
  signs += tile * plan.words_per_tile(job.c);

  const int end = min(begin + plan.turns * kStretch, own.count);
#pragma unroll 1
  for (int first = begin; first < end; first += kStretch) {
    Pack<Sum<T>, kColumns> sums = {};
#pragma unroll 1
    for (int band = 0; band < job.c; ++band) {
      const int height = matrix.height(band);
      const uint32_t row = SeededMatrix::rotate(min(first + lane, end - 1),
                                                __shfl_sync(~0U, own.start, band), height);
      const uint32_t* words =
          signs + (band * plan.chunks + row / plan.kChunkRows) * kWarp + row % kWarp;
      const uint32_t bits = __funnelshift_r(words[0], words[kWarp], row / kWarp);
      const T* rows = in + matrix.first_row(band);
      T values[kColumns];
      if (row + kStretch - kWarp < height) {
        rows += row;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) values[i] = rows[i * kWarp];
      } else {
#pragma unroll
        for (int i = 0; i < kColumns; ++i)
          values[i] = rows[SeededMatrix::rotate(row, i * kWarp, height)];
      }
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        sums[i] = fma(unit_from_top_bit<Sum<T>>(bits << (31 - i)), widen(values[i]), sums[i]);
      }
    }
    T values[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) values[i] = narrow<T>(sums[i] * scale);
    if (first + kStretch <= end) {
      store_stretch(out + first, values);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (first + lane + i * kWarp < end) out[first + i * kWarp] = values[i];
    }
  }
}

template <class T, class AnyTiling>
cudaError_t transpose(const Launch& launch, const TransposeStreamedPlan& plan,
                      const SeededSource<AnyTiling>& source) {
  const Job& job = launch.job;
  auto* signs = static_cast<uint32_t*>(launch.scratch);
  const uint64_t end = plan.first_tile + plan.tiles;
  cudaError_t error = cudaSuccess;
  for (auto round = plan; error == cudaSuccess && round.first_tile < end;
       round.first_tile += round.tiles) {
    // Later rounds start where a sign word does.
    const int64_t skipped = round.first_tile % kTilesPerSignWord;
    round.tiles = std::min<int64_t>(plan.tiles_per_split - skipped, end - round.first_tile);
    round.blocks =
        ceil_div(job.groups * job.samples * round.tiles * plan.parts * kWarp, kDirectThreads);
    const int64_t hashers =
        ceil_div(skipped + round.tiles, kTilesPerSignWord) * plan.words_per_tile(job.c);
    error = enqueue(write_signs_kernel<AnyTiling>, ceil_div(hashers, kDirectThreads),
                    kDirectThreads, 0, launch.queue, round, source.tiling, source.seed, signs);
    if (error != cudaSuccess) break;
    error = run_plan(transpose_streamed_kernel<T, AnyTiling>, launch, round, source.tiling,
                     source.seed, signs, static_cast<Sum<T>>(job.scale()));
  }
  return error;
}

}  // namespace sjlt::cuda
