// Small helpers that compile for both the host and the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SJLT_INLINE __host__ __device__ __forceinline__
#else
#define SJLT_INLINE inline
#endif

namespace sjlt {

template <class A, class B>
SJLT_INLINE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
SJLT_INLINE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Unlike std::clamp, this is callable from kernels.
SJLT_INLINE constexpr int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : (value > high ? high : value);
}

// Whether 0 <= index < size.
SJLT_INLINE constexpr bool is_below(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// Bisects for the first index in [begin, end) where `test` holds, or returns `end`.
template <class Index, class Test>
SJLT_INLINE Index first_true(Index begin, Index end, const Test& test) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (test(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

template <class To, class From>
SJLT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace sjlt
