// A stable counting sort of each tile of the tables. A block builds one record.
//
// The tile's entries are cut into `sorting.stretches`, each with counts of its own. All warps read
// the tables and count. Then one warp for each stretch places its entries, in their order. Shared
// memory holds:
//
//   | the words | each entry's row | a bit for each sign | the scan's totals | the counts |
#include "cuda/common/columns.cuh"
#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {
namespace {

class Workspace {
 public:
  __device__ explicit Workspace(const Sorting& sorting) : sorting_(sorting) {}

  __device__ uint16_t* words() const { return at<uint16_t>(0); }
  __device__ uint16_t* rows() const { return at<uint16_t>(sorting_.word_bytes); }
  __device__ uint32_t* signs() const { return at<uint32_t>(2 * sorting_.word_bytes); }
  __device__ uint32_t* warp_totals() const {
    return at<uint32_t>(sorting_.counts_offset() - Sorting::kScanBytes);
  }
  // Two rows share a number, since atomics take no fewer than 32 bits.
  __device__ uint32_t* counts(int stretch) const {
    return at<uint32_t>(sorting_.counts_offset() + stretch * sorting_.start_bytes);
  }

 private:
  template <class T>
  __device__ static T* at(int offset) {
    return reinterpret_cast<T*>(shared_memory() + offset);
  }

  const Sorting& sorting_;
};

// Reads and counts a warp's entries. Returns whether a sign is neither 1 nor -1.
__device__ __forceinline__ bool count_entries(const Tables& tables, const TableSource& source,
                                              int begin, int end, const Workspace& space,
                                              uint32_t* counts) {
  constexpr int kInFlight = 8;
  const int lane = threadIdx.x % kWarp;
  uint32_t odd_bits = 0;
#pragma unroll 1
  for (int first = begin; first < end; first += kInFlight * kWarp) {
    const int64_t* indices = tables.indices + first + lane;
    const int8_t* signs = tables.signs + first + lane;
    const int left = end - first - lane;
    int64_t rows[kInFlight];
    int own_signs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      rows[i] = i * kWarp < left ? indices[i * kWarp] : 0;
      own_signs[i] = i * kWarp < left ? signs[i * kWarp] : 1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t negative = __ballot_sync(~0U, own_signs[i] < 0);
      odd_bits |= own_signs[i] + 1;
      if (i * kWarp >= left) continue;
      const uint32_t row = source.checked(rows[i]);
      space.rows()[first + lane + i * kWarp] = row;
      space.signs()[first / kWarp + i] = negative;
      atomicAdd(counts + row / 2, 1 << row % 2 * 16);
    }
  }
  return (odd_bits & ~2U) != 0;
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

// Turns each count into the place of its first entry, and writes the rows' starts. Returns the most
// entries that one of this thread's rows has.
__device__ __forceinline__ int counts_to_places(const Sorting& sorting, const Workspace& space,
                                                char* starts) {
  using Pairs = Pack<uint32_t, 4>;
  const int size = sorting.start_bytes / sizeof(Pairs);
  uint32_t most = 0;
  uint32_t done = 0;
  for (int first = 0; first < size; first += blockDim.x) {
    const int own = first + threadIdx.x;
    const int stretches = own < size ? sorting.stretches : 0;
    const auto counts = [&](int stretch) -> Pairs& {
      return reinterpret_cast<Pairs*>(space.counts(stretch))[own];
    };
    Pairs totals = {};
    for (int stretch = 0; stretch < stretches; ++stretch) {
      const Pairs pairs = counts(stretch);
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += pairs[i];
    }
    const uint32_t sums = totals[0] + totals[1] + totals[2] + totals[3];
    const uint2 prefix = block_prefix((sums & 0xffff) + (sums >> 16), space.warp_totals());
    Pairs places;
    uint32_t place = done + prefix.x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t low = totals[i] & 0xffff;
      const uint32_t high = totals[i] >> 16;
      places[i] = place | (place + low) << 16;
      place += low + high;
      most = max(most, max(low, high));
    }
    if (own < size) reinterpret_cast<Pairs*>(starts)[own] = places;
    for (int stretch = 0; stretch < stretches; ++stretch) {
      const Pairs pairs = counts(stretch);
      counts(stretch) = places;
#pragma unroll
      for (int i = 0; i < 4; ++i) places[i] += pairs[i];
    }
    done += prefix.y;
  }
  return most;
}

// The later lanes that hold the same row.
__device__ __forceinline__ int later_peers(uint32_t row, int k, bool is_real) {
  uint32_t peers = __ballot_sync(~0U, is_real);
#pragma unroll 4
  for (uint32_t bit = 1; bit < static_cast<uint32_t>(k); bit *= 2) {
    const uint32_t votes = __ballot_sync(~0U, (row & bit) != 0);
    peers &= (row & bit) != 0 ? votes : ~votes;
  }
  return __popc(peers >> threadIdx.x % kWarp >> 1);
}

