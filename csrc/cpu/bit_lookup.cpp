// Exact products of 1-bit rows with queries, by tables. It needs AVX-512 with VBMI and VNNI.
//
// Four bits of a row choose one of 16 sums of a query's entries, which a table holds as three
// planes of bytes. The rows are transposed, so that a vector has the same word of 16 rows. One
// permutation then looks up 256 bits, where a multiplication would take 64.
#include "cpu/bit_lookup.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "cpu/simd.h"

namespace sjlt::cpu {

#ifdef __x86_64__
namespace {

#define SJLT_LOOKUP gnu::target("avx2,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx512vbmi")

constexpr int kLanes = 16;
constexpr int kPlanes = 3;
constexpr int kGroups = 4;  // of kLanes rows, which share each load of a table
constexpr int kBlockRows = kGroups * kLanes;
constexpr int kTaskRows = 16 * kBlockRows;
constexpr int kWindowSteps = 32;  // so that two windows of a block's rows stay in L2
// A step has a lookup for the low and for the high halves of the bytes of each word.
constexpr int kLookupsPerStep = 2 * kLanes;
// With fewer rows, making the tables takes longer than they save.
constexpr int kMinRows = 1024;
constexpr int64_t kMaxRowBytes = 1 << 21;    // so that no sum overflows int32
constexpr int64_t kMaxTableBytes = 1 << 23;  // at once, so that they stay in L3

using Words = Vector<int32_t, kLanes>;

struct alignas(64) Table {
  int8_t planes[kPlanes][4][16];  // for each byte of a word, and each value of its half
};
struct alignas(64) Indices {
  Words groups[kGroups];
};
struct alignas(64) Sums {
  Words planes[kGroups][kPlanes];
};

// Of one query and step. Returns false if three planes cannot hold them.
[[SJLT_LOOKUP]] bool make_tables(const CodeJob& job, int64_t query, int64_t step, Table* tables) {
  int32_t entries[8][kStepBytes] = {};
  for (int digit = 0; digit < job.digits_per_query; ++digit) {
    const int64_t vector = query * job.digits_per_query + digit;
    const int8_t* digits = job.digits + vector * job.vector_bytes() + step * 8 * kStepBytes;
    for (int phase = 0; phase < 8; ++phase) {
      for (int byte = 0; byte < kStepBytes; ++byte) {
        entries[phase][byte] += digits[phase * kStepBytes + byte] * (1 << 8 * digit);
      }
    }
  }
  const Words values{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words too_large{};
  for (int byte = 0; byte < kStepBytes; ++byte) {
    for (int half = 0; half < 2; ++half) {
      Words sums{};
      for (int bit = 0; bit < 4; ++bit)
        sums += -(values >> bit & 1) & entries[4 * half + bit][byte];
      too_large |= (kMaxOfThreeDigits - sums) | (kMaxOfThreeDigits + sums);
      const Words digits = (sums + kDigitBiases) ^ kDigitBiases;
      for (int plane = 0; plane < kPlanes; ++plane) {
        const auto bytes = __builtin_convertvector(digits >> 8 * plane, Vector<int8_t, kLanes>);
        memcpy(tables[byte / 4 * 2 + half].planes[plane][byte % 4], &bytes, sizeof bytes);
      }
    }
  }
  return _mm512_movepi32_mask(__m512i(too_large)) == 0;
}

// Four perfect shuffles transpose 16 × 16 words.
[[SJLT_LOOKUP, gnu::always_inline]] inline void transpose(__m512i (&words)[kLanes]) {
  const auto low = __m512i(Words{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23});
  const auto high = __m512i(Words(low) + 8);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512i mixed[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      mixed[i] = _mm512_permutex2var_epi32(words[i / 2], i % 2 == 0 ? low : high, words[i / 2 + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) words[i] = mixed[i];
  }
}

// Asks for a step's share of the next window of codes, in the order of memory.
class Prefetcher {
 public:
  Prefetcher() = default;  // asks for nothing
  Prefetcher(const CodeJob& job, int64_t first_row, int64_t step) : row_stride_(job.row_stride) {
    const int64_t window = step / kWindowSteps * kWindowSteps;
    const bool is_last = window + kWindowSteps >= job.steps();
    const int64_t first_byte = is_last ? 0 : (window + kWindowSteps) * kStepBytes;
    const int64_t row = first_row + (is_last ? kBlockRows : 0) + (step - window) * kRowsPerStep;
    if (row + kRowsPerStep >= job.rows) return;
    start_ = job.codes + row * job.row_stride + first_byte;
    bytes_ = std::min<int64_t>(int64_t{kWindowSteps} * kStepBytes, job.row_bytes - first_byte);
  }

  // It is called once for each lookup of the step.
  void ask_for_next_lines() {
    for (int line = 0; line < kRowsPerStep && bytes_ > 0; ++line) {
      __builtin_prefetch(start_ + done_, 0, 2);
      done_ += kStepBytes;
      if (done_ >= bytes_) {
        done_ = 0;
        start_ += row_stride_;
      }
    }
  }

 private:
  static constexpr int kRowsPerStep = kBlockRows / kWindowSteps;
  int64_t row_stride_ = 0;
  const uint8_t* start_ = nullptr;
  int64_t bytes_ = 0;
  int64_t done_ = 0;
};

// Of one step of a block's rows. Rows past the last are copies of it.
[[SJLT_LOOKUP]] void make_indices(const CodeJob& job, int64_t first_row, int64_t step,
                                  Indices* indices) {
  const int64_t bytes = std::min<int64_t>(kStepBytes, job.row_bytes - step * kStepBytes);
  const auto is_inside = static_cast<__mmask16>((1U << bytes / 4) - 1);
  const uint8_t* source = job.codes + first_row * job.row_stride + step * kStepBytes;
  const uint8_t* last = job.codes + (job.rows - 1) * job.row_stride + step * kStepBytes;
  const int64_t next_step = step + 1 < job.steps() ? kStepBytes : 0;
  for (int64_t group = 0; group < kGroups; ++group) {
    __m512i words[kLanes];
#pragma GCC unroll 16
    for (__m512i& row : words) {
      row = _mm512_maskz_loadu_epi32(is_inside, source);
      __builtin_prefetch(source + next_step);
      if (source != last) source += job.row_stride;
    }
    transpose(words);
#pragma GCC unroll 32
    for (int i = 0; i < kLookupsPerStep; ++i) {
      // Each byte of a word has its own quarter of the table.
      indices[i].groups[group] = (Words(words[i / 2]) >> i % 2 * 4 & 0x0f0f0f0f) | 0x30201000;
    }
  }
}

[[SJLT_LOOKUP]] void add_lookups(const Indices* indices, const Table* tables, Sums& totals,
                                 Prefetcher prefetcher) {
  const __m512i ones = _mm512_set1_epi8(1);
  Words sums[kGroups * kPlanes];
#pragma GCC unroll 12
  for (int i = 0; i < kGroups * kPlanes; ++i) sums[i] = totals.planes[i / kPlanes][i % kPlanes];
  for (int64_t lookup = 0; lookup < kLookupsPerStep; ++lookup) {
    prefetcher.ask_for_next_lines();
    __m512i planes[kPlanes];
#pragma GCC unroll 3
    for (int plane = 0; plane < kPlanes; ++plane) {
      planes[plane] = _mm512_load_si512(tables[lookup].planes[plane]);
    }
#pragma GCC unroll 4
    for (int group = 0; group < kGroups; ++group) {
      auto chosen = __m512i(indices[lookup].groups[group]);
      asm("" : "+v"(chosen));  // or GCC loads it again for each plane
#pragma GCC unroll 3
      for (int plane = 0; plane < kPlanes; ++plane) {
        const __m512i found = _mm512_maskz_permutexvar_epi8(~0ULL, chosen, planes[plane]);
        // With the intrinsic, GCC 12 copies each sum to another register and back.
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[group * kPlanes + plane]) : "v"(ones), "v"(found));
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kGroups * kPlanes; ++i) totals.planes[i / kPlanes][i % kPlanes] = sums[i];
}

// `tables` are (steps, queries, lookups), so that they are read in order.
[[SJLT_LOOKUP]] void look_up_rows(const CodeJob& job, const Table* tables, int64_t first_query,
                                  int64_t queries, int64_t first_row) {
  std::vector<Sums> totals(queries);
  Indices indices[kLookupsPerStep];
  for (int64_t step = 0; step < job.steps(); ++step) {
    make_indices(job, first_row, step, indices);
    Prefetcher prefetcher(job, first_row, step);
    for (Sums& sums : totals) {
      add_lookups(indices, tables, sums, prefetcher);
      tables += kLookupsPerStep;
      prefetcher = {};
    }
  }
  const int64_t rows = std::min<int64_t>(kBlockRows, job.rows - first_row);
  for (int64_t query = 0; query < queries; ++query) {
    double* out = job.out + (first_query + query) * job.rows + first_row;
    for (int64_t row = 0; row < rows; ++row) {
      const auto& planes = totals[query].planes[row / kLanes];
      const int64_t lane = row % kLanes;
      out[row] += planes[0][lane] + 256.0 * planes[1][lane] + 65536.0 * planes[2][lane];
    }
  }
}

bool suits_lookups(const CodeJob& job) {
  return job.bits == 1 && job.rows >= kMinRows && job.row_bytes <= kMaxRowBytes &&
         active_instruction_set() == 2 && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512vbmi");
}

}  // namespace

int64_t look_up_bit_products(const CodeJob& job, const Threads& threads) {
  if (!suits_lookups(job)) return 0;
  const int64_t tables_per_query = job.steps() * kLookupsPerStep;
  const int64_t max_queries = kMaxTableBytes / (tables_per_query * int64_t{sizeof(Table)});
  const int64_t passes = ceil_div(job.queries, std::max<int64_t>(max_queries, 1));
  const int64_t at_once = ceil_div(job.queries, passes);
  const std::unique_ptr<Table[]> tables(new Table[at_once * tables_per_query]);

  for (int64_t first = 0; first < job.queries; first += at_once) {
    const int64_t queries = std::min(at_once, job.queries - first);
    std::atomic<bool> do_all_fit{true};
    threads.run(job.steps(), [&](int64_t step) {
      for (int64_t query = 0; query < queries; ++query) {
        Table* own = &tables[(step * queries + query) * kLookupsPerStep];
        if (!make_tables(job, first + query, step, own)) do_all_fit = false;
      }
    });
    if (!do_all_fit) return first;
    threads.run(ceil_div(job.rows, kTaskRows), [&](int64_t task) {
      const int64_t last_row = std::min((task + 1) * kTaskRows, job.rows);
      for (int64_t row = task * kTaskRows; row < last_row; row += kBlockRows) {
        look_up_rows(job, tables.get(), first, queries, row);
      }
    });
  }
  return job.queries;
}
#else
int64_t look_up_bit_products(const CodeJob& /*job*/, const Threads& /*threads*/) { return 0; }
#endif

}  // namespace sjlt::cpu
