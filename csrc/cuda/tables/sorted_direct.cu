// The direct gather from sorted tables: a thread owns one row of a few neighbouring samples, and
// reads its terms from global memory. It takes any strides and any k, and suits dim=0.
//
// A table may send most columns to one row. So a first kernel takes each aligned run of sorted
// entries, and sums the parts of it that belong to long rows: a head, which starts with the run,
// and a tail, which ends with it. A second pass adds a row's later sums to its first, and
// the row's owner adds only that.
#include <algorithm>

#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kRun = SortedDirectPlan::kRun;

// The sorted tiles of one launch. They are records that number their entries, or one wide tile.
struct Round {
  const char* records;
  WideSorted wide;
  const int8_t* signs;
  ColumnOfWord column_of;
  void* run_sums;  // (tiles, runs, head or tail, groups, threads of a row)
  int tiles;
  int runs_per_tile;
  bool is_first;
};

// A thread's samples: one pack of neighbours, or kLoads that lie plan.lanes apart.
template <class T, int kPack, int kLoads>
class Samples {
 public:
  static constexpr int kCount = kPack * kLoads;
  using Values = Pack<T, kCount>;
  using Sums = Pack<Sum<T>, kCount>;

  __device__ Samples(const Job& job, const SortedDirectPlan& plan, const Slice& slice, int lane)
      : first(slice.sample + lane * kPack),
        count(min(ceil_div(job.samples - first, int64_t{plan.lanes}), int64_t{kLoads})),
        thread(slice.group * plan.sample_blocks * plan.lanes + slice.sample / kCount + lane),
        in_(job.in.at<T>(slice.group, first)),
        step_(plan.lanes * job.in.sample_stride) {}

  __device__ Held<Values> load(int64_t offset) const {
    if constexpr (kLoads == 1) return *reinterpret_cast<const Held<Values>*>(in_ + offset);
    Values values = {};
#pragma unroll
    for (int s = 0; s < kLoads; ++s, offset += step_) {
      if (s < count) values[s] = in_[offset];
    }
    return bit_cast<Held<Values>>(values);
  }

  int64_t first;
  int count;
  int64_t thread;  // counted within one row

 private:
  const T* in_;
  int64_t step_;
};

class Tile {
 public:
  __device__ Tile(const Job& job, const SortedDirectPlan& plan, const Round& round, int number)
      : job_(job), plan_(plan), round_(round), number_(number) {}

  __device__ int start(int row) const {
    return plan_.is_wide ? round_.wide.starts[row] : starts()[row];
  }
  __device__ int2 range(int row) const { return {start(row), start(row + 1)}; }
  __device__ int2 range_around(int entry) const {
    return range(first_true(0, job_.k - 1, [&](int row) { return start(row + 1) > entry; }));
  }

  __device__ bool may_have_long_rows() const {
    return plan_.is_wide || (starts()[-Sorting::kHeaderBytes / 2] & kLongRow) != 0;
  }

  template <int kInFlight, class Own>
  __device__ auto sum(int begin, int end, const Own& samples) const {
    const uint32_t first_column = number_ * plan_.sorting.columns;
    typename Own::Sums sum = {};
#pragma unroll 1
    for (int at = begin; at < end; at += kInFlight) {
      uint32_t entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int own = min(at + i, end - 1);
        entries[i] = plan_.is_wide ? round_.wide.entries[own]
                                   : starts()[plan_.sorting.start_bytes / 2 + own] / 2;
      }
      Held<typename Own::Values> values[kInFlight] = {};
      int signs[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i >= end) continue;
        const uint32_t column =
            plan_.is_wide ? entries[i] / job_.c : round_.column_of(2 * entries[i]);
        values[i] = samples.load((first_column + column) * job_.in.stride);
        signs[i] = round_.signs[first_column * job_.c + entries[i]];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        sum.add(bit_cast<typename Own::Values>(values[i]), signs[i]);
    }
    return sum;
  }

  template <class Own>
  __device__ auto& run_sum(int run, bool is_tail, const Own& samples) const {
    const int64_t part = (int64_t{number_} * round_.runs_per_tile + run) * 2 + (is_tail ? 1 : 0);
    const int64_t threads = job_.groups * plan_.sample_blocks * plan_.lanes;
    return static_cast<typename Own::Sums*>(round_.run_sums)[part * threads + samples.thread];
  }

 private:
  __device__ const uint16_t* starts() const {
    return reinterpret_cast<const uint16_t*>(round_.records + Sorting::kHeaderBytes +
                                             number_ * plan_.sorting.record_bytes());
  }

  const Job& job_;
  const SortedDirectPlan& plan_;
  const Round& round_;
  int number_;
};

__device__ __forceinline__ bool is_long(int2 range) { return range.y - range.x >= kRun; }

