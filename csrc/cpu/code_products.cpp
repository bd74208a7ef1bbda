// Exact products of packed rows with queries in int8 digits.
//
// A tile of a few rows and vectors keeps its sums in registers, so that the vectors share the
// shifts and masks of a row, and the rows share the loads of a vector.
#include <algorithm>
#include <array>

#include "cpu/batch_lookup.h"
#include "cpu/bit_lookup.h"
#include "cpu/packed_products.h"
#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

constexpr int kTaskRows = 96;
// So that a task's codes and a tile's digits stay in L2, and no sum overflows int32.
constexpr int kStepsPerChunk = 32;

// Each of these multiplies unsigned bytes by signed ones, and adds neighbouring products to one
// lane of `Sums`. The tile's shape suits the number of registers.
struct PortableBytes : Portable {
  static constexpr int kRows = 2;
  static constexpr int kVectors = 3;
  using Words = Vector<uint16_t, kBytes / 2>;
  using Sums = Vector<int16_t, kBytes / 2>;

  static void add_products(Sums& sums, const Words& codes, const Words& digits) {
    const Sums even_digits = Sums(digits << 8) >> 8;
    const Sums odd_digits = Sums(digits) >> 8;
    sums += Sums(codes & 0xff) * even_digits + Sums(codes >> 8) * odd_digits;
  }
};

#ifdef __x86_64__
struct Avx2Bytes : Avx2 {
  static constexpr int kRows = 3;
  static constexpr int kVectors = 3;
  using Words = Vector<uint16_t, kBytes / 2>;
  using Sums = Vector<int16_t, kBytes / 2>;

  [[SJLT_AVX2]] static void add_products(Sums& sums, const Words& codes, const Words& digits) {
    Sums added = sums + Sums(_mm256_maddubs_epi16(__m256i(codes), __m256i(digits)));
    asm("" : "+x"(added));  // or GCC reorders the additions, and keeps their terms on the stack
    sums = added;
  }
};

#define SJLT_VNNI gnu::target("avx2,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")

struct VnniBytes {
  static constexpr int kBytes = 64;
  static constexpr int kRows = 4;
  static constexpr int kVectors = 6;
  using Words = Vector<uint16_t, kBytes / 2>;
  using Sums = Vector<int32_t, kBytes / 4>;

  [[SJLT_VNNI]] static void add_products(Sums& sums, const Words& codes, const Words& digits) {
    // With the intrinsic, GCC 12 copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(digits));
  }
  template <class Kernel>
  [[SJLT_VNNI, gnu::flatten]] static void run(const Kernel& kernel) {
    kernel(VnniBytes{});
  }
};
#endif

template <class Isa>
using TileRows = std::array<const uint8_t*, Isa::kRows>;

template <class Isa>
using Totals = Vector<int32_t, Isa::kBytes / 4>;

// Takes one vector's worth of each row, from `byte` on. `digits` are those of the first vector.
template <class Isa, int kBits, int kVectors>
void add_phases(typename Isa::Sums (&sums)[Isa::kRows][kVectors], const TileRows<Isa>& rows,
                int64_t byte, const int8_t* digits, int64_t vector_bytes) {
  using Words = typename Isa::Words;
  constexpr uint16_t kMask = ((1 << kBits) - 1) * 0x0101;
#pragma GCC unroll 8
  for (int phase = 0; phase < 8 / kBits; ++phase) {
    Words codes[Isa::kRows];
#pragma GCC unroll 8
    for (int row = 0; row < Isa::kRows; ++row) {
      Words loaded;
      memcpy(&loaded, rows[row] + byte, sizeof loaded);
      codes[row] = loaded >> (phase * kBits) & kMask;
    }
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) {
      Words own;
      memcpy(&own, digits + vector * vector_bytes + int64_t{phase} * kStepBytes, sizeof own);
#pragma GCC unroll 8
      for (int row = 0; row < Isa::kRows; ++row) {
        Isa::add_products(sums[row][vector], codes[row], own);
      }
    }
  }
}

