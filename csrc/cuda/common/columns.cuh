// Pieces of the kernels in which a thread owns columns: transposes and scatters.
#pragma once

// The check of table entries must survive release builds.
#undef NDEBUG
#include <cassert>

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

template <class AnyTiling>
struct SeededSource {
  static constexpr bool kIsInterleaved = std::is_same_v<AnyTiling, InterleavedTiling>;

  AnyTiling tiling;
  Seed seed;

  __device__ SeededMatrix open() const { return {tiling, seed}; }
  __device__ void report() const {}
};

// Tables whose entries always name a real row.
struct TableSource {
  Tables tables;
  int k;

  __device__ const TableSource& open() const { return *this; }

  __device__ Entry entry(int64_t column, int slot) const {
    Entry entry = tables.entry(column, slot);
    entry.row = checked(entry.row);
    return entry;
  }
  // One check for all keeps the compiler from using an entry before it has asked for the others.
  template <int kCount>
  __device__ void load_together(int64_t column, int slot, Entry (&entries)[kCount]) const {
    bool in_range = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      entries[i] = tables.entry(column, slot + i);
      in_range &= is_below(entries[i].row, k);
    }
    bad_row |= !in_range;
#pragma unroll
    for (Entry& entry : entries) entry.row = in_range ? entry.row : 0;
  }
  __device__ int64_t checked(int64_t row) const {
    if (is_below(row, k)) return row;
    bad_row = true;
    return 0;
  }
  template <class Take>
  __device__ void for_each_entry(int64_t column, Take&& take) const {
    for (int32_t slot = 0; slot < tables.c; ++slot) take(entry(column, slot));
  }

  // Call once at the end of a kernel. An assertion per entry would keep loads from overlapping.
  __device__ void report() const {
    assert(!bad_row && "sjlt: rand_indices holds an index outside [0, proj_dim)");
  }

  mutable bool bad_row = false;
};

// Calls body(element, source) with the job's element type and form of the matrix.
template <class AnyJob, class Body>
cudaError_t with_types(const AnyJob& job, const Matrix& matrix, const Body& body) {
  return with_dtype(job.dtype, [&](auto element) {
    if (const Seed* seed = std::get_if<Seed>(&matrix))
      return body(element, SeededSource<Tiling>{{job.d, job.k, job.c, seed->offset}, *seed});
    return body(element, TableSource{std::get<Tables>(matrix), job.k});
  });
}

// One row of the block's samples, interleaved so that one load from shared memory serves them all.
template <class T, int kSamples>
__device__ __forceinline__ Pack<T, kSamples> read_row(const Job& job, const Slice& slice, int row) {
  const T* first = job.in.at<T>(slice.group, slice.sample, row);
  Pack<T, kSamples> values = {};
#pragma unroll
  for (int s = 0; s < kSamples; ++s) {
    if (slice.sample + s < job.samples) values[s] = first[s * job.in.sample_stride];
  }
  return values;
}

// Stores a warp's stretch of kWarp * kColumns elements, of which this thread has those at `own`,
// `own + kWarp` and so on. Stores that end inside a sector are slow, so where the stretch is not
// aligned, the lanes past the boundary hold each value back for the next store.
template <class T, int kColumns>
__device__ __forceinline__ void store_stretch(T* own, const T (&values)[kColumns]) {
  constexpr uint32_t kSector = 32 / sizeof(T);
  const uint32_t lane = threadIdx.x % kWarp;
  const uint32_t excess =
      (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(own)) / sizeof(T) - lane) % kSector;
  const bool late = lane + excess >= kWarp;
  T* target = late ? own - kWarp : own;
  if (!late) target[0] = values[0];
#pragma unroll
  for (int i = 1; i < kColumns; ++i) {
    const T held = values[i - 1];
    const T fresh = values[i];
    target[i * kWarp] = late ? held : fresh;
  }
  if (late) target[kColumns * kWarp] = values[kColumns - 1];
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
