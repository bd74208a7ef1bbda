// Pieces of the kernels in which a thread owns columns: transposes and scatters.
#pragma once

// The check of table entries must survive release builds.
#undef NDEBUG
#include <cassert>

#include "cuda/common.cuh"

namespace sjlt::cuda {

struct SeededSource {
  Tiling tiling;
  Seed seed;

  __device__ SeededMatrix open(const Job&) const { return {tiling, seed}; }
};

// Tables whose entries always name a real row.
struct TableSource {
  Tables tables;
  int k;

  __device__ const TableSource& open(const Job&) const { return *this; }

  __device__ Entry entry(int64_t column, int slot) const {
    Entry entry = tables.entry(column, slot);
    if (static_cast<uint64_t>(entry.row) >= static_cast<uint64_t>(k)) {
      bad_row = true;
      entry.row = 0;
    }
    return entry;
  }

  // Call once at the end of a kernel. An assertion per entry would keep loads from overlapping.
  __device__ void report() const {
    assert(!bad_row && "sjlt: rand_indices holds an index outside [0, proj_dim)");
  }

  mutable bool bad_row = false;
};

// Copies all k rows of the block's samples to shared memory, with the samples interleaved so that
// one load serves them all.
template <class T, int kSamples>
__device__ const Pack<T, kSamples>* stage_rows(const Job& job, const Slice& slice) {
  auto* rows = reinterpret_cast<Pack<T, kSamples>*>(shared_memory());
  const T* first = job.in.at<T>(slice.group, slice.sample);
#pragma unroll 4
  for (int row = threadIdx.x; row < job.k; row += blockDim.x) {
    Pack<T, kSamples> values = {};
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
      if (slice.sample + s < job.samples) values[s] = first[job.in.index(0, s, row)];
    }
    rows[row] = values;
  }
  return rows;
}

// Scales, rounds and stores one column of the first `count` samples, which lie `stride` apart.
template <class T, int kSamples>
__device__ __forceinline__ void store_column(T* target, int64_t stride, int count,
                                             const Pack<Sum<T>, kSamples>& sums, Sum<T> scale) {
#pragma unroll
  for (int s = 0; s < kSamples; ++s) {
    if (s == 0 || s < count) target[s * stride] = narrow<T>(sums[s] * scale);
  }
}

}  // namespace sjlt::cuda