// Meanwhile it asks for the rows that are `ahead` bytes further on.
template <class Isa, int kBits, int kVectors>
void multiply_tile(const TileRows<Isa>& rows, int64_t ahead, const int8_t* digits,
                   int64_t vector_bytes, int64_t steps, int32_t (&out)[Isa::kRows][kVectors]) {
  constexpr int kSums = Isa::kRows * kVectors;
  const auto add_bytes = [&](auto& sums, int64_t first, int64_t last) {
    for (int64_t byte = first; byte < last; byte += Isa::kBytes) {
      const int64_t in_step = byte % kStepBytes;
      const int8_t* own = digits + (byte - in_step) * (8 / kBits) + in_step;
      for (const uint8_t* row : rows) __builtin_prefetch(row + byte + ahead);
      add_phases<Isa, kBits>(sums, rows, byte, own, vector_bytes);
    }
  };
  const int64_t bytes = steps * kStepBytes;
  Totals<Isa> totals[Isa::kRows][kVectors] = {};
  if constexpr (std::is_same_v<typename Isa::Sums, Totals<Isa>>) {
    add_bytes(totals, 0, bytes);
  } else {
    // Sums in int16 are widened just before they could overflow.
    constexpr int kMaxGain = 2 * (8 / kBits) * ((1 << kBits) - 1) * 128;
    constexpr int kSpanBytes = (1 << 15) / kMaxGain * Isa::kBytes;
    for (int64_t first = 0; first < bytes; first += kSpanBytes) {
      typename Isa::Sums sums[Isa::kRows][kVectors] = {};
      add_bytes(sums, first, std::min(first + kSpanBytes, bytes));
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) {
        const auto pairs = Vector<uint32_t, Isa::kBytes / 4>(sums[i / kVectors][i % kVectors]);
        totals[i / kVectors][i % kVectors] +=
            (Totals<Isa>(pairs << 16) >> 16) + (Totals<Isa>(pairs) >> 16);
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) {
    const Totals<Isa> lanes = totals[i / kVectors][i % kVectors];
    out[i / kVectors][i % kVectors] = sum_of_lanes<int32_t, Isa::kBytes / 4>(lanes);
  }
}

// Some rows and some of their bytes, from the start of a step on.
struct Chunk {
  const uint8_t* codes;
  int64_t row_stride;
  int64_t first_row;
  int64_t rows;
  int64_t first_step;
  int64_t steps;
};

template <class Isa, int kBits, int kVectors>
void multiply_vectors(const CodeJob& job, const Chunk& chunk, int64_t first_vector) {
  const int8_t* digits =
      job.digits + first_vector * job.vector_bytes() + chunk.first_step * kStepBytes * (8 / kBits);
  double* outs[kVectors];
  double weights[kVectors];
  for (int i = 0; i < kVectors; ++i) {
    const int64_t vector = first_vector + i;
    outs[i] = job.out + vector / job.digits_per_query * job.rows + chunk.first_row;
    weights[i] = 1 << 8 * (vector % job.digits_per_query);
  }
  for (int64_t first = 0; first < chunk.rows; first += Isa::kRows) {
    const int64_t count = std::min<int64_t>(Isa::kRows, chunk.rows - first);
    TileRows<Isa> rows;
    for (int row = 0; row < Isa::kRows; ++row) {
      rows[row] = chunk.codes + (first + std::min<int64_t>(row, count - 1)) * chunk.row_stride;
    }
    const bool has_later_rows = chunk.first_row + first + 3 * int64_t{Isa::kRows} <= job.rows;
    const int64_t ahead = has_later_rows ? chunk.row_stride * 2 * Isa::kRows : 0;
    int32_t sums[Isa::kRows][kVectors];
    multiply_tile<Isa, kBits>(rows, ahead, digits, job.vector_bytes(), chunk.steps, sums);
    for (int i = 0; i < kVectors; ++i) {
      for (int row = 0; row < count; ++row) outs[i][first + row] += weights[i] * sums[row][i];
    }
  }
}

// Takes the widest tiles first, and narrower ones for the vectors that remain.
template <class Isa, int kBits, int kVectors = Isa::kVectors>
void multiply_chunk(const CodeJob& job, const Chunk& chunk, int64_t vector = 0) {
  for (; vector + kVectors <= job.vectors(); vector += kVectors) {
    multiply_vectors<Isa, kBits, kVectors>(job, chunk, vector);
  }
  if constexpr (kVectors > 1) {
    multiply_chunk<Isa, kBits, std::min(kVectors - 1, 3)>(job, chunk, vector);
  }
}

template <int kBits>
void multiply_with_best_instructions(const CodeJob& job, const Chunk& chunk) {
#ifdef __x86_64__
  if (uses_vnni()) {
    return VnniBytes::run([&](auto /*isa*/) { multiply_chunk<VnniBytes, kBits>(job, chunk); });
  }
  if (active_instruction_set() >= 1) {
    return Avx2::run([&](auto /*isa*/) { multiply_chunk<Avx2Bytes, kBits>(job, chunk); });
  }
#endif
  Portable::run([&](auto /*isa*/) { multiply_chunk<PortableBytes, kBits>(job, chunk); });
}

void multiply_rows(const CodeJob& job, int64_t first_row, int64_t rows) {
  const auto multiply = [&](const Chunk& chunk) {
    with_bits(job.bits, [&](auto bits) {
      multiply_with_best_instructions<decltype(bits)::value>(job, chunk);
    });
  };
  const uint8_t* codes = job.codes + first_row * job.row_stride;
  const int64_t whole_steps = job.row_bytes / kStepBytes;
  for (int64_t step = 0; step < whole_steps; step += kStepsPerChunk) {
    const int64_t steps = std::min<int64_t>(kStepsPerChunk, whole_steps - step);
    multiply({codes + step * kStepBytes, job.row_stride, first_row, rows, step, steps});
  }
  // A last step that is cut short is copied, so that no load goes past a row's end.
  if (const int64_t rest = job.row_bytes % kStepBytes; rest > 0) {
    std::array<uint8_t, size_t{kTaskRows} * kStepBytes> padded{};
    for (int64_t row = 0; row < rows; ++row) {
      const uint8_t* source = codes + row * job.row_stride + whole_steps * kStepBytes;
      memcpy(&padded[row * kStepBytes], source, rest);
    }
    multiply({padded.data(), kStepBytes, first_row, rows, whole_steps, 1});
  }
}

}  // namespace

void code_products(const CodeJob& job, const Threads& threads) {
  code_products(job, RowVisitor{}, threads);
}

void code_products(const CodeJob& job, const RowVisitor& visitor, const Threads& threads) {
  const int64_t done = uses_vnni() ? look_up_bit_products(job, visitor, threads)
                                   : look_up_batch_products(job, visitor, threads);
  if (done == job.queries) return;
  CodeJob rest = job;
  rest.queries -= done;
  rest.digits += done * job.digits_per_query * job.vector_bytes();
  rest.out += done * job.rows;
  threads.run(ceil_div(job.rows, kTaskRows), [&](int64_t task) {
    const int64_t first_row = task * kTaskRows;
    const int64_t rows = std::min<int64_t>(kTaskRows, job.rows - first_row);
    multiply_rows(rest, first_row, rows);
    if (done == 0 && visitor.visit) visitor.visit(first_row, first_row + rows);
  });
}

}  // namespace sjlt::cpu
