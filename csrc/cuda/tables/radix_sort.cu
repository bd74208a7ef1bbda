// Sorts one wide tile of the tables, for any k. CUB's radix sort is stable, so a row's words keep
// the tables' order.
#define THRUST_CUB_WRAPPED_NAMESPACE sjlt_wrapped  // PyTorch has a copy of its own
#include <cub/device/device_radix_sort.cuh>

#include "cuda/common/columns.cuh"
#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {
namespace {

namespace radix = sjlt_wrapped::cub;

constexpr int kThreads = 256;
constexpr int kEntriesPerThread = 4;

__global__ void __launch_bounds__(kThreads)
    write_words_kernel(TableSource source, uint32_t entries, uint32_t* rows, uint32_t* words,
                       uint32_t* flags) {
  wait_for_earlier_kernels();
  const uint32_t first = blockIdx.x * kEntriesPerThread * kThreads + threadIdx.x;
  if (first == 0) *flags = 0;
  Entry own[kEntriesPerThread];
#pragma unroll
  for (int i = 0; i < kEntriesPerThread; ++i) {
    const uint32_t entry = min(first + i * kThreads, entries - 1);
    own[i] = {source.tables.indices[entry], source.tables.signs[entry]};
  }
#pragma unroll
  for (int i = 0; i < kEntriesPerThread; ++i) {
    const uint32_t entry = first + i * kThreads;
    if (entry >= entries) break;
    rows[entry] = source.checked(own[i].row);
    words[entry] = entry / source.tables.c << kWideSignBits | static_cast<uint8_t>(own[i].sign);
  }
  source.report();
}

__global__ void __launch_bounds__(kThreads)
    write_starts_kernel(const uint32_t* rows, uint32_t entries, int k, int long_row, int* starts,
                        uint32_t* flags) {
  wait_for_earlier_kernels();
  const int64_t row = global_thread();
  if (row > k) return;
  const uint32_t start = first_true(0U, entries, [&](uint32_t i) { return rows[i] >= row; });
  starts[row] = start;
  if (start + long_row <= entries && rows[start + long_row - 1] == row) atomicOr(flags, kLongRow);
}

}  // namespace

cudaError_t radix_sort(const Launch& launch, const SortedWidePlan& plan, const Tables& tables,
                       int64_t columns, WideTile& sorted) {
  const int k = launch.job.k;
  const Queue& queue = launch.queue;
  const WideSorting layout(plan.columns_per_round, tables.c, k);
  char* space = records_in(launch, plan);
  const auto array = [&](int number) {
    return reinterpret_cast<uint32_t*>(space + layout.array_offset(number));
  };
  radix::DoubleBuffer<uint32_t> rows(array(0), array(1));
  radix::DoubleBuffer<uint32_t> words(array(2), sorted.words);
  const auto entries = static_cast<uint32_t>(columns * tables.c);

  cudaError_t error = enqueue(write_words_kernel, ceil_div(entries, kEntriesPerThread * kThreads),
                              kThreads, 0, queue, TableSource{tables, k}, entries, rows.Current(),
                              words.Current(), sorted.flags);
  if (error != cudaSuccess) return error;
  size_t work_bytes = layout.work_bytes;
  error = radix::DeviceRadixSort::SortPairs(space, work_bytes, rows, words, entries, 0,
                                            layout.row_bits, queue.stream);
  if (error != cudaSuccess) return error;
  sorted.words = words.Current();
  return enqueue(write_starts_kernel, ceil_div(int64_t{k} + 1, kThreads), kThreads, 0, queue,
                 rows.Current(), entries, k, plan.kRun, sorted.starts, sorted.flags);
}

}  // namespace sjlt::cuda
