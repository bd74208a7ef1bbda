// A tile lands on the result rotated, so a thread's terms start anywhere in an aligned word.
#pragma once

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

constexpr int kWordParts = kWordBytes / 4;
using RawWord = Pack<uint32_t, kWordParts>;

// The word that starts `bytes` into the first of two.
__device__ __forceinline__ RawWord shifted(const RawWord& first, const RawWord& second, int bytes) {
  uint32_t parts[2 * kWordParts];
#pragma unroll
  for (int i = 0; i < 2 * kWordParts; ++i)
    parts[i] = i < kWordParts ? first[i] : second[i - kWordParts];
#pragma unroll
  for (int i = 0; i < kWordParts + 2; ++i) parts[i] = (bytes & 8) != 0 ? parts[i + 2] : parts[i];
#pragma unroll
  for (int i = 0; i < kWordParts + 1; ++i) parts[i] = (bytes & 4) != 0 ? parts[i + 1] : parts[i];
  RawWord word;
#pragma unroll
  for (int i = 0; i < kWordParts; ++i) word[i] = __funnelshift_r(parts[i], parts[i + 1], bytes * 8);
  return word;
}

}  // namespace sjlt::cuda
