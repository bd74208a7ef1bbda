// Rounds rows to codes in one pass.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

constexpr int kChains = 8;  // of additions, so that the compiler can use vectors

// It takes the job by value, as a store to a byte could otherwise change its fields.
void round_part(const RoundingJob job, int64_t row, int64_t part) {
  const int64_t first = part * kRoundedPart;
  const int64_t count = std::min(kRoundedPart, job.k - first);
  double* values = job.values + row * job.k + first;
  const double step = job.steps[row];
  int32_t codes[kRoundedPart];
  for (int64_t i = 0; i < count; ++i) codes[i] = job.code_of(values[i], step);

  double overlaps[kChains]{};
  double squares[kChains]{};
  const auto replace = [&](int64_t i, int64_t chain) {
    const double level = job.level_of(codes[i]);
    overlaps[chain] += values[i] * level;
    squares[chain] += level * level;
    values[i] = level;
  };
  const int64_t whole = count / kChains * kChains;
  for (int64_t i = 0; i < whole; i += kChains) {
    for (int chain = 0; chain < kChains; ++chain) replace(i + chain, chain);
  }
  for (int64_t i = whole; i < count; ++i) replace(i, i - whole);
  double* sums = job.sums + (row * job.parts() + part) * 2;
  sums[0] = 0;
  sums[1] = 0;
  for (int chain = 0; chain < kChains; ++chain) {
    sums[0] += overlaps[chain];
    sums[1] += squares[chain];
  }

  const int codes_per_byte = 8 / job.bits;
  std::fill(codes + count, codes + round_up(count, codes_per_byte), 0);
  uint8_t* bytes = job.codes + row * job.code_bytes() + first / codes_per_byte;
  for (int64_t i = 0; i < count; i += codes_per_byte) {
    int byte = 0;
    for (int n = 0; n < codes_per_byte; ++n) byte |= codes[i + n] << (n * job.bits);
    *bytes++ = byte;
  }
}

}  // namespace

void round_rows(const RoundingJob& job, const Threads& threads) {
  threads.run(job.rows * job.parts(), [&](int64_t task) {
    with_simd([&](auto /*isa*/) { round_part(job, task / job.parts(), task % job.parts()); });
  });
}

}  // namespace sjlt::cpu