// Lanes with the same row get their places from the atomic in no defined order. That is rare, so
// only a warp that sees it happen puts them in the order of its lanes.
template <class WordOf>
__device__ __forceinline__ void place_entries(int begin, int end, int k, const Workspace& space,
                                              uint32_t* places, const WordOf& word_of) {
  constexpr int kInFlight = 4;
  const int lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (int first = begin; first < end; first += kInFlight * kWarp) {
    const int left = end - first - lane;
    uint32_t rows[kInFlight];
    uint32_t signs[kInFlight];
    uint32_t taken[kInFlight];
    uint32_t next[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      rows[i] = i * kWarp < left ? space.rows()[first + lane + i * kWarp] : 0;
      signs[i] = i * kWarp < left ? space.signs()[first / kWarp + i] : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      taken[i] = atomicAdd(places + rows[i] / 2, (i * kWarp < left ? 1 : 0) << rows[i] % 2 * 16);
      __syncwarp();
      next[i] = reinterpret_cast<const uint16_t*>(places)[rows[i]];
      __syncwarp();
    }
    bool has_peers = false;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      taken[i] = taken[i] >> rows[i] % 2 * 16 & 0xffff;
      has_peers |= next[i] > taken[i] + 1;
    }
    if (__any_sync(~0U, has_peers)) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (__any_sync(~0U, next[i] > taken[i] + 1))
          taken[i] = next[i] - 1 - later_peers(rows[i], k, i * kWarp < left);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t word = word_of(first + lane + i * kWarp) | (signs[i] >> lane & 1);
      if (i * kWarp < left) space.words()[taken[i]] = word;
    }
  }
}

__global__ void __launch_bounds__(kWideThreads, 1)
    sort_kernel(TableSource source, int64_t columns, const __grid_constant__ Sorting sorting,
                ColumnOfWord column_of, char* records) {
  const int64_t first_column = int64_t{blockIdx.x} * sorting.columns;
  const Tables tables = source.tables.from_column(first_column);
  const int entries = min(columns - first_column, int64_t{sorting.columns}) * tables.c;
  const int warp = threadIdx.x / kWarp;
  const int warps_per_stretch = blockDim.x / kWarp / sorting.stretches;
  const int share = ceil_div(entries, static_cast<int>(blockDim.x)) * kWarp;  // of a warp
  const Workspace space(sorting);
  char* record = records + int64_t{blockIdx.x} * sorting.record_bytes();
  wait_for_earlier_kernels();
  const int end = min((warp + 1) * share, entries);
  if (threadIdx.x % kWarp == 0) {
    prefetch(tables.indices + warp * share, (end - warp * share) * 8);
    prefetch(tables.signs + warp * share, end - warp * share);
  }
  for (int i = threadIdx.x; i < sorting.stretches * sorting.start_bytes / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(space.counts(0))[i] = {};
  }
  __syncthreads();

  const bool other_signs = __syncthreads_or(count_entries(tables, source, warp * share, end, space,
                                                          space.counts(warp / warps_per_stretch)));
  const int most = counts_to_places(sorting, space, record + Sorting::kHeaderBytes);
  const bool uneven = __syncthreads_or(most > sorting.even_limit) || other_signs;
  const bool has_long_row = uneven && __syncthreads_or(most >= sorting.long_row);
  if (threadIdx.x == 0) {
    *reinterpret_cast<uint4*>(record) = {
        (uneven ? kUneven : 0) | (other_signs ? kOtherSigns : 0) |
        (has_long_row ? kLongRow | static_cast<uint32_t>(entries) << kEntriesShift : 0)};
  }
  if (warp < sorting.stretches) {
    const int length = share * warps_per_stretch;
    place_entries(warp * length, min((warp + 1) * length, entries), source.k, space,
                  space.counts(warp), [&](uint32_t entry) {
                    return 2 * (uneven || sorting.numbers_entries ? entry : column_of(2 * entry));
                  });
  }
  __syncthreads();
  auto* words = reinterpret_cast<uint4*>(record + Sorting::kHeaderBytes + sorting.start_bytes);
  for (int i = threadIdx.x; i < sorting.word_bytes / 16; i += blockDim.x) {
    words[i] = reinterpret_cast<const uint4*>(space.words())[i];
  }
  source.report();
}

}  // namespace

cudaError_t sort_tiles(const Launch& launch, const SortedGrid& plan, const Tables& tables,
                       int64_t columns) {
  const Sorting& sorting = plan.sorting;
  return enqueue(sort_kernel, ceil_div(columns, sorting.columns), sorting.threads,
                 sorting.shared_bytes(), launch.queue, TableSource{tables, launch.job.k}, columns,
                 sorting, ColumnOfWord(tables.c), records_in(launch, plan));
}

}  // namespace sjlt::cuda
