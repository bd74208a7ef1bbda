// Exact products of packed rows with many queries, for processors that multiply bytes slowly.
//
// Four bits of a row choose one of 16 lines of a table. A line holds what those bits add to the
// products of 16 queries, in int32. So one addition serves all of their digits.
#include "cpu/batch_lookup.h"

#include <algorithm>
#include <limits>
#include <memory>

#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

constexpr int kBatch = 16;     // queries
constexpr int kWordBits = 64;  // their tables fill half of L1, and their sum always fits int32
constexpr int kLookupsPerWord = kWordBits / 4;
constexpr int kWordsPerStep = 8 * kStepBytes / kWordBits;
constexpr int kMaxTaskRows = 2048;  // so that their words and sums stay in L2
// With fewer rows, making the tables takes longer than they save.
constexpr int kMinRows = 192;
// A batch takes as long as multiplying by this many vectors of digits, for each bit of a code.
constexpr int kVectorsPerBit = 16;
constexpr int kPortableVectorsPerBit = 4;

struct alignas(64) Line {
  int32_t lanes[kBatch];
};
constexpr int kLineShift = 6;
static_assert(sizeof(Line) == 1 << kLineShift);

// The products of some rows with one batch.
class Block {
 public:
  Block(const CodeJob& job, int64_t first_query, int64_t first_row, int64_t rows)
      : job_(job),
        first_query_(first_query),
        queries_(std::min<int64_t>(kBatch, job.queries - first_query)),
        first_row_(first_row),
        rows_(rows) {}

  template <class Isa>
  void add_products() {
    // The sums are emptied only when they could overflow, which most queries never bring about.
    int64_t bound = 0;
    for (int64_t step = 0; step < job_.steps(); ++step) {
      with_bits(job_.bits, [&](auto bits) { read_weights<decltype(bits)::value>(step); });
      read_words(step);
      for (int word = 0; word < kWordsPerStep; ++word) {
        const Line* weights = weights_ + int64_t{word} * kWordBits;
        const int64_t gain = largest_gain(weights);
        if (bound + gain > std::numeric_limits<int32_t>::max()) {
          empty_sums();
          bound = 0;
        }
        bound += gain;
        make_tables(weights);
        add_lookups<Isa>(words_[word]);
      }
    }
    empty_sums();
  }

 private:
  // What each bit of a step adds to each query's product.
  template <int kBits>
  void read_weights(int64_t step) {
    constexpr int kCodes = 8 / kBits * kStepBytes;
    for (int64_t lane = 0; lane < queries_; ++lane) {
      int32_t entries[kCodes];
      job_.read_entries(first_query_ + lane, step, entries);
      for (int byte = 0; byte < kStepBytes; ++byte) {
        for (int bit = 0; bit < 8; ++bit) {
          const int32_t entry = entries[bit / kBits * kStepBytes + byte];
          weights_[8 * byte + bit].lanes[lane] = entry * (1 << bit % kBits);
        }
      }
    }
  }

  void read_words(int64_t step) {
    const int64_t bytes = std::min<int64_t>(kStepBytes, job_.row_bytes - step * kStepBytes);
    const uint8_t* source = job_.codes + first_row_ * job_.row_stride + step * kStepBytes;
    for (int64_t row = 0; row < rows_; ++row, source += job_.row_stride) {
      for (int64_t word = 0; word < kWordsPerStep; ++word) {
        uint64_t codes = 0;
        if (8 * word < bytes) memcpy(&codes, source + 8 * word, sizeof codes);
        words_[word][row] = codes;
      }
    }
  }

  static int64_t largest_gain(const Line* weights) {
    Line sizes{};
    for (int bit = 0; bit < kWordBits; ++bit) {
      for (int lane = 0; lane < kBatch; ++lane) {
        sizes.lanes[lane] += std::abs(weights[bit].lanes[lane]);
      }
    }
    return *std::max_element(sizes.lanes, sizes.lanes + kBatch);
  }

