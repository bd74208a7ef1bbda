// The inner loops of the seeded kernels: add a few stretches of memory, with signs, to sums.
#pragma once

#include <array>

#include "cpu/simd.h"

namespace sjlt::cpu {

template <class T>
struct Stretch {
  const T* data;
  int64_t stride;           // from one position to the next
  uint32_t sign_shift;      // moves this stretch's bit of a sign word to the top
  int64_t turn_stride = 0;  // from one turn's sample to the next
};

// Stretches of memory that will be wanted soon. An addition fetches one element of each for every
// sum that it adds to, and moves `data` along.
template <class T>
struct Prefetch {
  const T* data = nullptr;
  int64_t pitch = 0;
  int count = 0;
  int64_t turn_stride = 0;
};

// kTurns samples at once share the work on the signs. Their sums lie `turn_stride` apart.
template <class Isa, class T, int kStretches, int kTurns>
class SignedAdd {
 public:
  using S = Sum<T>;
  using Stretches = std::array<Stretch<T>, kStretches>;

  // sums[i] += Σ sign(signs[i]) · stretch[i], vectorised over the `count` positions.
  static void along(S* sums, const uint32_t* signs, const Stretches stretches, int64_t count,
                    Prefetch<T>& prefetch, int64_t turn_stride) {
    bool contiguous = count >= kLanes;
    for (const Stretch<T>& stretch : stretches) contiguous &= stretch.stride == 1;
    if (contiguous)
      return add_vectors<true>(sums, signs, stretches, 0, count, prefetch, turn_stride);
    for (int turn = 0; turn < kTurns; ++turn, sums += turn_stride) {
      for (int64_t i = 0; i < count; ++i) sums[i] += scalar_term(stretches, signs[i], i, 0, turn);
    }
  }

  // The same for `lanes` neighbouring samples, vectorised over those. Sums are [position][lane].
  static void across(S* sums, const uint32_t* signs, const Stretches stretches, int64_t count,
                     int64_t lanes, Prefetch<T>& prefetch) {
    for (int64_t i = 0; i < count; ++i, sums += lanes) {
      if (lanes >= kLanes) {
        add_vectors<false>(sums, signs, stretches, i, lanes, prefetch, 0);
      } else {
        for (int64_t j = 0; j < lanes; ++j) sums[j] += scalar_term(stretches, signs[i], i, j, 0);
      }
    }
  }

 private:
  static constexpr int kLanes = Isa::kBytes / sizeof(S);
  using Word = std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>;
  using Values = Vector<S, kLanes>;
  using Bits = Vector<Word, kLanes>;
  static constexpr int kWordBits = 8 * sizeof(Word);
  static constexpr Word kTopBit = Word{1} << (kWordBits - 1);

  static S scalar_term(const Stretches& stretches, uint32_t signs, int64_t position, int64_t lane,
                       int turn) {
    S term = 0;
    for (const Stretch<T>& stretch : stretches) {
      term += unit_from_top_bit<S>(signs << stretch.sign_shift) *
              widen(stretch.data[position * stretch.stride + lane + turn * stretch.turn_stride]);
    }
    return term;
  }

  // Needs count >= kLanes: the last vector overlaps the one before, and adds only its new lanes.
  template <bool kAlong>
  static void add_vectors(S* sums, const uint32_t* signs, const Stretches& stretches,
                          int64_t position, int64_t count, Prefetch<T>& prefetch,
                          int64_t turn_stride) {
    const Prefetch<T> ahead = prefetch;
    if (ahead.count > 0) prefetch.data += count;
    auto narrow_words = Vector<uint32_t, kLanes>{} + signs[position];
    const auto add = [&](int64_t i, const Bits& mask) {
      if (kAlong) memcpy(&narrow_words, signs + i, sizeof narrow_words);
      const Bits words = __builtin_convertvector(narrow_words, Bits);
#pragma GCC unroll 2
      for (int turn = 0; turn < kTurns; ++turn) {
        Values term, values;
#pragma GCC unroll 8
        for (int n = 0; n < kStretches; ++n) {
          const auto& [data, stride, sign_shift, to_next_turn] = stretches[n];
          load_sums<Isa>(data + position * stride + turn * to_next_turn + i, values);
          const Bits flips = words << (sign_shift + kWordBits - 32) & kTopBit;
          values = reinterpret_cast<Values>(reinterpret_cast<Bits>(values) ^ flips);
          term = n == 0 ? values : term + values;
        }
        memcpy(&values, sums + turn * turn_stride + i, sizeof values);
        values += reinterpret_cast<Values>(reinterpret_cast<Bits>(term) & mask);
        memcpy(sums + turn * turn_stride + i, &values, sizeof values);
      }
    };
    for (int64_t i = 0; i + kLanes <= count; i += kLanes) {
      for (int n = 0; n < kStretches; ++n) {
        for (int turn = 0; turn < kTurns && n < ahead.count; ++turn)
          __builtin_prefetch(ahead.data + n * ahead.pitch + turn * ahead.turn_stride + i, 0, 2);
      }
      add(i, ~Bits{});
    }
    Bits numbers{};
    for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    if (const Word fresh = count % kLanes; fresh > 0)
      add(count - kLanes, reinterpret_cast<Bits>(numbers + fresh >= kLanes));
  }
};

}  // namespace sjlt::cpu
