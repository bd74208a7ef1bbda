// A stable counting sort of each tile of the tables. A block builds one record in shared memory.
#include <cstdlib>

#include "cuda/common/columns.cuh"
#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {
namespace {

// An entry on its way: its row, then its place among that row's entries, then its sign.
constexpr int kRowShift = 16;
constexpr uint32_t kPlaceMask = (1 << kRowShift) - 2;

// For each of the rows, the lanes that hold the same one.
template <int kCount>
__device__ __forceinline__ void find_peers(const uint32_t (&rows)[kCount], int k, int mode,
                                           uint32_t (&peers)[kCount]) {
  if (mode == 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) peers[i] &= __match_any_sync(~0U, rows[i]);
    return;
  }
  if (mode == 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) peers[i] &= 1U << threadIdx.x % kWarp;
    return;
  }
#pragma unroll 1
  for (uint32_t bit = 1; bit < static_cast<uint32_t>(k); bit *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_set = (rows[i] & bit) != 0;
      const uint32_t votes = __ballot_sync(~0U, is_set);
      peers[i] &= is_set ? votes : ~votes;
    }
  }
}

// The sum over all earlier threads, and over the whole block.
__device__ __forceinline__ uint2 block_prefix(uint32_t value, uint32_t* warp_totals) {
  const int lane = threadIdx.x % kWarp;
  const auto inclusive = [&](uint32_t sum) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(~0U, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    return sum;
  };
  const uint32_t own = inclusive(value);
  __syncthreads();
  if (lane == kWarp - 1) warp_totals[threadIdx.x / kWarp] = own;
  __syncthreads();
  const uint32_t warps = inclusive(lane < blockDim.x / kWarp ? warp_totals[lane] : 0);
  const uint32_t to_warp_end = __shfl_sync(~0U, warps, threadIdx.x / kWarp);
  return {to_warp_end - __shfl_sync(~0U, own, kWarp - 1) + own - value,
          __shfl_sync(~0U, warps, kWarp - 1)};
}

// Turns the rows' counts into their starts, and returns the largest count that this thread saw.
__device__ __forceinline__ int counts_to_starts(const Sorting& sorting) {
  using Counts = Pack<uint16_t, 8>;
  auto* counts = reinterpret_cast<Counts*>(shared_memory() + Sorting::kHeaderBytes);
  auto* warp_totals = reinterpret_cast<uint32_t*>(shared_memory() + sorting.record_bytes());
  const int packs = sorting.start_bytes / sizeof(Counts);
  int most = 0;
  uint32_t done = 0;
  for (int first = 0; first < packs; first += blockDim.x) {
    const int own = first + threadIdx.x;
    Counts pack = own < packs ? counts[own] : Counts{};
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum += pack[i];
      most = max(most, int{pack[i]});
    }
    const uint2 prefix = block_prefix(sum, warp_totals);
    uint32_t start = done + prefix.x;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t count = pack[i];
      pack[i] = start;
      start += count;
    }
    if (own < packs) counts[own] = pack;
    done += prefix.y;
  }
  return most;
}