template <class Own, int kInFlight>
__global__ void __launch_bounds__(kDirectThreads)
    sum_runs_kernel(const __grid_constant__ Job job, const __grid_constant__ SortedDirectPlan plan,
                    const __grid_constant__ Round round, bool is_second_pass) {
  wait_for_earlier_kernels();
  uint32_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int run = peel(index, round.runs_per_tile);
  const Slice slice(index, job, plan, plan.lanes * Own::kCount);
  if (slice.split >= round.tiles) return;
  const Tile tile(job, plan, round, slice.split);
  if (!tile.may_have_long_rows()) return;
  const Own samples(job, plan, slice, lane);
  if (samples.first >= job.samples) return;

  const int begin = run * kRun;
#pragma unroll 1
  for (const bool is_tail : {false, true}) {
    const int2 row = tile.range_around(is_tail ? begin + kRun - 1 : begin);
    if (is_long(row) && (row.x > begin) == is_tail) {
      auto& sum = tile.run_sum(run, is_tail, samples);
      if (!is_second_pass) {
        sum = tile.sum<kInFlight>(max(begin, row.x), min(row.y, begin + kRun), samples);
      } else if (row.x >= begin) {
        auto total = sum;
        for (int later = run + 1; later * kRun < row.y; ++later)
          total.add(tile.run_sum(later, false, samples), 1);
        sum = total;
      }
    }
    if (row.y >= begin + kRun) break;
  }
}

template <class T, class Own, int kInFlight, int kRegisters>
__global__ void __launch_bounds__(kDirectThreads, kRegistersPerSm / (kRegisters * kDirectThreads))
    sorted_direct_kernel(const __grid_constant__ Job job,
                         const __grid_constant__ SortedDirectPlan plan,
                         const __grid_constant__ Round round,
                         const __grid_constant__ Sink<T> sink) {
  wait_for_earlier_kernels();
  uint64_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int row = peel(index, job.k);
  const Slice slice(index, job, plan, plan.lanes * Own::kCount);
  const Own samples(job, plan, slice, lane);
  if (slice.split >= plan.splits || samples.first >= job.samples) return;

  typename Own::Sums total = {};
  const auto range_in = [&](int number) {
    return Tile(job, plan, round, min(number, round.tiles - 1)).range(row);
  };
  // The splits take tiles in turn, so that all threads work in the same stretch of the input.
  int2 next = range_in(slice.split);
  for (int number = slice.split; number < round.tiles; number += plan.splits) {
    const Tile tile(job, plan, round, number);
    const int2 range = next;
    next = range_in(number + plan.splits);
    if (is_long(range) && round.run_sums != nullptr) {
      total.add(tile.run_sum(range.x / kRun, range.x % kRun != 0, samples), 1);
    } else {
      total.add(tile.sum<kInFlight>(range.x, range.y, samples), 1);
    }
  }

  const int64_t step = (plan.variant.packed ? 1 : plan.lanes) * job.out.sample_stride;
  int64_t place = job.out.index(slice.group, samples.first, row);
#pragma unroll
  for (int i = 0; i < Own::kCount; ++i, place += step) {
    if (!plan.variant.packed && i >= samples.count) break;
    sink.store(slice.split, place,
               total[i] + (round.is_first ? 0 : sink.partial(slice.split, place)));
  }
}

template <class T, class Own, int kInFlight>
cudaError_t run_round(Launch launch, const SortedDirectPlan& plan, const Tables& tables,
                      const WideSort& sort, int64_t first, const Sink<T>& sink) {
  Job& job = launch.job;
  const int64_t columns = std::min(plan.columns_per_round, job.d - first);
  const Tables own = tables.from_column(first);
  job.in.data = job.in.at<T>(0, 0, first);
  const Round round{
      records_in(launch, plan),
      plan.is_wide ? sort(first, columns) : WideSorted{},
      own.signs,
      ColumnOfWord(job.c),
      plan.runs_offset > 0 ? static_cast<char*>(launch.scratch) + plan.runs_offset : nullptr,
      static_cast<int>(ceil_div(columns, plan.sorting.columns)),
      ceil_div(plan.sorting.columns * job.c, kRun),
      first == 0};
  cudaError_t error = plan.is_wide ? cudaSuccess : sort_tiles(launch, plan, own, columns);
  for (const bool is_second_pass : {false, true}) {
    if (error != cudaSuccess || round.run_sums == nullptr) break;
    const int64_t threads =
        job.groups * plan.sample_blocks * plan.lanes * round.tiles * round.runs_per_tile;
    error = enqueue(sum_runs_kernel<Own, kInFlight>, ceil_div(threads, kDirectThreads),
                    kDirectThreads, 0, launch.queue, job, plan, round, is_second_pass);
  }
  if (error != cudaSuccess) return error;
  return run_plan(
      sorted_direct_kernel<T, Own, kInFlight, sorted_direct_registers(Own::kCount, sizeof(T))>,
      launch, plan, round, sink);
}

}  // namespace

cudaError_t run(const Launch& launch, const SortedDirectPlan& plan, const Tables& tables,
                const WideSort& sort) {
  return with_dtype(launch.job.dtype, [&](auto element) {
    using T = decltype(element);
    return with_variant<kSortedDirect>(plan.variant, [&](auto constant) {
      constexpr Variant v = decltype(constant)::value;
      return with_sink<T>(launch, plan, [&](const Sink<T>& sink) {
        cudaError_t error = cudaSuccess;
        for (int64_t first = 0; error == cudaSuccess && first < launch.job.d;
             first += plan.columns_per_round) {
          error = run_round<T, Samples<T, v.pack(sizeof(T)), v.samples>, v.items>(
              launch, plan, tables, sort, first, sink);
        }
        return error;
      });
    });
  });
}

}  // namespace sjlt::cuda
