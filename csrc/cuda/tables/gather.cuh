// What the two direct gathers from sorted tables share. In both, a thread owns one row of a few
// neighbouring samples, and reads its terms from global memory.
//
// A table may send most columns to one row. So a first kernel takes each aligned run of sorted
// entries, and sums the parts of it that belong to long rows: a head, which starts with the run,
// and a tail, which ends with it.
//
// A tile has the methods start(row), word(place), column_of(word), sign_of(word) and
// run_sum(run, is_tail, samples).
#pragma once

#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {

constexpr int kRun = SortedGather::kRun;

// A thread's samples: one pack of neighbours, or kLoads that lie plan.lanes apart. A ragged pack is
// cut from the two aligned ones that it overlaps.
template <class T, int kPack, int kLoads, int kEntries, bool kRagged>
class Samples {
 public:
  static constexpr int kCount = kPack * kLoads;
  static constexpr bool kIsPacked = kPack > 1;
  static constexpr bool kIsRagged = kRagged;
  static constexpr int kInFlight = kEntries;
  using Element = T;
  using Values = Pack<T, kCount>;
  using Sums = Pack<Sum<T>, kCount>;
  using Loaded = std::conditional_t<kIsRagged, Pack<uint32_t, 8>, Held<Values>>;

  __device__ Samples(const Job& job, const SortedGather& plan, const Slice& slice, int lane)
      : first(slice.sample + lane * kPack),
        count(min(ceil_div(job.samples - first, int64_t{kIsPacked ? 1 : plan.lanes}),
                  int64_t{kCount})),
        thread(slice.group * plan.sample_blocks * plan.lanes + slice.sample / kCount + lane),
        in_(job.in.at<T>(slice.group, first)),
        end_(static_cast<const T*>(job.in_end)),
        step_(plan.lanes * job.in.sample_stride) {}

  __device__ Loaded load(int64_t offset) const {
    if constexpr (kLoads == 1) {
      return *reinterpret_cast<const Loaded*>(in_ + offset - lead(offset));
    } else {
      Values values = {};
#pragma unroll
      for (int s = 0; s < kLoads; ++s, offset += step_) {
        if (s < count) values[s] = in_[offset];
      }
      return bit_cast<Loaded>(values);
    }
  }

  __device__ Values values_in(Loaded loaded, int64_t offset) const {
    if constexpr (kIsRagged) {
      const uint32_t bytes = lead(offset) * sizeof(T);
#pragma unroll
      for (int i = 0; i < 6; ++i) loaded[i] = (bytes & 8) != 0 ? loaded[i + 2] : loaded[i];
#pragma unroll
      for (int i = 0; i < 5; ++i) loaded[i] = (bytes & 4) != 0 ? loaded[i + 1] : loaded[i];
      Held<Values> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(loaded[i], loaded[i + 1], 8 * bytes);
      return bit_cast<Values>(words);
    } else {
      return bit_cast<Values>(loaded);
    }
  }

  // Whether `load` might read past the end of the input, so that `load_each` must serve.
  __device__ bool is_near_end(int64_t offset) const {
    return kIsRagged && in_ + offset + 2 * kPack > end_;
  }
  __device__ Values load_each(int64_t offset) const {
    Values values = {};
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
      if (s < count) values[s] = in_[offset + s];
    }
    return values;
  }

  int64_t first;
  int count;
  int64_t thread;  // counted within one row

 private:
  __device__ uint32_t lead(int64_t offset) const {
    return kIsRagged ? reinterpret_cast<uintptr_t>(in_ + offset) % 16 / sizeof(T) : 0;
  }

  const T* in_;
  const T* end_;
  int64_t step_;
};

// Calls `body` with a null pointer to the type of Samples that the job and the plan need.
template <const auto& kVariants, class Body>
cudaError_t with_samples(const Job& job, const SortedGather& plan, const Body& body) {
  return with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    return with_variant<kVariants>(plan.variant, [&](auto constant) {
      constexpr Variant v = decltype(constant)::value;
      using Aligned = Samples<T, v.pack(sizeof(T)), v.samples, v.items, false>;
      using Ragged = Samples<T, v.pack(sizeof(T)), v.samples, v.items, may_be_ragged(v)>;
      return plan.is_ragged ? body(static_cast<Ragged*>(nullptr))
                            : body(static_cast<Aligned*>(nullptr));
    });
  });
}

inline void* run_sums_in(const Launch& launch, const SortedGather& plan) {
  return plan.runs_offset > 0 ? static_cast<char*>(launch.scratch) + plan.runs_offset : nullptr;
}

__device__ __forceinline__ bool is_long(int2 range) { return range.y - range.x >= kRun; }

