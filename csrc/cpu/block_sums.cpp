// The sums behind the checksums of tensors.
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

uint64_t sum_of(const Bytes& block, const uint64_t* multipliers) {
  const int64_t words = block.size / 4;
  uint64_t sum = 0;
  for (int64_t i = 0; i < words; ++i) {
    int32_t word = 0;
    memcpy(&word, block.data + 4 * i, sizeof word);
    sum += static_cast<uint64_t>(int64_t{word}) * multipliers[i];
  }
  const int64_t rest = block.size % 4;
  return rest == 0 ? sum : sum + word_of_bytes(block.data + 4 * words, rest) * multipliers[words];
}

}  // namespace

void block_sums(const BlockSumsJob& job, const Threads& threads) {
  threads.run(job.first_blocks[job.count], [&](int64_t number) {
    with_simd([&](auto /*isa*/) { job.out[number] = sum_of(job.block(number), job.multipliers); });
  });
}

}  // namespace sjlt::cpu
