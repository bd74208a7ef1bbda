// The direct gather from sorted tables: a thread owns one row of a few neighbouring samples, and
// reads its terms from global memory. It takes any strides and any k, and suits dim=0.
//
// A table may send most columns to one row. So a first kernel sums each aligned run of sorted
// entries that lies within one row, and the row's owner adds those sums.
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
  void* run_sums;  // (runs, groups, samples)
  int tiles;
  int runs_per_tile;
  bool is_first;
};

class Tile {
 public:
  __device__ Tile(const Job& job, const SortedDirectPlan& plan, const Round& round, int number)
      : job_(job), plan_(plan), round_(round), number_(number) {}

  __device__ int start(int row) const {
    return plan_.is_wide ? round_.wide.starts[row] : starts()[row];
  }

  __device__ bool may_have_runs() const {
    return plan_.is_wide || starts()[-Sorting::kHeaderBytes / 2] != 0;
  }

  // Adds the terms of up to kCount sorted entries. `in` points to the round's first column.
  template <int kCount, class T, int kPack>
  __device__ void add(int at, int end, const T* in, Pack<Sum<T>, kPack>& sum) const {
    const uint32_t first_column = number_ * plan_.sorting.columns;
    uint32_t entries[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int own = min(at + i, end - 1);
      entries[i] = plan_.is_wide ? round_.wide.entries[own]
                                 : starts()[plan_.sorting.start_bytes / 2 + own] / 2;
    }
    Pack<T, kPack> values[kCount] = {};
    int signs[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t column = first_column + entries[i] / job_.c;
      if (at + i >= end) continue;
      values[i] = *reinterpret_cast<const Pack<T, kPack>*>(in + column * job_.in.stride);
      signs[i] = round_.signs[first_column * job_.c + entries[i]];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum.add(values[i], signs[i]);
  }

  template <class Sums>
  __device__ Sums* run_sum(int run, int64_t group, int64_t sample) const {
    using Value = std::remove_reference_t<decltype(Sums::values[0])>;
    const int64_t row = (int64_t{number_} * round_.runs_per_tile + run) * job_.groups + group;
    return reinterpret_cast<Sums*>(static_cast<Value*>(round_.run_sums) + row * job_.samples +
                                   sample);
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

template <class T, int kPack, int kInFlight>
__global__ void __launch_bounds__(kDirectThreads)
    sum_runs_kernel(const __grid_constant__ Job job, const __grid_constant__ SortedDirectPlan plan,
                    const __grid_constant__ Round round) {
  wait_for_earlier_kernels();
  uint64_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int run = peel(index, round.runs_per_tile);
  const Slice slice(index, job, plan, plan.lanes * kPack);
  const int64_t sample = slice.sample + lane * kPack;
  if (slice.split >= round.tiles || sample >= job.samples) return;
  const Tile tile(job, plan, round, slice.split);
  if (!tile.may_have_runs()) return;
  const int begin = run * kRun;
  const int next_row = first_true(0, job.k, [&](int row) { return tile.start(row) > begin; });
  if (tile.start(next_row) < begin + kRun) return;

  using Sums = Pack<Sum<T>, kPack>;
  Sums sum = {};
  for (int at = begin; at < begin + kRun; at += kInFlight) {
    tile.add<kInFlight>(at, at + kInFlight, job.in.at<T>(slice.group, sample), sum);
  }
  *tile.run_sum<Sums>(run, slice.group, sample) = sum;
}

template <class T, int kPack, int kInFlight>
__global__ void __launch_bounds__(kDirectThreads, kRegistersPerSm / (64 * kDirectThreads))
    sorted_direct_kernel(const __grid_constant__ Job job,
                         const __grid_constant__ SortedDirectPlan plan,
                         const __grid_constant__ Round round,
                         const __grid_constant__ Sink<T> sink) {
  wait_for_earlier_kernels();
  uint64_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int row = peel(index, job.k);
  const Slice slice(index, job, plan, plan.lanes * kPack);
  const int64_t sample = slice.sample + lane * kPack;
  if (slice.split >= plan.splits || sample >= job.samples) return;
  const T* in = job.in.at<T>(slice.group, sample);

  using Sums = Pack<Sum<T>, kPack>;
  Sums total = {};
  const auto range_in = [&](int number) {
    const Tile tile(job, plan, round, min(number, round.tiles - 1));
    return int2{tile.start(row), tile.start(row + 1)};
  };
  // The splits take tiles in turn, so that all threads work in the same stretch of the input.
  int2 next = range_in(slice.split);
  for (int number = slice.split; number < round.tiles; number += plan.splits) {
    const Tile tile(job, plan, round, number);
    const int end = next.y;
    Sums sum = {};
    int at = next.x;
    next = range_in(number + plan.splits);
    while (at < end) {
      if (at % kRun == 0 && end - at >= kRun && round.run_sums != nullptr) {
#pragma unroll 4
        for (; end - at >= kRun; at += kRun)
          sum.add(*tile.run_sum<Sums>(at / kRun, slice.group, sample), 1);
        continue;
      }
      const int stop = min(min(end, at + kInFlight), round_up(at + 1, kRun));
      tile.add<kInFlight>(at, stop, in, sum);
      at = stop;
    }
    total.add(sum, 1);
  }

  const int64_t place = job.out.index(slice.group, sample, row);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (!round.is_first) total[i] += sink.partial(slice.split, place + i * job.out.sample_stride);
  }
  sink.store(slice.split, place, total);
}

template <class T, int kPack, int kInFlight>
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
      plan.runs_offset > 0 ? static_cast<char*>(launch.scratch) + plan.runs_offset : nullptr,
      static_cast<int>(ceil_div(columns, plan.sorting.columns)),
      plan.sorting.columns * job.c / kRun,
      first == 0};
  cudaError_t error = plan.is_wide ? cudaSuccess : sort_tiles(launch, plan, own, columns);
  if (error == cudaSuccess && round.run_sums != nullptr) {
    const int64_t threads =
        job.groups * plan.sample_blocks * plan.lanes * round.tiles * round.runs_per_tile;
    error = enqueue(sum_runs_kernel<T, kPack, kInFlight>, ceil_div(threads, kDirectThreads),
                    kDirectThreads, 0, launch.queue, job, plan, round);
  }
  if (error != cudaSuccess) return error;
  return run_plan(sorted_direct_kernel<T, kPack, kInFlight>, launch, plan, round, sink);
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
          error = run_round<T, v.pack(sizeof(T)), v.items>(launch, plan, tables, sort, first, sink);
        }
        return error;
      });
    });
  });
}

}  // namespace sjlt::cuda
