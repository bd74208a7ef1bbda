// Moves results from shared memory, where they keep their address modulo 16, to the output.
#pragma once

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

// How many elements lie between the last aligned address and this one.
template <class T>
__device__ __forceinline__ int lead_of(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 / sizeof(T);
}

// A warp or a block copies the elements from `begin` to `end` between two aligned addresses.
template <class T>
__device__ __forceinline__ void store_results(T* out, const T* results, uint32_t begin,
                                              uint32_t end, uint32_t thread, uint32_t threads) {
  using Vector = Pack<uint32_t, 4>;
  constexpr uint32_t kElements = sizeof(Vector) / sizeof(T);
  const uint32_t inner_begin = min(round_up(begin, kElements), end);
  const uint32_t inner_end = max(end / kElements * kElements, inner_begin);
#pragma unroll 1
  for (uint32_t i = inner_begin + thread * kElements; i < inner_end; i += threads * kElements) {
    *reinterpret_cast<Vector*>(out + i) = *reinterpret_cast<const Vector*>(results + i);
  }
  if (thread >= 2 * kElements) return;
  const bool is_head = thread < kElements;
  const uint32_t edge = (is_head ? begin : inner_end) + thread % kElements;
  if (edge < (is_head ? inner_begin : end)) out[edge] = results[edge];
}

}  // namespace sjlt::cuda
