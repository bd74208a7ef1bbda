// Instruction sets, and the choice among them at run time.
//
// Kernels are templates over one of these structs. `run` inlines a whole kernel into a function
// compiled for the instruction set, so no file needs special flags, and no AVX code can leak into
// a function that other processors call.
#pragma once

#include "core/dtypes.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace sjlt::cpu {

template <class T, int kLanes>
using Vector [[gnu::vector_size(kLanes * sizeof(T))]] = T;

struct Portable {
  static constexpr int kBytes = 16;

  template <class T>
  static void widen_from(const T* source, Vector<float, 4>& values) {
    for (int i = 0; i < 4; ++i) values[i] = widen(source[i]);
  }
  static void to_doubles(const Vector<float, 4>& values, Vector<double, 2>& low,
                         Vector<double, 2>& high) {
    low = Vector<double, 2>{values[0], values[1]};
    high = Vector<double, 2>{values[2], values[3]};
  }
  template <class Kernel>
  [[gnu::flatten]] static void run(const Kernel& kernel) {
    kernel(Portable{});
  }
};

#ifdef __x86_64__
#define SJLT_AVX2 gnu::target("avx2,fma,f16c")
#define SJLT_AVX512 gnu::target("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")

struct Avx2 {
  static constexpr int kBytes = 32;

  [[SJLT_AVX2]] static void widen_from(const Half* source, Vector<float, 8>& values) {
    values = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
  }
  [[SJLT_AVX2]] static void widen_from(const BFloat16* source, Vector<float, 8>& values) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
    values = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
  }
  [[SJLT_AVX2]] static void to_doubles(const Vector<float, 8>& values, Vector<double, 4>& low,
                                       Vector<double, 4>& high) {
    low = _mm256_cvtps_pd(_mm256_castps256_ps128(values));
    high = _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
  }
  template <class Kernel>
  [[SJLT_AVX2, gnu::flatten]] static void run(const Kernel& kernel) {
    kernel(Avx2{});
  }
};

struct Avx512 {
  static constexpr int kBytes = 64;
  // The unmasked intrinsics compile to the same code, but set off false warnings in GCC 12.
  static constexpr __mmask16 kAll = 0xffff;

  [[SJLT_AVX512]] static void widen_from(const Half* source, Vector<float, 16>& values) {
    values =
        _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
  }
  [[SJLT_AVX512]] static void widen_from(const BFloat16* source, Vector<float, 16>& values) {
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
    values = _mm512_castsi512_ps(
        _mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, bits), 16));
  }
  [[SJLT_AVX512]] static void to_doubles(const Vector<float, 16>& values, Vector<double, 8>& low,
                                         Vector<double, 8>& high) {
    low = _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, values, 0));
    high = _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, values, 1));
  }
  template <class Kernel>
  [[SJLT_AVX512, gnu::flatten]] static void run(const Kernel& kernel) {
    kernel(Avx512{});
  }
};
#endif

// Loads one vector's worth of elements, as the type that their sums are kept in.
template <class Isa, class T, class Values>
void load_sums(const T* source, Values& values) {
  if constexpr (std::is_same_v<T, Sum<T>>) {
    memcpy(&values, source, sizeof values);
  } else {
    Isa::widen_from(source, values);
  }
}

template <class T, int kLanes>
T sum_of_lanes(const Vector<T, kLanes>& values) {
  if constexpr (kLanes == 2) {
    return values[0] + values[1];
  } else {
    Vector<T, kLanes / 2> halves[2];
    memcpy(halves, &values, sizeof halves);
    return sum_of_lanes<T, kLanes / 2>(halves[0] + halves[1]);
  }
}

// An index into instruction_sets().
int active_instruction_set();
// Whether that is AVX-512, on a processor that can also sum products of bytes.
bool uses_vnni();

// Calls kernel(isa) as code for the active instruction set.
template <class Kernel>
void with_simd(const Kernel& kernel) {
#ifdef __x86_64__
  const int active = active_instruction_set();
  if (active == 2) return Avx512::run(kernel);
  if (active == 1) return Avx2::run(kernel);
#endif
  Portable::run(kernel);
}

}  // namespace sjlt::cpu
