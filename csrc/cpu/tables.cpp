// Kernels for tables: a scatter-add forward and a gather back, a few samples side by side.
#include <array>

#include "cpu/checked_tables.h"
#include "cpu/tasks.h"

namespace sjlt::cpu {
namespace {

constexpr int kLanes = 8;
// Above this, a thread's copy of all rows for kLanes samples would take too much memory.
constexpr int32_t kMaxRowsForLanes = 1 << 15;

// One position of the task's samples. Spare lanes repeat the first sample.
template <class T, class S, int kWidth>
std::array<S, kWidth> read_lanes(const Job& job, const Task& task, int64_t position) {
  const T* first = job.in.at<T>(task.group, task.sample, position);
  std::array<S, kWidth> values{};
  for (int s = 0; s < kWidth; ++s) {
    values[s] = widen(first[s < task.samples ? s * job.in.sample_stride : 0]);
  }
  return values;
}

// The sums are doubles because a table may send any number of terms to one row.
template <class T, int kWidth>
void scatter(const Job& job, const CheckedTables& tables, const Task& task, const Sink<T>& sink) {
  std::vector<double> sums(int64_t{job.k} * kWidth);
  for (int64_t column = task.begin; column < task.end; ++column) {
    const auto values = read_lanes<T, double, kWidth>(job, task, column);
    for (int32_t slot = 0; slot < job.c; ++slot) {
      const Entry entry = tables.entry(column, slot);
      for (int s = 0; s < kWidth; ++s) sums[entry.row * kWidth + s] += entry.sign * values[s];
    }
  }
  sink.store(task, Panel<double>{sums.data(), task.samples, job.k, 1, kWidth});
}

template <class T, int kWidth>
void gather(const Job& job, const CheckedTables& tables, const Task& task) {
  using S = Sum<T>;
  constexpr int64_t kPiece = 256;
  std::vector<std::array<S, kWidth>> rows(job.k);
  for (int32_t row = 0; row < job.k; ++row) rows[row] = read_lanes<T, S, kWidth>(job, task, row);
  for (int64_t first = task.begin; first < task.end; first += kPiece) {
    const int64_t count = std::min(kPiece, task.end - first);
    std::array<S, kPiece * kWidth> sums{};
    for (int64_t i = 0; i < count; ++i) {
      for (int32_t slot = 0; slot < job.c; ++slot) {
        const Entry entry = tables.entry(first + i, slot);
        const auto sign = static_cast<S>(entry.sign);
        for (int s = 0; s < kWidth; ++s) sums[i * kWidth + s] += sign * rows[entry.row][s];
      }
    }
    Panel<S>{sums.data(), task.samples, count, 1, kWidth}.write(
        job.out.at<T>(task.group, task.sample, first), job.out, job.scale());
  }
}

Tasks plan_tasks(const Job& job) {
  Tasks tasks{job, job.samples > 2 && job.k <= kMaxRowsForLanes ? kLanes : 1, job.d};
  tasks.split(tasks.most_partial_sums(), 1);
  return tasks;
}

}  // namespace

void project(const Job& job, const Tables& tables, const Threads& threads) {
  const Tasks tasks = plan_tasks(job);
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    const Sink<T> sink(job, tasks.splits());
    const auto kernel = tasks.block == 1 ? scatter<T, 1> : scatter<T, kLanes>;
    tasks.run(threads, [&](const Task& task) { kernel(job, {tables, job.k}, task, sink); });
    sink.finish(threads);
  });
}

void transpose(const Job& job, const Tables& tables, const Threads& threads) {
  const Tasks tasks = plan_tasks(job);
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = tasks.block == 1 ? gather<T, 1> : gather<T, kLanes>;
    tasks.run(threads, [&](const Task& task) { kernel(job, {tables, job.k}, task); });
  });
}

void write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                  const Threads& threads) {
  constexpr int64_t kChunk = 1 << 14;
  const SeededMatrix matrix(tiling, seed);
  threads.run(ceil_div(tiling.d, kChunk), [&](int64_t chunk) {
    const int64_t end = std::min(tiling.d, (chunk + 1) * kChunk);
    for (int64_t column = chunk * kChunk; column < end; ++column) {
      for (int32_t band = 0; band < tiling.c; ++band) {
        const Entry entry = matrix.entry(column, band);
        indices[column * tiling.c + band] = entry.row;
        signs[column * tiling.c + band] = static_cast<int8_t>(entry.sign);
      }
    }
  });
}

}  // namespace sjlt::cpu
