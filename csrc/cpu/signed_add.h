// The inner loops of the seeded kernels: add a few stretches of memory, with signs, to sums.
#pragma once

#include <array>

#include "cpu/simd.h"

namespace sjlt::cpu {

template <class T>
struct Stretch {
  const T* data;
  int64_t stride;       // from one position to the next
  uint32_t sign_shift;  // moves this stretch's bit of a sign word to the top
};

// Stretches of memory that will be wanted soon. An addition fetches one element of each for every
// sum that it adds to, and moves `data` along.
template <class T>
struct Prefetch {
  const T* data = nullptr;
  int64_t pitch = 0;
  int count = 0;
};

template <class Isa, class T, int kStretches>
class SignedAdd {
 public:
  using S = Sum<T>;
  using Stretches = std::array<Stretch<T>, kStretches>;

  // sums[i] += Σ sign(signs[i]) · stretch[i], vectorised over the `count` positions.
  static void along(S* sums, const uint32_t* signs, const Stretches stretches, int64_t count,
                    Prefetch<T>& prefetch) {
    bool contiguous = count >= kLanes;
    for (const Stretch<T>& stretch : stretches) contiguous &= stretch.stride == 1;
    if (!contiguous) {
      for (int64_t i = 0; i < count; ++i) sums[i] += scalar_term(stretches, signs[i], i, 0);
      return;
    }
    add_vectors(sums, count, prefetch, [&](int64_t i, Values& term) {
      Vector<uint32_t, kLanes> words;
      memcpy(&words, signs + i, sizeof words);
      vector_term(stretches, __builtin_convertvector(words, Bits), 0, i, term);
    });
  }

  // The same for `lanes` neighbouring samples, vectorised over those. Sums are [position][lane].
  static void across(S* sums, const uint32_t* signs, const Stretches stretches, int64_t count,
                     int64_t lanes, Prefetch<T>& prefetch) {
    for (int64_t i = 0; i < count; ++i, sums += lanes) {
      if (lanes < kLanes) {
        for (int64_t j = 0; j < lanes; ++j) sums[j] += scalar_term(stretches, signs[i], i, j);
        continue;
      }
      const Bits words = Bits{} + signs[i];
      add_vectors(sums, lanes, prefetch,
                  [&](int64_t j, Values& term) { vector_term(stretches, words, i, j, term); });
    }
  }

 private:
  static constexpr int kLanes = Isa::kBytes / sizeof(S);
  using Word = std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>;
  using Values = Vector<S, kLanes>;
  using Bits = Vector<Word, kLanes>;
  static constexpr int kWordBits = 8 * sizeof(Word);

  static S scalar_term(const Stretches& stretches, uint32_t signs, int64_t position, int64_t lane) {
    S term = 0;
    for (const Stretch<T>& stretch : stretches) {
      term += unit_from_top_bit<S>(signs << stretch.sign_shift) *
              widen(stretch.data[position * stretch.stride + lane]);
    }
    return term;
  }

  static void vector_term(const Stretches& stretches, const Bits& words, int64_t position,
                          int64_t lane, Values& term) {
#pragma GCC unroll 8
    for (int n = 0; n < kStretches; ++n) {
      const Stretch<T>& stretch = stretches[n];
      const T* source = stretch.data + position * stretch.stride + lane;
      Values values;
      load_sums<Isa>(source, values);
      const Bits flips = words << (stretch.sign_shift + kWordBits - 32) & Word{1}
                                                                              << (kWordBits - 1);
      values = reinterpret_cast<Values>(reinterpret_cast<Bits>(values) ^ flips);
      term = n == 0 ? values : term + values;
    }
  }

  // Needs count >= kLanes: the last vector overlaps the one before, and adds only its new lanes.
  template <class TermAt>
  static void add_vectors(S* sums, int64_t count, Prefetch<T>& prefetch, const TermAt& term_at) {
    const auto add = [&](int64_t i, const Values& term) {
      Values sum;
      memcpy(&sum, sums + i, sizeof sum);
      sum += term;
      memcpy(sums + i, &sum, sizeof sum);
    };
    Values term{};
    const Prefetch<T> ahead = prefetch;
    if (ahead.count > 0) prefetch.data += count;
    for (int64_t i = 0; i + kLanes <= count; i += kLanes) {
      for (int n = 0; n < kStretches; ++n) {
        if (n < ahead.count) __builtin_prefetch(ahead.data + n * ahead.pitch + i, 0, 2);
      }
      term_at(i, term);
      add(i, term);
    }
    if (const int64_t fresh = count % kLanes; fresh > 0) {
      Bits mask;
      memcpy(&mask, kTailMasks.data() + fresh, sizeof mask);
      term_at(count - kLanes, term);
      add(count - kLanes, reinterpret_cast<Values>(reinterpret_cast<Bits>(term) & mask));
    }
  }

  static constexpr auto kTailMasks = [] {
    std::array<Word, size_t{2} * kLanes> masks{};
    for (int i = kLanes; i < 2 * kLanes; ++i) masks[i] = ~Word{0};
    return masks;
  }();
};

}  // namespace sjlt::cpu
