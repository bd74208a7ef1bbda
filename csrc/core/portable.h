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

template <class To, class From>
SJLT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace sjlt