template <class Tile>
__device__ __forceinline__ int2 range_of(const Tile& tile, int row) {
  return {tile.start(row), tile.start(row + 1)};
}

// The sum of some of one row's entries.
template <class Tile, class Own>
__device__ __forceinline__ auto sum_of(const Job& job, const Tile& tile, int begin, int end,
                                       const Own& samples) {
  constexpr int kInFlight = Own::kInFlight;
  const auto offset_of = [&](uint32_t word) { return tile.column_of(word) * job.in.stride; };
  typename Own::Sums sum = {};
#pragma unroll 1
  for (int at = begin; at < end; at += kInFlight) {
    uint32_t words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) words[i] = tile.word(min(at + i, end - 1));
    // Later entries have later columns.
    if (samples.is_near_end(offset_of(words[kInFlight - 1]))) {
#pragma unroll 1
      for (; at < end; ++at)
        sum.add(samples.load_each(offset_of(tile.word(at))), tile.sign_of(tile.word(at)));
      break;
    }
    typename Own::Loaded loaded[kInFlight] = {};
    int signs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (at + i >= end) continue;
      loaded[i] = samples.load(offset_of(words[i]));
      signs[i] = tile.sign_of(words[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      sum.add(samples.values_in(loaded[i], offset_of(words[i])), signs[i]);
  }
  return sum;
}

// Calls visit(row's range, is_tail) for the run's head and tail, if they belong to long rows.
template <class Tile, class Visit>
__device__ __forceinline__ void for_long_parts(const Job& job, const Tile& tile, int run,
                                               const Visit& visit) {
  const int begin = run * kRun;
#pragma unroll 1
  for (int is_tail = 0; is_tail < 2; ++is_tail) {
    const int entry = is_tail != 0 ? begin + kRun - 1 : begin;
    const int2 row = range_of(
        tile, first_true(0, job.k - 1, [&](int each) { return tile.start(each + 1) > entry; }));
    if (is_long(row) && (row.x > begin) == (is_tail != 0)) visit(row, is_tail != 0);
    if (row.y >= begin + kRun) break;
  }
}

template <class Tile, class Own>
__device__ __forceinline__ void sum_run(const Job& job, const Tile& tile, int run,
                                        const Own& samples) {
  for_long_parts(job, tile, run, [&](int2 row, bool is_tail) {
    tile.run_sum(run, is_tail, samples) =
        sum_of(job, tile, max(run * kRun, row.x), min(row.y, (run + 1) * kRun), samples);
  });
}

// Deals out the sums that a warp's threads have from `place` on, so that neighbouring lanes get
// neighbouring ones.
template <class S, int kCount>
__device__ __forceinline__ void deal_out(Pack<S, kCount>& sums, int64_t place, int count,
                                         int64_t (&places)[kCount]) {
  auto* all = reinterpret_cast<Pack<S, kCount>*>(shared_memory());
  const int lane = threadIdx.x % kWarp;
  all[threadIdx.x] = sums;
  __syncwarp();
  const int slot = lane % kCount;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int owner = (lane + i * kWarp) / kCount;
    const int64_t owners_place = __shfl_sync(~0U, place, owner);
    places[i] = slot < __shfl_sync(~0U, count, owner) ? owners_place + slot : -1;
    sums[i] = all[threadIdx.x - lane + owner][slot];
  }
}

// Stores a thread's first `count` sums, or adds them to the partial ones. All threads call it.
template <class Own, class T>
__device__ __forceinline__ void store_sums(const Job& job, const SortedGather& plan,
                                           typename Own::Sums sums, int64_t place, int count,
                                           bool is_first, const Sink<T>& sink) {
  int64_t places[Own::kCount];  // negative for none
  if (Own::kIsPacked && job.out.sample_stride == 1) {
    deal_out(sums, place, count, places);
  } else {
    const int64_t step = (Own::kIsPacked ? 1 : plan.lanes) * job.out.sample_stride;
#pragma unroll
    for (int i = 0; i < Own::kCount; ++i) places[i] = i < count ? place + i * step : -1;
  }
  if (!is_first) {
    typename Own::Sums earlier;
#pragma unroll
    for (int i = 0; i < Own::kCount; ++i)
      earlier[i] = places[i] >= 0 ? sink.partial(0, places[i]) : 0;
    sums.add(earlier, 1);
  }
  sink.open(0, [&](auto* out, auto store) {
#pragma unroll
    for (int i = 0; i < Own::kCount; ++i)
      store(places[i] >= 0, out + places[i], Pack<Sum<T>, 1>{sums[i]});
  });
}

}  // namespace sjlt::cuda
