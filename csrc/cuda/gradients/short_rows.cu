// Projects many short rows at c = 1, as the two-sided method does to each token's features.
//
// A thread owns one 16-byte word of the result, in a few rows. A tile lands on the result rotated,
// so the thread's terms lie in two neighbouring words of the tile. It reads both and shifts. With
// no shared memory and no barrier, a block of so little work starts and ends at once.
#include "cuda/gradients/words.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kRows = 4;  // they share the hashing

template <class T, bool kHasFactors>
__global__ void __launch_bounds__(kShortRowThreads, kHasFactors ? 4 : 5)
    short_rows_kernel(const Job job, const RawWord* factors, const Tiling tiling, const Seed seed) {
  constexpr int kCount = kWordBytes / sizeof(T);
  wait_for_earlier_kernels();
  const int words = job.k / kCount;  // of a tile
  uint32_t group = global_thread();
  const int own = peel(group, words);
  const int64_t first_row = int64_t{group} * kRows;
  if (first_row >= job.samples) return;

  const SeededMatrix matrix(tiling, seed);
  uint32_t signs[kCount];
  matrix.sign_words<kCount>(0, own * kCount, 1, [&](int i, uint32_t word) { signs[i] = word; });
  const RawWord* rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = first_row + r < job.samples ? first_row + r : first_row;
    rows[r] = reinterpret_cast<const RawWord*>(job.in.at<T>(0, row));
  }

  Pack<float, kCount> sums[kRows]{};
  const int end = job.d / kCount;
  for (int tile = 0, base = 0; base < end; ++tile, base += words) {
    const int position = own * kCount - matrix.shift(tile, 0);
    const int start = position < 0 ? position + job.k : position;
    const int low = base + start / kCount;
    const int high = low + 1 < base + words ? low + 1 : base;
    RawWord lows[kRows];
    RawWord highs[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      lows[r] = low < end ? rows[r][low] : RawWord{};
      highs[r] = high < end ? rows[r][high] : RawWord{};
    }
    const auto landed = [&](const RawWord& first, const RawWord& second) {
      return bit_cast<Pack<T, kCount>>(shifted(first, second, start % kCount * sizeof(T)));
    };
    Pack<T, kCount> own_factors{};
    if constexpr (kHasFactors)
      own_factors =
          landed(low < end ? factors[low] : RawWord{}, high < end ? factors[high] : RawWord{});
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Pack<T, kCount> terms = landed(lows[r], highs[r]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto sign = unit_from_top_bit<float>(signs[i] << SeededMatrix::sign_shift(tile));
        const float scale = kHasFactors ? sign * widen(own_factors[i]) : sign;
        sums[r][i] = fma(scale, widen(terms[i]), sums[r][i]);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Pack<T, kCount> rounded;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rounded[i] = narrow<T>(sums[r][i]);
    if (first_row + r < job.samples) {
      *reinterpret_cast<Pack<T, kCount>*>(job.out.at<T>(0, first_row + r, own * kCount)) = rounded;
    }
  }
}

}  // namespace

cudaError_t project_short_rows(const Job& job, const void* factors, const Seed& seed,
                               const Queue& queue) {
  return with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, double>) {
      return cudaErrorInvalidValue;
    } else {
      const int64_t threads = ceil_div(job.samples, kRows) * (job.k / (kWordBytes / sizeof(T)));
      return enqueue(factors != nullptr ? short_rows_kernel<T, true> : short_rows_kernel<T, false>,
                     ceil_div(threads, kShortRowThreads), kShortRowThreads, 0, queue, job,
                     static_cast<const RawWord*>(factors), tiling_of(job, seed), seed);
    }
  });
}

}  // namespace sjlt::cuda
