// The projection of sparse input to a CSR result, from any layout and along either dimension.
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/terms.h"

namespace sjlt::cpu {
namespace {

// Up to this many cells for each term, summing in a dense array is quicker than sorting the terms.
constexpr double kMaxCellsPerTerm = 4;
// The same within one line, where a bit stands for each cell and the array is used again.
constexpr int64_t kMaxBitsPerTerm = 2048;
constexpr int64_t kMaxLineCells = 1 << 20;

struct Term {
  int64_t position;  // along a line of the result
  double value;
};

// Sorts the terms of one line at a time, and adds those that share a position.
class LineMerger {
 public:
  explicit LineMerger(int64_t width) : width_(width) {}

  // Returns the number of sums, which replace the first terms.
  int64_t merge(Term* terms, int64_t count) {
    const auto precedes = [](const Term& a, const Term& b) { return a.position < b.position; };
    if (!std::is_sorted(terms, terms + count, precedes)) {
      if (width_ <= std::min(kMaxLineCells, kMaxBitsPerTerm * count)) {
        return merge_in_cells(terms, count);
      }
      std::stable_sort(terms, terms + count, precedes);
    }
    int64_t sums = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (sums > 0 && terms[sums - 1].position == terms[i].position) {
        terms[sums - 1].value += terms[i].value;
      } else {
        terms[sums++] = terms[i];
      }
    }
    return sums;
  }

 private:
  int64_t merge_in_cells(Term* terms, int64_t count) {
    cells_.resize(width_);
    reached_.resize(ceil_div(width_, 64));
    for (int64_t i = 0; i < count; ++i) {
      const auto position = static_cast<uint64_t>(terms[i].position);
      cells_[position] += terms[i].value;
      reached_[position / 64] |= uint64_t{1} << position % 64;
    }
    int64_t sums = 0;
    for (size_t word = 0; word < reached_.size(); ++word) {
      for (uint64_t bits = std::exchange(reached_[word], 0); bits != 0; bits &= bits - 1) {
        const auto position = static_cast<int64_t>(64 * word + __builtin_ctzll(bits));
        terms[sums++] = {position, std::exchange(cells_[position], 0)};
      }
    }
    return sums;
  }

  int64_t width_;
  std::vector<double> cells_;
  std::vector<uint64_t> reached_;
};

class CsrProjection {
 public:
  CsrProjection(const SparseJob& job, const Matrix& matrix, const CsrSink& sink,
                const Threads& threads)
      : job_(job), matrix_(matrix), sink_(sink), threads_(threads) {}

  void run() const {
    const double cells = static_cast<double>(sink_.height) * static_cast<double>(sink_.width);
    cells <= kMaxCellsPerTerm* static_cast<double>(terms()) ? sum_in_cells() : sort_terms();
  }

 private:
  int64_t terms() const { return job_.pattern.entries * job_.c; }

  // Cells start at -0. No term is -0, and terms that cancel leave +0, so only unreached cells stay.
  void sum_in_cells() const {
    const int64_t width = sink_.width;
    auto* cells = static_cast<double*>(sink_.scratch(sink_.height * width * sizeof(double)));
    const auto is_reached = [](double cell) {
      uint64_t bits = 0;
      std::memcpy(&bits, &cell, sizeof bits);
      return bits != uint64_t{1} << 63;
    };
    share_lines([&](Range lines) {
      std::fill(cells + lines.begin * width, cells + lines.end * width, -0.0);
    });
    scatter_entries(job_, matrix_,
                    {sink_.samples_are_lines, sink_.samples_first ? width : 1,
                     sink_.samples_first ? 1 : width, cells},
                    threads_);
    share_lines([&](Range lines) {
      for (int64_t line = lines.begin; line < lines.end; ++line) {
        sink_.starts[line + 1] =
            std::count_if(cells + line * width, cells + (line + 1) * width, is_reached);
      }
    });
    write_lines([&](int64_t line, Range entries, const auto& write) {
      const double* sums = cells + line * width;
      // An unreached cell is written too, and then overwritten, which saves a branch.
      for (int64_t position = 0, entry = entries.begin; entry < entries.end; ++position) {
        write(entry, Term{position, sums[position]});
        entry += is_reached(sums[position]);
      }
    });
  }

  // A counting sort by line, and then a sort of each line.
  void sort_terms() const {
    // Each line's first term, one place late until the second walk has moved it along.
    std::vector<int64_t> firsts(sink_.height + 2);
    int64_t* first = firsts.data();
    walk([first](int64_t line, Term /*term*/) { ++first[line + 2]; });
    std::partial_sum(firsts.begin(), firsts.end(), first);
    auto* sorted = static_cast<Term*>(sink_.scratch(terms() * sizeof(Term)));
    walk([first, sorted](int64_t line, Term term) { sorted[first[line + 1]++] = term; });
    share_lines([&](Range lines) {
      LineMerger merger(sink_.width);
      for (int64_t line = lines.begin; line < lines.end; ++line) {
        sink_.starts[line + 1] = merger.merge(sorted + first[line], first[line + 1] - first[line]);
      }
    });
    write_lines([&](int64_t line, Range entries, const auto& write) {
      const Term* sums = sorted + first[line];
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) write(entry, *sums++);
    });
  }

  // Calls take(line of the result, term) for all terms.
  template <class Take>
  void walk(const Take& take) const {
    const bool samples_first = sink_.samples_first;
    const auto place = [take, samples_first](int64_t sample, int64_t row, double value) {
      take(samples_first ? sample : row, Term{samples_first ? row : sample, value});
    };
    const Range all{0, owners(job_, sink_.samples_are_lines)};
    with_types(job_, matrix_, [&](auto element, const auto& form) {
      for_each_term<decltype(element)>(job_, form, sink_.samples_are_lines, all, place);
    });
  }

  void share_lines(const std::function<void(Range)>& body) const {
    const int64_t most = threads_.count == 1 ? 1 : int64_t{4} * threads_.count;
    const int64_t share = ceil_div(sink_.height, clamp(terms() / kGrain, 1, most));
    threads_.run(ceil_div(sink_.height, share), [&](int64_t task) {
      body({task * share, std::min(sink_.height, (task + 1) * share)});
    });
  }

  // `starts` holds the size of each line so far. This calls fill(line, its entries, write).
  template <class Fill>
  void write_lines(const Fill& fill) const {
    int64_t* starts = sink_.starts;
    starts[0] = 0;
    std::partial_sum(starts, starts + sink_.height + 1, starts);
    const CsrEntries result = sink_.allocate(starts[sink_.height]);
    const double scale = 1 / std::sqrt(static_cast<double>(job_.c));
    with_dtype(result.dtype, [&](auto element) {
      using Out = decltype(element);
      share_lines([&](Range lines) {
        const auto write = [result, scale](int64_t entry, Term sum) {
          result.positions.set(entry, sum.position);
          static_cast<Out*>(result.values)[entry] =
              narrow<Out>(static_cast<Sum<Out>>(sum.value * scale));
        };
        for (int64_t line = lines.begin; line < lines.end; ++line) {
          fill(line, Range{starts[line], starts[line + 1]}, write);
        }
      });
    });
  }

  const SparseJob& job_;
  const Matrix& matrix_;
  const CsrSink& sink_;
  const Threads& threads_;
};

}  // namespace

void project_to_csr(const SparseJob& job, const Matrix& matrix, const CsrSink& sink,
                    const Threads& threads) {
  CsrProjection(job, matrix, sink, threads).run();
}

}  // namespace sjlt::cpu
