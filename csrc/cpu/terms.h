// Walks over the terms of a sparse input's projection. Each entry makes c of them.
#pragma once

#include <algorithm>

#include "cpu/checked_tables.h"
#include "cpu/kernels.h"

namespace sjlt::cpu {

// Less work than this is not worth a task.
constexpr int64_t kGrain = 1 << 14;

// Calls body(element, form) with the job's element type and form of the matrix.
template <class Body>
void with_types(const SparseJob& job, const Matrix& matrix, const Body& body) {
  with_dtype(job.dtype, [&](auto element) {
    if (const Seed* seed = std::get_if<Seed>(&matrix)) {
      body(element, SeededMatrix({job.d, job.k, job.c, seed->offset}, *seed));
    } else {
      body(element, CheckedTables{std::get<Tables>(matrix), job.k});
    }
  });
}

// Calls take(line, entries) for each run of entries that share a line, in their stored order.
template <class Take>
void for_each_run(const Pattern& pattern, const Take& take) {
  for (int64_t begin = 0, line = -1; begin < pattern.entries;) {
    int64_t end = begin + 1;
    if (pattern.compressed) {
      end = pattern.start(++line + 1);
    } else {
      line = pattern.major[begin];
      while (end < pattern.entries && pattern.major[end] == line) ++end;
    }
    if (end > begin) take(line, Range{begin, end});
    begin = end;
  }
}

// Tasks can share out the terms by sample where the samples are lines, and otherwise by row of S.
// Either way a whole line is taken or skipped at once. This is the number to share out.
inline int64_t owners(const SparseJob& job, bool samples_are_lines) {
  return samples_are_lines ? job.pattern.lines : job.k;
}

// Calls take(sample, row, unscaled value) for the terms of some owners, in an order that is fixed
// for each sum. The arguments are copied so that the compiler knows that no store changes them.
template <class T, class Form, class Take>
[[gnu::flatten]] void for_each_term(const SparseJob& job, const Form matrix, bool samples_are_lines,
                                    Range owned, const Take take) {
  const Pattern pattern = job.pattern;
  const T* values = static_cast<const T*>(job.values);
  const auto is_owned = [owned](int64_t owner) {
    return is_below(owner - owned.begin, owned.end - owned.begin);
  };
  if (samples_are_lines) {
    return for_each_run(pattern, [&](int64_t sample, Range entries) {
      if (!is_owned(sample)) return;
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
        const double value = widen(values[entry]);
        matrix.for_each_entry(pattern.minor[entry],
                              [&](Entry term) { take(sample, term.row, value * term.sign); });
      }
    });
  }
  for_each_run(pattern, [&](int64_t column, Range entries) {
    matrix.for_each_entry(column, [&](Entry term) {
      if (!is_owned(term.row)) return;
      const double sign = term.sign;
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
        take(pattern.minor[entry], term.row, sign * widen(values[entry]));
      }
    });
  });
}

}  // namespace sjlt::cpu