// Each warp takes a stretch of the tile's entries, up to kItems for each lane.
template <int kThreads, int kItems, int kInFlight>
__global__ void __launch_bounds__(kThreads, kWideThreads / kThreads)
    sort_kernel(TableSource tables, int64_t columns, Sorting sorting, ColumnOfWord column_of,
                char* records, int mode) {
  const int64_t first_column = int64_t{blockIdx.x} * sorting.columns;
  const int entries = min(columns - first_column, int64_t{sorting.columns}) * tables.tables.c;
  const int items = ceil_div(entries, kThreads);
  const int lane = threadIdx.x % kWarp;
  const int first = threadIdx.x / kWarp * kWarp * items + lane;
  const int own_items = min(items, ceil_div(entries - first, kWarp));
  auto* record = reinterpret_cast<uint4*>(shared_memory());
  auto* counts = reinterpret_cast<uint16_t*>(shared_memory() + Sorting::kHeaderBytes);
  for (int i = threadIdx.x; i < sorting.start_bytes / 16; i += kThreads) record[1 + i] = {};
  wait_for_earlier_kernels();

  uint32_t held[kItems];
  uint32_t is_last_peer = 0;  // a bit for each item
  bool other_signs = false;
#pragma unroll
  for (int group = 0; group < kItems; group += kInFlight) {
    if (group >= items) break;
    uint32_t rows[kInFlight];
    uint32_t peers[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Entry entry = tables.entry(first_column, min(first + (group + i) * kWarp, entries - 1));
      rows[i] = entry.row;
      held[group + i] = rows[i] << kRowShift | static_cast<uint32_t>(entry.sign) >> 31;
      other_signs |= entry.sign * entry.sign != 1;
      peers[i] = __ballot_sync(~0U, group + i < own_items);
    }
    find_peers(rows, tables.k, mode, peers);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      held[group + i] += 2 * __popc(peers[i] & ((1U << lane) - 1));
      if (peers[i] >> lane == 1) is_last_peer |= 1U << (group + i);
    }
  }

  // The warps count in turn, which makes the sort stable. No access waits for an earlier one.
#pragma unroll 1
  for (int turn = 0; turn < kThreads / kWarp; ++turn) {
    __syncthreads();
    if (turn != threadIdx.x / kWarp) continue;
#pragma unroll
    for (int group = 0; group < kItems; group += kInFlight) {
      if (group >= items) break;
      uint32_t earlier[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t row = held[group + i] >> kRowShift;
        earlier[i] = counts[row];
        __syncwarp();
        if ((is_last_peer >> (group + i) & 1) != 0) {
          const uint32_t count = (held[group + i] & kPlaceMask) / 2 + 1;
          atomicAdd(reinterpret_cast<uint32_t*>(counts) + row / 2, count << row % 2 * 16);
        }
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) held[group + i] += 2 * earlier[i];
    }
  }

  other_signs = __syncthreads_or(other_signs);
  const bool uneven =
      __syncthreads_or(counts_to_starts(sorting) > sorting.even_limit) || other_signs;
  if (threadIdx.x == 0) record[0] = {(uneven ? kUneven : 0) | (other_signs ? kOtherSigns : 0)};
  uint16_t* words = counts + sorting.start_bytes / 2;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i >= own_items) break;
    const uint32_t number = 2 * (first + i * kWarp);
    words[counts[held[i] >> kRowShift] + (held[i] & kPlaceMask) / 2] =
        (uneven || sorting.numbers_entries ? number : 2 * column_of(number)) | (held[i] & 1);
  }
  __syncthreads();
  auto* out = reinterpret_cast<uint4*>(records + int64_t{blockIdx.x} * sorting.record_bytes());
  for (int i = threadIdx.x; i < sorting.record_bytes() / 16; i += kThreads) out[i] = record[i];
  tables.report();
}

}  // namespace

cudaError_t sort_tiles(const Launch& launch, const SortedGrid& plan, const Tables& tables,
                       int64_t columns) {
  const Sorting& sorting = plan.sorting;
  constexpr int kSmall = kStagedThreads;
  const bool is_small = sorting.columns * tables.c <= kSmallSortEntries;
  return enqueue(is_small ? sort_kernel<kSmall, kSmallSortEntries / kSmall, 8>
                          : sort_kernel<kWideThreads, Sorting::kMaxEntries / kWideThreads, 4>,
                 ceil_div(columns, sorting.columns), is_small ? kSmall : kWideThreads,
                 sorting.shared_bytes(), launch.queue, TableSource{tables, launch.job.k}, columns,
                 sorting, ColumnOfWord(tables.c), records_in(launch, plan),
                 getenv("SORT_MODE") ? atoi(getenv("SORT_MODE")) : 0);
}

}  // namespace sjlt::cuda
