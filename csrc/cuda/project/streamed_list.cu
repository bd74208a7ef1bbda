// The seeded projection of a list whose pieces are few tiles long. A warp owns a stretch of rows,
// and in each tile reads their columns from whichever pieces hold them. So a piece costs almost
// nothing beyond its bytes, and the pieces may differ in dtype and alignment.
#include <algorithm>

#include "cuda/common/sink.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kRows = StreamedListPlan::kRows;
constexpr int kStretch = StreamedListPlan::kStretch;

// In the order of their columns, which count from the first piece's first.
struct Pieces {
  int count;
  int64_t ends[kMaxPieces];
  struct {
    const void* data;
    int64_t sample_stride;
    int64_t begin;
  } all[kMaxPieces];
  DType dtypes[kMaxPieces];
};

// Adds values[32 i] to sum i, for those i whose bit is set in `wanted`.
template <class T, class S>
__device__ __forceinline__ void add_values(const void* data, int64_t first, uint32_t wanted,
                                           const uint32_t (&signs)[kRows], uint32_t sign_shift,
                                           Pack<S, kRows>& sums) {
  const T* source = static_cast<const T*>(data) + first;
  T values[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) values[i] = (wanted >> i & 1) != 0 ? source[i * kWarp] : T{};
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    sums[i] = fma(unit_from_top_bit<S>(signs[i] << sign_shift), S{widen(values[i])}, sums[i]);
}

// S is the type of the sums. Only float64 pieces have float64 sums.
template <class S>
__global__ void __launch_bounds__(kDirectThreads, kRegistersPerSm / (streamed_registers(sizeof(S)) *
                                                                     kDirectThreads))
    streamed_list_kernel(const __grid_constant__ Job job,
                         const __grid_constant__ StreamedListPlan plan,
                         const __grid_constant__ Pieces pieces,
                         const __grid_constant__ Tiling tiling, Seed seed,
                         const __grid_constant__ Sink<S> sink) {
  wait_for_earlier_kernels();
  const SeededMatrix matrix(tiling, seed);
  const int lane = threadIdx.x % kWarp;
  uint64_t warp = global_thread() / kWarp;
  const int first_row = peel(warp, plan.parts) * kStretch;
  const int band = peel(warp, job.c);
  const Slice slice(warp, job, plan, 1);
  const int height = matrix.height(band);
  if (slice.split >= plan.splits || first_row >= height) return;
  const int rows = min(kStretch, height - first_row);

  Pack<S, kRows> sums = {};
  uint32_t signs[kRows];
  const int64_t begin = slice.split * plan.tiles_per_split;
  const int64_t end = min(begin + plan.tiles_per_split, plan.tiles);
#pragma unroll 1
  for (int64_t number = begin; number < end; ++number) {
    const uint64_t tile = plan.first_tile + number;
    if (number == begin || tile % kTilesPerSignWord == 0) {
      matrix.sign_words<kRows>(tile, matrix.first_row(band) + first_row + lane, kWarp,
                               [&](int i, uint32_t word) { signs[i] = word; });
    }
    const int start = matrix.rotate(first_row, height - matrix.shift(tile, band), height);
    // Each turn takes the next rows whose columns follow one another within one piece, or in none.
#pragma unroll 1
    for (int done = 0, count = 1; done < rows; done += count) {
      const int position = matrix.rotate(start, done, height);
      const int64_t column = matrix.first_column(tile) + position;
      const int own = first_true(0, pieces.count, [&](int i) { return pieces.ends[i] > column; });
      count = max(1, min(rows - done, matrix.width - position));
      if (position == matrix.width || own == pieces.count) continue;
      const auto& piece = pieces.all[own];
      count = min(int64_t{count}, (column < piece.begin ? piece.begin : pieces.ends[own]) - column);
      if (column < piece.begin) continue;

      const auto below = [&](int row) { return (1U << (row + kWarp - 1 - lane) / kWarp) - 1; };
      const uint32_t wanted = below(done + count) & ~below(done);
      const int64_t first = slice.sample * piece.sample_stride + column - piece.begin + lane - done;
      const uint32_t sign_shift = matrix.sign_shift(tile);
      if (sizeof(S) == 8 || pieces.dtypes[own] == DType::kFloat32) {
        add_values<S>(piece.data, first, wanted, signs, sign_shift, sums);
      } else if (pieces.dtypes[own] == DType::kBFloat16) {
        add_values<BFloat16>(piece.data, first, wanted, signs, sign_shift, sums);
      } else {
        add_values<Half>(piece.data, first, wanted, signs, sign_shift, sums);
      }
    }
  }

  const int64_t place = job.out.index(0, slice.sample, matrix.first_row(band) + first_row + lane);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (lane + i * kWarp < rows) sink.store(slice.split, place + i * kWarp, sums[i]);
  }
}

}  // namespace

cudaError_t run(const Launch& launch, const StreamedListPlan& plan,
                const std::vector<TypedPiece>& list, const Seed& seed) {
  Pieces pieces{static_cast<int>(list.size())};
  for (int i = 0; i < pieces.count; ++i) {
    const auto begin = static_cast<int64_t>(list[i].offset - seed.offset);
    pieces.all[i] = {list[i].in.data, list[i].in.sample_stride, begin};
    pieces.ends[i] = begin + list[i].d;
    pieces.dtypes[i] = list[i].dtype;
  }
  const Tiling tiling = tiling_of(launch.job, seed);
  return launch.job.dtype == DType::kFloat64
             ? run_projection<double>(streamed_list_kernel<double>, launch, plan, pieces, tiling,
                                      seed)
             : run_projection<float>(streamed_list_kernel<float>, launch, plan, pieces, tiling,
                                     seed);
}

}  // namespace sjlt::cuda
