// The direct gather from sorted tiles. It takes any strides, and suits dim=0. A second pass over
// the runs adds a long row's later sums to its first, so the row's owner adds one sum for each
// tile.
#include <algorithm>

#include "cuda/tables/gather.cuh"

namespace sjlt::cuda {
namespace {

// The sorted tiles of one launch. They are records that number their entries.
struct Round {
  const char* records;
  const int8_t* signs;
  ColumnOfWord column_of;
  void* run_sums;  // (tiles, runs, head or tail, groups, threads of a row)
  int tiles;
  int runs_per_tile;
  bool is_first;
};

class Tile {
 public:
  __device__ Tile(const Job& job, const SortedDirectPlan& plan, const Round& round, int number)
      : job_(job), plan_(plan), round_(round), number_(number) {}

  __device__ bool has_long_row() const {
    return (starts()[-Sorting::kHeaderBytes / 2] & kLongRow) != 0;
  }
  __device__ int start(int row) const { return starts()[row]; }
  __device__ uint32_t word(int place) const {
    return starts()[plan_.sorting.start_bytes / 2 + place];
  }
  __device__ uint32_t column_of(uint32_t word) const {
    return first_column() + round_.column_of(word);
  }
  __device__ int sign_of(uint32_t word) const {
    return round_.signs[first_column() * job_.c + word / 2];
  }

  template <class Own>
  __device__ auto& run_sum(int run, bool is_tail, const Own& samples) const {
    const int64_t part = (int64_t{number_} * round_.runs_per_tile + run) * 2 + (is_tail ? 1 : 0);
    const int64_t threads = job_.groups * plan_.sample_blocks * plan_.lanes;
    return static_cast<typename Own::Sums*>(round_.run_sums)[part * threads + samples.thread];
  }

 private:
  __device__ uint32_t first_column() const { return number_ * plan_.sorting.columns; }
  __device__ const uint16_t* starts() const {
    return reinterpret_cast<const uint16_t*>(round_.records + Sorting::kHeaderBytes +
                                             number_ * plan_.sorting.record_bytes());
  }

  const Job& job_;
  const SortedDirectPlan& plan_;
  const Round& round_;
  int number_;
};

template <class Own>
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
  if (!tile.has_long_row()) return;
  const Own samples(job, plan, slice, lane);
  if (samples.first >= job.samples) return;

  if (!is_second_pass) return sum_run(job, tile, run, samples);
  for_long_parts(job, tile, run, [&](int2 row, bool is_tail) {
    if (row.x < run * kRun) return;
    auto total = tile.run_sum(run, is_tail, samples);
    for (int later = run + 1; later * kRun < row.y; ++later)
      total.add(tile.run_sum(later, false, samples), 1);
    tile.run_sum(run, is_tail, samples) = total;
  });
}

template <class T, class Own, int kRegisters>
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
  const bool is_active = slice.split < plan.splits && samples.first < job.samples;

  typename Own::Sums total = {};
  const auto range_in = [&](int number) {
    return range_of(Tile(job, plan, round, min(number, round.tiles - 1)), row);
  };
  // The splits take tiles in turn, so that all threads work in the same stretch of the input.
  int2 next = range_in(slice.split);
  for (int number = slice.split; is_active && number < round.tiles; number += plan.splits) {
    const Tile tile(job, plan, round, number);
    const int2 range = next;
    next = range_in(number + plan.splits);
    if (is_long(range) && round.run_sums != nullptr) {
      total.add(tile.run_sum(range.x / kRun, range.x % kRun != 0, samples), 1);
    } else {
      total.add(sum_of(job, tile, range.x, range.y, samples), 1);
    }
  }
  const int64_t place =
      slice.split * sink.split_stride + job.out.index(slice.group, samples.first, row);
  store_sums<Own>(job, plan, total, place, is_active ? samples.count : 0, round.is_first, sink);
}

template <class T, class Own>
cudaError_t run_round(Launch launch, const SortedDirectPlan& plan, const Tables& tables,
                      int64_t first, const Sink<T>& sink) {
  Job& job = launch.job;
  const int64_t columns = std::min(plan.columns_per_round, job.d - first);
  const Tables own = tables.from_column(first);
  job.in.data = job.in.at<T>(0, 0, first);
  const Round round{records_in(launch, plan),
                    own.signs,
                    ColumnOfWord(job.c),
                    run_sums_in(launch, plan),
                    static_cast<int>(ceil_div(columns, plan.sorting.columns)),
                    ceil_div(plan.sorting.columns * job.c, kRun),
                    first == 0};
  cudaError_t error = sort_tiles(launch, plan, own, columns);
  for (const bool is_second_pass : {false, true}) {
    if (error != cudaSuccess || round.run_sums == nullptr) break;
    const int64_t threads =
        job.groups * plan.sample_blocks * plan.lanes * round.tiles * round.runs_per_tile;
    error = enqueue(sum_runs_kernel<Own>, ceil_div(threads, kDirectThreads), kDirectThreads, 0,
                    launch.queue, job, plan, round, is_second_pass);
  }
  if (error != cudaSuccess) return error;
  constexpr int kRegisters = sorted_direct_registers(Own::kCount, sizeof(T), Own::kIsRagged);
  return run_plan(sorted_direct_kernel<T, Own, kRegisters>, launch, plan, round, sink);
}

}  // namespace

cudaError_t run(const Launch& launch, const SortedDirectPlan& plan, const Tables& tables) {
  return with_samples<kSortedDirect>(launch.job, plan, [&](auto* samples) {
    using Own = std::remove_pointer_t<decltype(samples)>;
    using T = typename Own::Element;
    return with_sink<T>(launch, plan, [&](const Sink<T>& sink) {
      cudaError_t error = cudaSuccess;
      for (int64_t first = 0; error == cudaSuccess && first < launch.job.d;
           first += plan.columns_per_round) {
        error = run_round<T, Own>(launch, plan, tables, first, sink);
      }
      return error;
    });
  });
}

}  // namespace sjlt::cuda
