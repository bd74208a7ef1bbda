// The four element types, and conversions to and from the type that their sums are kept in.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace sjlt {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

SJLT_INLINE constexpr int element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : (dtype == DType::kFloat32 ? 4 : 2);
}
constexpr int sum_bytes(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }

// Calls `body` with a value of the element type.
template <class Body>
auto with_dtype(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(Half{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat32) return body(float{});
  return body(double{});
}

// The exponent biases of float32 and float16 differ by 112.
constexpr uint32_t kHalfRebias = 112U << 23;

SJLT_INLINE float widen(float value) { return value; }
SJLT_INLINE double widen(double value) { return value; }
SJLT_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
SJLT_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = value.bits & 0x7fffU;
  uint32_t bits = (magnitude << 13) + (magnitude < 0x7c00 ? kHalfRebias : 2 * kHalfRebias);
  if (magnitude < 0x400) bits = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return bit_cast<float>(bits | (value.bits & 0x8000U) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <class T>
SJLT_INLINE T narrow(Sum<T> value) {
  return value;
}

template <>
SJLT_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const auto bits = bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return {static_cast<uint16_t>(is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
SJLT_INLINE Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t half = (magnitude - kHalfRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  if (magnitude < 0x38800000U) {
    // Floats near 0.5 are spaced like float16's subnormals, so the addition does the rounding.
    half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
  }
  if (magnitude >= 0x477ff000U) half = magnitude > 0x7f800000U ? 0x7e00 : 0x7c00;
  return {static_cast<uint16_t>(half | (bits >> 16 & 0x8000U))};
#endif
}

// -1 if the top bit of `bits` is set, else +1.
template <class S>
SJLT_INLINE S unit_from_top_bit(uint32_t bits) {
  if constexpr (std::is_same_v<S, float>) {
    return copysignf(1, bit_cast<float>(bits));
  } else {
    return copysign(1.0, bit_cast<double>(uint64_t{bits} << 32));
  }
}

}  // namespace sjlt
