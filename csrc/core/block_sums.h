// The sums behind the checksum of a tensor. Stores hold those, so they must never change.
//
// The bytes are cut into blocks, and read as signed 32-bit words, with zeros after the last byte.
// A block's sum is that of each word times its place's multiplier, modulo 2⁶⁴.
#pragma once

#include "core/portable.h"

namespace sjlt {

constexpr int64_t kWordsPerBlock = 1 << 16;
constexpr int64_t kBlockBytes = 4 * kWordsPerBlock;
constexpr int kMaxSummedTensors = 128;  // of one job

// Only as many bytes as there are, at any address.
SJLT_INLINE uint64_t word_of_bytes(const uint8_t* bytes, int64_t available) {
  uint32_t word = 0;
  for (int i = 0; i < 4 && i < available; ++i) word |= uint32_t{bytes[i]} << (8 * i);
  return static_cast<int64_t>(static_cast<int32_t>(word));
}

struct Bytes {
  const uint8_t* data;
  int64_t size;
};

struct BlockSumsJob {
  int count;
  Bytes tensors[kMaxSummedTensors];
  int64_t first_blocks[kMaxSummedTensors + 1];  // the last is the number of blocks
  const uint64_t* multipliers;                  // one for each word of a block
  uint64_t* out;

  SJLT_INLINE Bytes block(int64_t number) const {
    const int tensor = first_true(0, count, [&](int i) { return first_blocks[i + 1] > number; });
    const int64_t skipped = (number - first_blocks[tensor]) * kBlockBytes;
    return {tensors[tensor].data + skipped, clamp(tensors[tensor].size - skipped, 0, kBlockBytes)};
  }
};

}  // namespace sjlt
