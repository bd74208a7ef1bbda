// The exponential of a vector of numbers that are at most 0.
#pragma once

#include <array>
#include <limits>

#include "cpu/simd.h"

namespace sjlt::cpu {

// Enough terms of Taylor's series to reach the type's precision within ±ln(2) / 2.
template <class S>
constexpr auto exp_series() {
  std::array<S, std::is_same_v<S, float> ? 8 : 14> terms{};
  double term = 1;
  for (size_t power = 0; power < terms.size(); ++power) {
    terms[power] = static_cast<S>(term);
    term /= static_cast<double>(power + 1);
  }
  return terms;
}

// exp(x) = 2ⁿ exp(x - n ln 2). It keeps a NaN, and gives 0 where the result would be subnormal.
template <class S, int kLanes>
void exponentiate(Vector<S, kLanes>& x) {
  using Limits = std::numeric_limits<S>;
  using Word = std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>;
  using Values = Vector<S, kLanes>;
  using Bits = Vector<Word, kLanes>;
  constexpr int kMantissaBits = Limits::digits - 1;
  // The first part has so few bits that its product with n is exact.
  constexpr S kLn2High = 355.0 / 512;
  constexpr auto kLn2Low = static_cast<S>(-2.1219444005469058277e-4);
  constexpr auto kLog2E = static_cast<S>(1.4426950408889634074);
  // Adding this rounds to an integer, and leaves the exponent field of 2ⁿ in the lowest bits.
  constexpr S kRounder =
      static_cast<S>((Word{3} << (kMantissaBits - 1)) + Limits::max_exponent - 1);
  constexpr S kSmallest = (Limits::min_exponent - 1) / kLog2E;
  constexpr auto kSeries = exp_series<S>();

  const Values rounded = x * kLog2E + kRounder;
  const Values n = rounded - kRounder;
  const Values rest = (x - n * kLn2High) - n * kLn2Low;
  Values sum = Values{} + kSeries.back();
#pragma GCC unroll 16
  for (int power = kSeries.size() - 2; power >= 0; --power) sum = sum * rest + kSeries[power];
  const auto power_of_two =
      reinterpret_cast<Values>(reinterpret_cast<Bits>(rounded) << kMantissaBits);
  x = x < kSmallest ? Values{} : sum * power_of_two;
}

}  // namespace sjlt::cpu
