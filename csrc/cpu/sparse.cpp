// The projection of sparse input.
#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include "cpu/terms.h"

namespace sjlt::cpu {
namespace {

// The sums of one sample, with a bit for each row that a term has reached.
template <class T>
class LineSums {
 public:
  explicit LineSums(int32_t k) : sums_(k), reached_(ceil_div(int64_t{k}, 64)) {}

  // The matrix is copied so that the compiler knows that no store changes it.
  template <bool kOnlyCounts, class Form>
  void add_entries(const SparseJob& job, const Form matrix, int64_t begin, int64_t end) {
    const Indices minor = job.pattern.minor;
    for (int64_t entry = begin; entry < end; ++entry) {
      const Sum<T> value = widen(static_cast<const T*>(job.values)[entry]);
      matrix.for_each_entry(minor[entry], [&](Entry term) {
        reach(term.row);
        if constexpr (!kOnlyCounts) sums_[term.row] += value * static_cast<Sum<T>>(term.sign);
      });
    }
  }

  void move_into(LineSums& other) {
    drain([&](int64_t row, Sum<T> sum) {
      other.reach(row);
      other.sums_[row] += sum;
    });
  }

  // Leaves the sums at zero, ready for the next line.
  template <class Out>
  void write(const LineSink& sink, int64_t line) {
    const auto k = static_cast<int64_t>(sums_.size());
    const auto scale = static_cast<Sum<T>>(sink.scale);
    auto* values = static_cast<Out*>(sink.values);
    if (sink.mode == LineSink::Mode::kDense) {
      values += line * k;
      std::fill_n(values, k, Out{});
      return drain([&](int64_t row, Sum<T> sum) { values[row] = narrow<Out>(sum * scale); });
    }
    int64_t* starts = sink.starts + line * ceil_div(k, kSegmentRows);
    if (sink.mode == LineSink::Mode::kCount) {
      for (size_t word = 0; word < reached_.size(); ++word) {
        starts[word / (kSegmentRows / 64)] +=
            __builtin_popcountll(std::exchange(reached_[word], 0));
      }
      return;
    }
    int64_t entry = starts[0];
    drain([&](int64_t row, Sum<T> sum) {
      values[entry] = narrow<Out>(sum * scale);
      sink.rows.set(entry++, row);
    });
  }

 private:
  void reach(uint64_t row) { reached_[row / 64] |= uint64_t{1} << row % 64; }

  template <class Take>
  void drain(const Take& take) {
    for (size_t word = 0; word < reached_.size(); ++word) {
      for (uint64_t bits = std::exchange(reached_[word], 0); bits != 0; bits &= bits - 1) {
        const auto row = static_cast<int64_t>(64 * word + __builtin_ctzll(bits));
        take(row, std::exchange(sums_[row], 0));
      }
    }
  }

  std::vector<Sum<T>> sums_;
  std::vector<uint64_t> reached_;
};

template <class T, bool kOnlyCounts, class Form>
void project_lines_as(const SparseJob& job, const Form& matrix, const LineSink& sink,
                      const Threads& threads) {
  const Pattern& pattern = job.pattern;
  const int64_t size = job.chunk_size();
  std::vector<std::optional<LineSums<T>>> partials(pattern.entries / size);
  threads.run(pattern.entries / size, [&](int64_t chunk) {
    const int64_t begin = chunk * size;
    if (pattern.start(pattern.line_of(begin) + 1) < begin + size) return;
    partials[chunk].emplace(job.k).template add_entries<kOnlyCounts>(job, matrix, begin,
                                                                     begin + size);
  });

  // Tasks get equal shares of the work, which is in a line's terms and in its rows.
  const int64_t line_work = 1 + job.k / (sink.mode == LineSink::Mode::kDense ? 8 : 256) / job.c;
  const auto work_before = [&](int64_t line) { return pattern.start(line) + line * line_work; };
  const int64_t work = work_before(pattern.lines);
  const int64_t tasks =
      clamp(work / kGrain, 1, std::min(pattern.lines, int64_t{8} * threads.count));
  const auto first_line = [&](int64_t task) {
    return first_true(int64_t{0}, pattern.lines, [&](int64_t line) {
      return work_before(line) >= task * ceil_div(work, tasks);
    });
  };
  threads.run(tasks, [&](int64_t task) {
    LineSums<T> sums(job.k);
    for (int64_t line = first_line(task), end = first_line(task + 1); line < end; ++line) {
      Range entries = pattern.entries_of(line);
      if (const Range chunks = whole_chunks(entries, size); chunks.end > 0) {
        sums.template add_entries<kOnlyCounts>(job, matrix, entries.begin, chunks.begin * size);
        for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
          if (auto& partial = partials[chunk]) partial->move_into(sums);
        }
        entries.begin = chunks.end * size;
      }
      sums.template add_entries<kOnlyCounts>(job, matrix, entries.begin, entries.end);
      sink.unrounded ? sums.template write<Sum<T>>(sink, line) : sums.template write<T>(sink, line);
    }
  });
}

}  // namespace

bool is_well_formed(const Pattern& pattern, const Threads& threads) {
  constexpr int64_t kChunk = 4 * kGrain;
  std::atomic<bool> flawed{false};
  threads.run(ceil_div(pattern.checks(), kChunk), [&, pattern](int64_t chunk) {
    if (!pattern.is_sound(chunk * kChunk, (chunk + 1) * kChunk, 1)) flawed = true;
  });
  return !flawed;
}

void project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink,
                   const Threads& threads) {
  with_types(job, matrix, [&](auto element, const auto& form) {
    using T = decltype(element);
    if (sink.mode == LineSink::Mode::kCount) {
      project_lines_as<T, true>(job, form, sink, threads);
    } else {
      project_lines_as<T, false>(job, form, sink, threads);
    }
  });
}

void scatter_entries(const SparseJob& job, const Matrix& matrix, const ScatterSink& sink,
                     const Threads& threads) {
  const int64_t count = owners(job, sink.samples_are_lines);
  const int64_t share = ceil_div(count, clamp(job.pattern.entries / kGrain, 1, threads.count));
  // Adding +0 turns a term of -0 into +0, so that a sum that starts at -0 shows whether it was hit.
  const auto add = [sink](int64_t sample, int64_t row, double value) {
    sink.sums[sample * sink.sample_stride + row * sink.row_stride] += value + 0.0;
  };
  with_types(job, matrix, [&](auto element, const auto& form) {
    threads.run(ceil_div(count, share), [&](int64_t task) {
      const Range owned{task * share, (task + 1) * share};
      for_each_term<decltype(element)>(job, form, sink.samples_are_lines, owned, add);
    });
  });
}

}  // namespace sjlt::cpu