  // The first line of each table stays zero.
  void make_tables(const Line* weights) {
    for (int lookup = 0; lookup < kLookupsPerWord; ++lookup) {
      Line* table = tables_[lookup];
      for (int bit = 0; bit < 4; ++bit) {
        const Line weight = weights[4 * lookup + bit];
        for (int lower = 0; lower < 1 << bit; ++lower) {
          Line line = table[lower];
          for (int lane = 0; lane < kBatch; ++lane) line.lanes[lane] += weight.lanes[lane];
          table[(1 << bit) + lower] = line;
        }
      }
    }
  }

  // tables_[lookup][word >> 4 * lookup & 15], in one shift, one mask and one addition.
  const char* chosen_line(uint64_t word, int lookup) const {
    const int shift = 4 * lookup - kLineShift;
    const uint64_t offset = (shift < 0 ? word << -shift : word >> shift) & (15 << kLineShift);
    const char* in_first_table = reinterpret_cast<const char*>(tables_) + offset;
    // Otherwise GCC works out all the addresses first, and keeps them on the stack.
    asm volatile("" : "+r"(in_first_table) : : "memory");
    return in_first_table + lookup * sizeof tables_[0];
  }

  template <class Isa>
  void add_lookups(const uint64_t* words) {
    constexpr int kLanes = Isa::kBytes / 4;
    constexpr int kParts = kBatch / kLanes;
    using Part [[gnu::may_alias]] = Vector<int32_t, kLanes>;
    for (int64_t row = 0; row < rows_; ++row) {
      Part* stored = reinterpret_cast<Part*>(sums_[row].lanes);
      Part sums[kParts];
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) sums[part] = stored[part];
      const uint64_t word = words[row];
#pragma GCC unroll 16
      for (int lookup = 0; lookup < kLookupsPerWord; ++lookup) {
        const auto* line = reinterpret_cast<const Part*>(chosen_line(word, lookup));
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part) sums[part] += line[part];
      }
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) stored[part] = sums[part];
    }
  }

  void empty_sums() {
    for (int64_t lane = 0; lane < queries_; ++lane) {
      double* out = job_.out + (first_query_ + lane) * job_.rows + first_row_;
      for (int64_t row = 0; row < rows_; ++row) out[row] += sums_[row].lanes[lane];
    }
    std::fill_n(sums_, rows_, Line{});
  }

  Line weights_[8 * kStepBytes] = {};
  Line tables_[kLookupsPerWord][16] = {};
  Line sums_[kMaxTaskRows] = {};
  uint64_t words_[kWordsPerStep][kMaxTaskRows + 8];  // spaced, so that they share no set of L1
  const CodeJob& job_;
  int64_t first_query_;
  int64_t queries_;
  int64_t first_row_;
  int64_t rows_;
};

}  // namespace

int64_t look_up_batch_products(const CodeJob& job, const RowVisitor& visitor,
                               const Threads& threads) {
  const int64_t per_bit = active_instruction_set() == 0 ? kPortableVectorsPerBit : kVectorsPerBit;
  const int64_t min_queries = ceil_div(per_bit * job.bits, job.digits_per_query);
  if (job.rows < kMinRows || min_queries > kBatch) return 0;
  const int64_t batches = job.queries / kBatch + (job.queries % kBatch >= min_queries ? 1 : 0);
  if (batches == 0) return 0;

  const int64_t wanted = round_up(ceil_div(job.rows, kMaxTaskRows), threads.count);
  const int64_t blocks = std::min(wanted, job.rows / kMinRows);
  threads.run(blocks * batches, [&](int64_t task) {
    const int64_t first_row = task / batches * job.rows / blocks;
    const int64_t last_row = (task / batches + 1) * job.rows / blocks;
    const int64_t first_query = task % batches * kBatch;
    const auto block = std::make_unique<Block>(job, first_query, first_row, last_row - first_row);
    with_simd([&](auto isa) { block->add_products<decltype(isa)>(); });
    if (first_query == 0 && visitor.visit) visitor.visit(first_row, last_row);
  });
  return std::min(batches * kBatch, job.queries);
}

}  // namespace sjlt::cpu
