// A stable counting sort of each tile of the tables. A block builds one record in shared memory.
#include "cuda/common/columns.cuh"
#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {
namespace {

// An entry on its way: its row, then its place among that row's entries, then its sign.
constexpr int kRowShift = 16;
constexpr uint32_t kPlaceMask = (1 << kRowShift) - 2;

// The later lanes that hold the same row.
__device__ __noinline__ int later_peers(uint32_t row, int k, bool is_real) {
  uint32_t peers = __ballot_sync(~0U, is_real);
  for (uint32_t bit = 1; bit < static_cast<uint32_t>(k); bit *= 2) {
    const uint32_t votes = __ballot_sync(~0U, (row & bit) != 0);
    peers &= (row & bit) != 0 ? votes : ~votes;
  }
  return __popc(peers >> threadIdx.x % kWarp >> 1);
}

// The first copy of the counts is the record's starts. The others follow the scan's space.
__device__ __forceinline__ uint16_t* copy_of_counts(const Sorting& sorting, int copy) {
  const int offset =
      copy == 0 ? Sorting::kHeaderBytes
                : sorting.record_bytes() + Sorting::kScanBytes + (copy - 1) * sorting.start_bytes;
  return reinterpret_cast<uint16_t*>(shared_memory() + offset);
}

// Makes the first copy the total, and each other one the sum of those before it.
__device__ __forceinline__ void merge_counts(const Sorting& sorting) {
  for (int i = threadIdx.x; i < sorting.start_bytes / 4; i += blockDim.x) {
    const auto pair = [&](int copy) -> uint32_t& {
      return reinterpret_cast<uint32_t*>(copy_of_counts(sorting, copy))[i];
    };
    uint32_t total = pair(0);
#pragma unroll 4
    for (int copy = 1; copy < sorting.count_copies; ++copy) {
      const uint32_t own = pair(copy);
      pair(copy) = total;
      total += own;
    }
    pair(0) = total;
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
template <int kThreads, int kItems>
__global__ void __launch_bounds__(kThreads, kWideThreads / kThreads)
    sort_kernel(TableSource tables, int64_t columns, Sorting sorting, ColumnOfWord column_of,
                char* records) {
  constexpr int kInFlight = 4;
  const int c = tables.tables.c;
  const int64_t first_column = int64_t{blockIdx.x} * sorting.columns;
  const int entries = min(columns - first_column, int64_t{sorting.columns}) * c;
  const int items = ceil_div(entries, kThreads);
  const int warp = threadIdx.x / kWarp;
  const int first = warp * kWarp * items + threadIdx.x % kWarp;
  const int own_items = min(items, ceil_div(entries - first, kWarp));
  wait_for_earlier_kernels();
  if (threadIdx.x % kWarp == 0) {
    const int count = min(kWarp * items, entries - first);
    prefetch(tables.tables.indices + first_column * c + first, count * sizeof(int64_t));
    prefetch(tables.tables.signs + first_column * c + first, count);
  }
  auto* record = reinterpret_cast<uint4*>(shared_memory());
  auto* other_copies = reinterpret_cast<uint4*>(copy_of_counts(sorting, 1));
  for (int i = threadIdx.x; i < sorting.start_bytes / 16; i += kThreads) record[1 + i] = {};
  for (int i = threadIdx.x; i < (sorting.count_copies - 1) * sorting.start_bytes / 16;
       i += kThreads)
    other_copies[i] = {};

  uint32_t held[kItems];
  bool other_signs = false;
#pragma unroll
  for (int group = 0; group < kItems; group += kInFlight) {
    if (group >= items) break;
#pragma unroll
    for (int i = group; i < group + kInFlight; ++i) {
      const Entry entry = tables.entry(first_column, min(first + i * kWarp, entries - 1));
      held[i] = entry.row << kRowShift | static_cast<uint32_t>(entry.sign) >> 31;
      other_signs |= entry.sign * entry.sign != 1;
    }
  }

  // The warps that share a copy of the counts take turns, which makes the sort stable. An entry
  // first takes the last place of all lanes with its row. That is right unless there are several.
  const int turns = kThreads / kWarp / sorting.count_copies;
  const int copy = warp / turns;
  uint16_t* counts = copy_of_counts(sorting, copy);
  uint32_t has_peers = 0;  // a bit for each item
#pragma unroll 1
  for (int turn = copy * turns; turn < (copy + 1) * turns; ++turn) {
    __syncthreads();
    if (turn != warp) continue;
#pragma unroll
    for (int group = 0; group < kItems; group += kInFlight) {
      if (group >= items) break;
      uint32_t before[kInFlight];
      uint32_t after[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t row = held[group + i] >> kRowShift;
        before[i] = atomicAdd(reinterpret_cast<uint32_t*>(counts) + row / 2,
                              (group + i < own_items ? 1 : 0) << row % 2 * 16);
        __syncwarp();
        after[i] = counts[row];
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t own = before[i] >> (held[group + i] >> kRowShift) % 2 * 16 & 0xffff;
        if (group + i < own_items) held[group + i] += 2 * (after[i] - 1);
        has_peers |= (after[i] > own + 1 ? 1U : 0U) << (group + i);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i >= items) break;
    if (__any_sync(~0U, (has_peers >> i & 1) != 0)) {
      held[i] -= 2 * later_peers(held[i] >> kRowShift, tables.k, i < own_items);
    }
  }

  other_signs = __syncthreads_or(other_signs);
  merge_counts(sorting);
  __syncthreads();
  const int most = counts_to_starts(sorting);
  const bool uneven = __syncthreads_or(most > sorting.even_limit) || other_signs;
  const bool has_long_row = uneven && __syncthreads_or(most >= sorting.long_row);
  if (threadIdx.x == 0)
    record[0] = {(uneven ? kUneven : 0) | (other_signs ? kOtherSigns : 0) |
                 (has_long_row ? kLongRow | static_cast<uint32_t>(entries) << kEntriesShift : 0)};
  uint16_t* starts = copy_of_counts(sorting, 0);
  uint16_t* words = starts + sorting.start_bytes / 2;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i >= own_items) break;
    const uint32_t row = held[i] >> kRowShift;
    const uint32_t number = 2 * (first + i * kWarp);
    words[starts[row] + (copy > 0 ? counts[row] : 0) + (held[i] & kPlaceMask) / 2] =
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
  return enqueue(is_small ? sort_kernel<kSmall, kSmallSortEntries / kSmall>
                          : sort_kernel<kWideThreads, Sorting::kMaxEntries / kWideThreads>,
                 ceil_div(columns, sorting.columns), is_small ? kSmall : kWideThreads,
                 sorting.shared_bytes(), launch.queue, TableSource{tables, launch.job.k}, columns,
                 sorting, ColumnOfWord(tables.c), records_in(launch, plan));
}

}  // namespace sjlt::cuda
