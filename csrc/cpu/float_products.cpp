// Products in float64 of rows of floats with a few queries, and the rows' squared norms.
//
// It reads each number once, and widens it in a register.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

// Of a task, with contiguous rows and with contiguous columns.
constexpr int kRowsAlong = 64;
constexpr int kRowsAcross = 1024;
// About how far ahead a later row is asked for. The processor's own guess stops at each page.
constexpr int kBytesAhead = 4096;

template <class Isa>
using Doubles = Vector<double, Isa::kBytes / 8>;

// As many numbers as one vector of floats has, which is two vectors of doubles.
template <class Isa>
struct Widened {
  static constexpr int kLanes = Isa::kBytes / 8;
  static constexpr int kCount = 2 * kLanes;
  Doubles<Isa> halves[2];

  template <class T>
  explicit Widened(const T* source) {
    if constexpr (std::is_same_v<T, double>) {
      memcpy(&halves[0], source, sizeof halves[0]);
      memcpy(&halves[1], source + kLanes, sizeof halves[1]);
    } else {
      Vector<float, kCount> floats;
      load_sums<Isa>(source, floats);
      Isa::to_doubles(floats, halves[0], halves[1]);
    }
  }
};

template <class Isa, int kQueries, class T>
void multiply_row(const FloatJob& job, int64_t segment, int64_t row, int64_t rows_ahead) {
  using Entries = Widened<Isa>;
  const T* entries = static_cast<const T*>(job.data) + row * job.row_stride;
  const int64_t last = std::min((segment + 1) * kSegmentColumns, job.columns);
  int64_t column = segment * kSegmentColumns;
  const T* later = entries + std::min(rows_ahead, job.rows - 1 - row) * job.row_stride;
  Doubles<Isa> sums[kQueries + 1][2] = {};
  for (; column + Entries::kCount <= last; column += Entries::kCount) {
    __builtin_prefetch(later + column, 0, 2);
    const Entries own(entries + column);
#pragma GCC unroll 8
    for (int query = 0; query <= kQueries; ++query) {
      const Entries factors =
          query < kQueries ? Entries(job.queries + query * job.columns + column) : own;
      sums[query][0] += own.halves[0] * factors.halves[0];
      sums[query][1] += own.halves[1] * factors.halves[1];
    }
  }
#pragma GCC unroll 8
  for (int query = 0; query <= kQueries; ++query) {
    double total = sum_of_lanes<double, Entries::kLanes>(sums[query][0] + sums[query][1]);
    for (int64_t rest = column; rest < last; ++rest) {
      const double entry = widen(entries[rest]);
      total += entry * (query < kQueries ? job.queries[query * job.columns + rest] : entry);
    }
    job.sums(segment, query)[row] = total;
  }
}

template <class Isa, int kQueries, class T>
void multiply_across_rows(const FloatJob& job, int64_t segment, int64_t first_row, int64_t rows) {
  using Entries = Widened<Isa>;
  const int64_t last = std::min((segment + 1) * kSegmentColumns, job.columns);
  double sums[kQueries + 1][kRowsAcross] = {};
  for (int64_t column = segment * kSegmentColumns; column < last; ++column) {
    const T* entries = static_cast<const T*>(job.data) + column * job.column_stride + first_row;
    const int64_t ahead = column + 1 < last ? job.column_stride : 0;
    double widened[kRowsAcross];
    int64_t row = 0;
    for (; row + Entries::kCount <= rows; row += Entries::kCount) {
      __builtin_prefetch(entries + row + ahead);
      const Entries own(entries + row);
      memcpy(widened + row, &own.halves[0], sizeof own.halves[0]);
      memcpy(widened + row + Entries::kLanes, &own.halves[1], sizeof own.halves[1]);
    }
    for (; row < rows; ++row) widened[row] = widen(entries[row]);
    for (int query = 0; query < kQueries; ++query) {
      const double factor = job.queries[query * job.columns + column];
      for (row = 0; row < rows; ++row) sums[query][row] += widened[row] * factor;
    }
    for (row = 0; row < rows; ++row) sums[kQueries][row] += widened[row] * widened[row];
  }
  for (int query = 0; query <= kQueries; ++query) {
    std::copy_n(sums[query], rows, job.sums(segment, query) + first_row);
  }
}

template <class T, int kQueries = 0>
void multiply_rows(const FloatJob& job, int64_t segment, int64_t first_row, int64_t rows) {
  if constexpr (kQueries < kMaxFloatQueries) {
    if (job.query_count > kQueries) {
      return multiply_rows<T, kQueries + 1>(job, segment, first_row, rows);
    }
  }
  with_simd([&](auto isa) {
    using Isa = decltype(isa);
    if (job.column_stride != 1) {
      return multiply_across_rows<Isa, kQueries, T>(job, segment, first_row, rows);
    }
    const int64_t columns = std::min<int64_t>(job.columns, kSegmentColumns);
    const int64_t rows_ahead = ceil_div(kBytesAhead, columns * int64_t{sizeof(T)});
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      multiply_row<Isa, kQueries, T>(job, segment, row, rows_ahead);
    }
  });
}

}  // namespace

void float_products(const FloatJob& job, const Threads& threads) {
  const int64_t task_rows = job.column_stride == 1 ? kRowsAlong : kRowsAcross;
  const int64_t row_blocks = ceil_div(job.rows, task_rows);
  threads.run(row_blocks * job.segments(), [&](int64_t task) {
    const int64_t first_row = task % row_blocks * task_rows;
    const int64_t rows = std::min(task_rows, job.rows - first_row);
    with_dtype(job.dtype, [&](auto element) {
      multiply_rows<decltype(element)>(job, task / row_blocks, first_row, rows);
    });
  });
}

}  // namespace sjlt::cpu
