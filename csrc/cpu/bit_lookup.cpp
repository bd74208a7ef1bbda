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
// Tasks are long, as nothing prefetches the first block of each.
constexpr int kMinTaskRows = 16 * kBlockRows;
constexpr int kTasksPerThread = 8;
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
  int32_t entries[8 * kStepBytes];
  job.read_entries(query, step, entries);
  const Words values{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words too_large{};
  for (int byte = 0; byte < kStepBytes; ++byte) {
    for (int half = 0; half < 2; ++half) {
      Words sums{};
      for (int bit = 0; bit < 4; ++bit)
        sums += -(values >> bit & 1) & entries[(4 * half + bit) * kStepBytes + byte];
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

// Of 16 × 16 words. More units can shuffle within 128 bits than across them.
[[SJLT_LOOKUP, gnu::always_inline]] inline void transpose(Words (&words)[kLanes]) {
  constexpr __mmask16 kAll = Avx512::kAll;
  __m512i pairs[kLanes];
  __m512i fours[kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm512_maskz_unpacklo_epi32(kAll, __m512i(words[i]), __m512i(words[i + 1]));
    pairs[i + 1] = _mm512_maskz_unpackhi_epi32(kAll, __m512i(words[i]), __m512i(words[i + 1]));
  }
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm512_maskz_unpacklo_epi64(0xff, pairs[first], pairs[first + 2]);
    fours[i + 1] = _mm512_maskz_unpackhi_epi64(0xff, pairs[first], pairs[first + 2]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const __m512i even_of_first = _mm512_maskz_shuffle_i32x4(kAll, fours[i], fours[i + 4], 0x88);
    const __m512i odd_of_first = _mm512_maskz_shuffle_i32x4(kAll, fours[i], fours[i + 4], 0xdd);
    const __m512i even = _mm512_maskz_shuffle_i32x4(kAll, fours[i + 8], fours[i + 12], 0x88);
    const __m512i odd = _mm512_maskz_shuffle_i32x4(kAll, fours[i + 8], fours[i + 12], 0xdd);
    words[i] = Words(_mm512_maskz_shuffle_i32x4(kAll, even_of_first, even, 0x88));
    words[i + 4] = Words(_mm512_maskz_shuffle_i32x4(kAll, odd_of_first, odd, 0x88));
    words[i + 8] = Words(_mm512_maskz_shuffle_i32x4(kAll, even_of_first, even, 0xdd));
    words[i + 12] = Words(_mm512_maskz_shuffle_i32x4(kAll, odd_of_first, odd, 0xdd));
  }
}

// Memory to ask for, a little at a time. A processor drops the prefetches that come in a burst.
struct Stretch {
  static constexpr int kParts = 2 * kLookupsPerStep;
  const uint8_t* next;
  int64_t spacing;

  void ask_for_part() {
    asm volatile("prefetcht1 (%0)" : : "r"(next));  // GCC would gather the builtins into bursts
    next += spacing;
  }
};

// While a block's rows go through one window of steps, each step asks for two stretches of the
// next window, in the order of memory.
class Prefetcher {
 public:
  Prefetcher(const CodeJob& job, int64_t lead_bytes, int64_t first_row)
      : job_(job),
        lead_bytes_(lead_bytes),
        block_(job.codes + first_row * job.row_stride),
        next_block_(job.codes +
                    std::min(first_row + kBlockRows, job.rows - kBlockRows) * job.row_stride -
                    lead_bytes),
        share_of_block_(kBlockRows * job.row_stride / (2 * job.steps())) {}

  Stretch stretch(int64_t step, int64_t half) const {
    const int64_t index = 2 * (step % kWindowSteps) + half;
    if (job_.steps() <= kWindowSteps) {
      return {next_block_ + index * share_of_block_, share_of_block_ / Stretch::kParts};
    }
    const int64_t first_byte = (step / kWindowSteps + 1) * kWindowBytes;
    if (first_byte >= job_.row_bytes) {
      return {next_block_ + index * job_.row_stride,
              (lead_bytes_ + kWindowBytes) / Stretch::kParts};
    }
    const int64_t bytes = std::min(kWindowBytes, job_.row_bytes - first_byte);
    return {block_ + index * job_.row_stride + first_byte, bytes / Stretch::kParts};
  }

 private:
  static_assert(kBlockRows == 2 * kWindowSteps, "a stretch of a long row is one row's window");
  static constexpr int64_t kWindowBytes = int64_t{kWindowSteps} * kStepBytes;
  const CodeJob& job_;
  int64_t lead_bytes_;
  const uint8_t* block_;
  const uint8_t* next_block_;
  int64_t share_of_block_;
};

// One step of kLanes rows, transposed.
[[SJLT_LOOKUP, gnu::always_inline]] inline void load_words(const CodeJob& job, int64_t first_row,
                                                           int64_t step, Words (&words)[kLanes]) {
  const int64_t bytes = std::min<int64_t>(kStepBytes, job.row_bytes - step * kStepBytes);
  const auto is_inside = static_cast<__mmask16>((1U << bytes / 4) - 1);
  const uint8_t* source = job.codes + first_row * job.row_stride + step * kStepBytes;
  // A step may lie across two lines, and the first of the next step's is then here already.
  const int64_t ahead = step + 2 < job.steps() ? 2 * kStepBytes - 1 : 0;
#pragma GCC unroll 16
  for (Words& row : words) {
    row = Words(_mm512_maskz_loadu_epi32(is_inside, source));
    __builtin_prefetch(source + ahead);
    source += job.row_stride;
    asm("" : "+r"(source));  // or GCC keeps 16 addresses on the stack
  }
  transpose(words);
}

// Each byte of a word has its own quarter of the table.
[[SJLT_LOOKUP, gnu::always_inline]] inline Words index_of(const Words (&words)[kLanes],
                                                          int lookup) {
  return (words[lookup / 2] >> lookup % 2 * 4 & 0x0f0f0f0f) | 0x30201000;
}

[[SJLT_LOOKUP, gnu::always_inline]] inline Words plus_lookup(Words sums, __m512i indices,
                                                             __m512i plane) {
  const __m512i found = _mm512_maskz_permutexvar_epi8(~0ULL, indices, plane);
  // With the intrinsic, GCC 12 copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(_mm512_set1_epi8(1)), "v"(found));
  return sums;
}

[[SJLT_LOOKUP]] void make_indices(const CodeJob& job, int64_t first_row, int64_t step,
                                  Indices* indices) {
  for (int64_t group = 0; group < kGroups; ++group) {
    Words words[kLanes];
    load_words(job, first_row + group * kLanes, step, words);
#pragma GCC unroll 32
    for (int i = 0; i < kLookupsPerStep; ++i) indices[i].groups[group] = index_of(words, i);
  }
}

// With one query, the indices need never leave the registers. `tables` are those of the step.
[[SJLT_LOOKUP]] void look_up_step(const CodeJob& job, int64_t first_row, int64_t step,
                                  const Table* tables, Sums& totals, const Prefetcher& prefetcher) {
  Stretch stretch{};
  for (int64_t group = 0; group < kGroups; ++group) {
    if (group % 2 == 0) stretch = prefetcher.stretch(step, group / 2);
    Words words[kLanes];
    load_words(job, first_row + group * kLanes, step, words);
    asm volatile("" : "+r"(tables));  // or GCC first copies them all to the stack
    const Table* later = tables + kLookupsPerStep + group * (kLookupsPerStep / kGroups);
    Words sums[2][kPlanes] = {};  // two, as each addition waits for the one before
#pragma GCC unroll 32
    for (int i = 0; i < kLookupsPerStep; ++i) {
      stretch.ask_for_part();
      if (i % kGroups < kPlanes) {
        asm volatile("prefetcht0 %0" : : "m"(later[i / kGroups].planes[i % kGroups][0][0]));
      }
      const auto indices = __m512i(index_of(words, i));
#pragma GCC unroll 3
      for (int plane = 0; plane < kPlanes; ++plane) {
        Words& sum = sums[i % 2][plane];
        sum = plus_lookup(sum, indices, _mm512_load_si512(tables[i].planes[plane]));
      }
    }
    for (int plane = 0; plane < kPlanes; ++plane) {
      totals.planes[group][plane] += sums[0][plane] + sums[1][plane];
    }
  }
}

[[SJLT_LOOKUP]] void add_lookups(const Indices* indices, const Table* tables, Sums& totals,
                                 Stretch stretch) {
  Words sums[kGroups * kPlanes];
#pragma GCC unroll 12
  for (int i = 0; i < kGroups * kPlanes; ++i) sums[i] = totals.planes[i / kPlanes][i % kPlanes];
  for (int64_t lookup = 0; lookup < kLookupsPerStep; ++lookup) {
    if (stretch.next != nullptr) {
      stretch.ask_for_part();
      stretch.ask_for_part();
    }
    __m512i planes[kPlanes];
#pragma GCC unroll 3
    for (int plane = 0; plane < kPlanes; ++plane) {
      planes[plane] = _mm512_load_si512(tables[lookup].planes[plane]);
      __builtin_prefetch(tables[lookup + kLookupsPerStep].planes[plane]);
    }
#pragma GCC unroll 4
    for (int group = 0; group < kGroups; ++group) {
      auto chosen = __m512i(indices[lookup].groups[group]);
      asm("" : "+v"(chosen));  // or GCC loads it again for each plane
#pragma GCC unroll 3
      for (int plane = 0; plane < kPlanes; ++plane) {
        Words& sum = sums[group * kPlanes + plane];
        sum = plus_lookup(sum, chosen, planes[plane]);
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kGroups * kPlanes; ++i) totals.planes[i / kPlanes][i % kPlanes] = sums[i];
}

// `tables` are (steps, queries, lookups), so that they are read in order.
[[SJLT_LOOKUP]] void look_up_rows(const CodeJob& job, const RowVisitor& visitor,
                                  const Table* tables, int64_t first_query, int64_t queries,
                                  int64_t first_row) {
  std::vector<Sums> totals(queries);
  Indices indices[kLookupsPerStep];
  // The last block overlaps the one before, so that it is whole.
  const int64_t block_row = std::min(first_row, job.rows - kBlockRows);
  const int64_t last_row = block_row + kBlockRows;
  const Prefetcher prefetcher(job, visitor.lead_bytes, block_row);
  // The visits are spread over the first window, so that the memory is kept busy.
  const int64_t rows_per_visit = ceil_div(kBlockRows, std::min<int64_t>(job.steps(), kWindowSteps));
  int64_t visited = first_query == 0 && visitor.visit ? first_row : last_row;
  for (int64_t step = 0; step < job.steps(); ++step) {
    const Table* own = tables + step * queries * kLookupsPerStep;
    if (queries == 1) {
      look_up_step(job, block_row, step, own, totals[0], prefetcher);
    } else {
      make_indices(job, block_row, step, indices);
      for (int64_t query = 0; query < queries; ++query) {
        const Stretch stretch = query < 2 ? prefetcher.stretch(step, query) : Stretch{};
        add_lookups(indices, own + query * kLookupsPerStep, totals[query], stretch);
      }
    }
    if (visited < last_row) {
      visitor.visit(visited, std::min(visited + rows_per_visit, last_row));
      visited += rows_per_visit;
    }
  }
  for (int64_t query = 0; query < queries; ++query) {
    double* out = job.out + (first_query + query) * job.rows + block_row;
    for (int64_t row = first_row - block_row; row < kBlockRows; ++row) {
      const auto& planes = totals[query].planes[row / kLanes];
      const int64_t lane = row % kLanes;
      out[row] += planes[0][lane] + 256.0 * planes[1][lane] + 65536.0 * planes[2][lane];
    }
  }
}

bool suits_lookups(const CodeJob& job) {
  return job.bits == 1 && job.rows >= kMinRows && job.row_bytes <= kMaxRowBytes && uses_vnni() &&
         __builtin_cpu_supports("avx512vbmi");
}

}  // namespace

int64_t look_up_bit_products(const CodeJob& job, const RowVisitor& visitor,
                             const Threads& threads) {
  if (!suits_lookups(job)) return 0;
  const int64_t tables_per_query = job.steps() * kLookupsPerStep;
  const int64_t max_queries = kMaxTableBytes / (tables_per_query * int64_t{sizeof(Table)});
  const int64_t passes = ceil_div(job.queries, std::max<int64_t>(max_queries, 1));
  const int64_t at_once = ceil_div(job.queries, passes);
  // The last step's worth is only ever prefetched.
  const std::unique_ptr<Table[]> tables(new Table[at_once * tables_per_query + kLookupsPerStep]);

  const int64_t share = ceil_div(job.rows, int64_t{kTasksPerThread} * threads.count);
  const int64_t task_rows = std::max<int64_t>(kMinTaskRows, round_up(share, kBlockRows));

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
    threads.run(ceil_div(job.rows, task_rows), [&](int64_t task) {
      const int64_t last_row = std::min((task + 1) * task_rows, job.rows);
      for (int64_t row = task * task_rows; row < last_row; row += kBlockRows) {
        look_up_rows(job, visitor, tables.get(), first, queries, row);
      }
    });
  }
  return job.queries;
}
#else
int64_t look_up_bit_products(const CodeJob& /*job*/, const RowVisitor& /*visitor*/,
                             const Threads& /*threads*/) {
  return 0;
}
#endif

}  // namespace sjlt::cpu
