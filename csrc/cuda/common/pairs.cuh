// Pieces of the kernels that keep two neighbouring 16-bit numbers in one word. Their signs in 16
// tiles share a word too, so one shift and one XOR serve both.
#pragma once

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

// The signs of two rows, from their sign words, in the 16 tiles around `tile`.
__device__ __forceinline__ uint32_t pair_signs(uint32_t low, uint32_t high, uint32_t tile) {
  return __byte_perm(low, high, (tile & kTilesPerPairWord) == 0 ? 0x5410 : 0x7632);
}

// Adds a pair, with its signs in `tile`, to two sums.
template <class T>
__device__ __forceinline__ void add_pair(float* sums, uint32_t pair, uint32_t signs,
                                         uint32_t tile) {
  pair ^= signs << (~tile % kTilesPerPairWord) & 0x80008000;
  if constexpr (std::is_same_v<T, Half>) {
    const float2 values = __half22float2(*reinterpret_cast<const __half2*>(&pair));
    sums[0] += values.x;
    sums[1] += values.y;
  } else {
    sums[0] += __uint_as_float(pair << 16);
    sums[1] += __uint_as_float(pair & 0xffff0000);
  }
}

}  // namespace sjlt::cuda
