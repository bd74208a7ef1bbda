// Merges sorted tiles into one wide tile. A row starts at the sum of its starts in the tiles, so
// there is nothing to scan. A block takes kWarp rows, and each of its warps some of the tiles.
#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kStagedWords = 6144;

struct Tiles {
  const char* records;
  const int8_t* signs;
  Sorting sorting;
  ColumnOfWord column_of;
  int count;
  int c;

  __device__ const uint16_t* starts(int tile) const {
    return reinterpret_cast<const uint16_t*>(records + int64_t{tile} * sorting.record_bytes() +
                                             Sorting::kHeaderBytes);
  }
  __device__ uint32_t flags(int tile) const { return starts(tile)[-Sorting::kHeaderBytes / 2]; }

  __device__ uint32_t wide_word(int tile, uint32_t flags, int place) const {
    const uint32_t word = starts(tile)[sorting.start_bytes / 2 + place];
    const uint32_t first_column = tile * sorting.columns;
    int sign = (word & 1) != 0 ? -1 : 1;
    if ((flags & kOtherSigns) != 0) sign = signs[first_column * c + word / 2];
    return (first_column + column_of(word)) << kWideSignBits | static_cast<uint8_t>(sign);
  }
};

// Each lane copies its row's words in one tile to `target` from `place` on. The whole warp copies
// those of a long row.
__device__ __forceinline__ void copy_words(const Tiles& tiles, int tile, int begin, int end,
                                           uint32_t* target, int place) {
  const uint32_t flags = tiles.flags(tile);
  const bool is_long = end - begin > kWarp;
  if (!is_long) {
#pragma unroll 2
    for (int i = begin; i < end; ++i) target[place + i - begin] = tiles.wide_word(tile, flags, i);
  }
  for (uint32_t left = __ballot_sync(~0U, is_long); left != 0; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const int shift = __shfl_sync(~0U, place - begin, owner);
    const int last = __shfl_sync(~0U, end, owner);
#pragma unroll 4
    for (int i = __shfl_sync(~0U, begin, owner) + threadIdx.x % kWarp; i < last; i += kWarp)
      target[shift + i] = tiles.wide_word(tile, flags, i);
  }
}

__global__ void __launch_bounds__(kWarps* kWarp, 2)
    merge_kernel(const __grid_constant__ Tiles tiles, int k, int long_row, WideTile merged) {
  __shared__ int2 shares[kWarps][kWarp];  // a row's entries before it, and its own
  __shared__ uint32_t staged[kStagedWords];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int row = min(static_cast<int>(blockIdx.x * kWarp) + lane, k);
  const int next_row = min(row + 1, k);
  const int first_tile = tiles.count * warp / kWarps;
  const int end_tile = tiles.count * (warp + 1) / kWarps;
  wait_for_earlier_kernels();

  int2 own = {};
#pragma unroll 4
  for (int tile = first_tile; tile < end_tile; ++tile) {
    const int start = tiles.starts(tile)[row];
    own.x += start;
    own.y += tiles.starts(tile)[next_row] - start;
  }
  shares[warp][lane] = own;
  __syncthreads();
  int start = 0;
  int count = 0;
  int earlier = 0;  // of the row's entries, in the tiles of earlier warps
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other == warp) earlier = count;
    start += shares[other][lane].x;
    count += shares[other][lane].y;
  }
  if (warp == 0 && blockIdx.x * kWarp + lane <= k) merged.starts[row] = start;
  if (warp == 0 && count >= long_row) atomicOr(merged.flags, kLongRow);

  // Words pass through shared memory where they fit, so that they are stored in order.
  const int block_start = __shfl_sync(~0U, start, 0);
  const int block_count = __shfl_sync(~0U, start + count, kWarp - 1) - block_start;
  const bool is_staged = block_count <= kStagedWords;
  uint32_t* target = is_staged ? staged : merged.words + block_start;
  int place = start + earlier - block_start;
  for (int tile = first_tile; tile < end_tile; ++tile) {
    const int begin = tiles.starts(tile)[row];
    const int end = tiles.starts(tile)[next_row];
    copy_words(tiles, tile, begin, end, target, place);
    place += end - begin;
  }
  if (!is_staged) return;
  __syncthreads();
  for (int i = threadIdx.x; i < block_count; i += blockDim.x)
    merged.words[block_start + i] = staged[i];
}

}  // namespace

cudaError_t merge_tiles(const Launch& launch, const SortedWidePlan& plan, const Tables& tables,
                        int64_t columns, const WideTile& merged) {
  const int k = launch.job.k;
  const Tiles tiles{records_in(launch, plan),
                    tables.signs,
                    plan.sorting,
                    ColumnOfWord(tables.c),
                    static_cast<int>(ceil_div(columns, plan.sorting.columns)),
                    tables.c};
  cudaError_t error = cudaMemsetAsync(merged.flags, 0, sizeof *merged.flags, launch.queue.stream);
  if (error == cudaSuccess) error = sort_tiles(launch, plan, tables, columns);
  if (error != cudaSuccess) return error;
  return enqueue(merge_kernel, ceil_div(k + 1, kWarp), kWarps * kWarp, 0, launch.queue, tiles, k,
                 plan.kRun, merged);
}

}  // namespace sjlt::cuda
