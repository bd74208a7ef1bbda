// Adds the projections of many terms to sums in place, in one pass over those sums.
//
// A thread owns a few neighbouring rows of the result, for a few samples. Of each tile, it reads
// the entries that land there: as whole words if it can. It leaves the sums alone if there are
// none.
#include "cuda/gradients/splits.cuh"
#include "cuda/gradients/words.cuh"

namespace sjlt::cuda {
namespace {

// The terms' tiles are laid end to end, and the splits share them out.
struct TermList {
  int count;
  int64_t starts[kMaxTerms + 1];
  uint64_t first_tiles[kMaxTerms];
  Term terms[kMaxTerms];

  TermList(const TermsJob& job, const std::vector<Term>& given) : count(given.size()) {
    starts[0] = 0;
    for (int i = 0; i < count; ++i) {
      const TileRange tiles = job.tiling(given[i]).cover(1);
      terms[i] = given[i];
      first_tiles[i] = tiles.first;
      starts[i + 1] = starts[i] + tiles.count;
    }
  }
};

template <class S>
class StripSums {
 public:
  static constexpr int kSamples = term_samples(sizeof(S));

  __device__ StripSums(const SeededMatrix& matrix, int32_t band, int32_t row_in_band,
                       int64_t first_sample, int samples)
      : matrix_(matrix),
        band_(band),
        row_(row_in_band),
        rows_(min(kTermRows, matrix.height(band) - row_in_band)),
        first_sample_(first_sample),
        samples_(samples) {}

  template <class T>
  __device__ __forceinline__ void add(const Term& term, uint64_t first_tile, uint64_t end_tile) {
    const T* data = static_cast<const T*>(term.data) + first_sample_ * term.sample_stride;
    const int32_t height = matrix_.height(band_);
#pragma unroll 1
    for (uint64_t tile = first_tile; tile < end_tile; ++tile) {
      const auto first_column = static_cast<int64_t>(tile * matrix_.width - term.offset);
      const int64_t begin = max(first_column, int64_t{0});
      const int64_t end = min(first_column + matrix_.width, term.d);
      // A tile wraps around in its band, so it may reach the strip in two runs.
      int32_t position = row_ - matrix_.shift(tile, band_);
      if (position <= -kTermRows) position += height;
      bool has_more = true;
#pragma unroll 1
      while (has_more) {
        const int64_t column = first_column + position;  // that lands on the strip's first row
        if (column < end && column + rows_ > begin)
          add_run(term, data, tile, column, max(begin - column, int64_t{0}), end - column);
        has_more = position < 0;
        position += has_more ? height : 0;
      }
    }
  }

  // Adds the (samples, k) sums that are in memory to its own.
  __device__ __forceinline__ void add_from(const S* all) {
    for_each_sample(
        all, [&](const Sums& source, Sums& own) { own.add(Sums{source}, S{1}); },
        [&](const S& source, S& own) { own += source; });
  }

  __device__ __forceinline__ void write_to(S* all) {
    for_each_sample(
        all, [](Sums& target, const Sums& own) { target = own; },
        [](S& target, const S& own) { target = own; });
  }

  __device__ bool has_terms() const { return sign_word_ != kNoWord; }

 private:
  using Sums = Pack<S, kTermRows>;
  static constexpr uint64_t kNoWord = ~uint64_t{0};

  // The run reaches the strip's rows from `begin` to `end`, which may lie past the last.
  template <class T>
  __device__ __forceinline__ void add_run(const Term& term, const T* data, uint64_t tile,
                                          int64_t column, int begin, int64_t end) {
    constexpr int kMargin = kWordBytes / sizeof(T);
    if (tile / kTilesPerSignWord != sign_word_) {
      sign_word_ = tile / kTilesPerSignWord;
      matrix_.sign_words<kTermRows>(tile, matrix_.first_row(band_) + row_, 1,
                                    [&](int r, uint32_t word) { signs_[r] = word; });
    }
    const auto scale = [&, factor = static_cast<S>(term.factor)](int r) {
      return factor * unit_from_top_bit<S>(signs_[r] << SeededMatrix::sign_shift(tile));
    };
    const bool are_words_inside = column >= kMargin && column + kTermRows + kMargin <= term.d;
    if (begin == 0 && end >= kTermRows && are_words_inside) {
      add_words(data + column, term.sample_stride, scale);
      return;
    }
#pragma unroll
    for (int r = 0; r < kTermRows; ++r) {
      if (r < begin || r >= end) continue;
#pragma unroll
      for (int s = 0; s < kSamples; ++s) {
        const T value = data[min(s, samples_ - 1) * term.sample_stride + column + r];
        sums_[s][r] = fma(scale(r), widen(value), sums_[s][r]);
      }
    }
  }

  template <class T, class Scale>
  __device__ __forceinline__ void add_words(const T* run, int64_t sample_stride,
                                            const Scale& scale) {
    constexpr int kWords = kTermRows * sizeof(T) / kWordBytes;
    constexpr int kInFlight = sizeof(T) == 2 ? 4 : 2;  // samples
#pragma unroll
    for (int first = 0; first < kSamples; first += kInFlight) {
      RawWord words[kInFlight][kWords + 1];
      int skipped[kInFlight];
#pragma unroll
      for (int s = 0; s < kInFlight; ++s) {
        const auto* start =
            reinterpret_cast<const char*>(run + min(first + s, samples_ - 1) * sample_stride);
        skipped[s] = reinterpret_cast<uintptr_t>(start) % kWordBytes;
#pragma unroll
        for (int n = 0; n <= kWords; ++n)
          words[s][n] = reinterpret_cast<const RawWord*>(start - skipped[s])[n];
      }
#pragma unroll
      for (int s = 0; s < kInFlight; ++s) {
        Pack<RawWord, kWords> aligned;
#pragma unroll
        for (int n = 0; n < kWords; ++n)
          aligned[n] = shifted(words[s][n], words[s][n + 1], skipped[s]);
        const auto values = bit_cast<Pack<T, kTermRows>>(aligned);
#pragma unroll
        for (int r = 0; r < kTermRows; ++r)
          sums_[first + s][r] = fma(scale(r), widen(values[r]), sums_[first + s][r]);
      }
    }
  }

  // Visits its sums beside those in memory: a sample's at once if they are aligned, or else each.
  template <class Stored, class Whole, class Each>
  __device__ __forceinline__ void for_each_sample(Stored* all, const Whole& whole,
                                                  const Each& each) {
    using StoredSums = std::conditional_t<std::is_const_v<Stored>, const Sums, Sums>;
    Stored* first = all + first_sample_ * matrix_.k + matrix_.first_row(band_) + row_;
    const auto steps = reinterpret_cast<uintptr_t>(first) | matrix_.k * sizeof(S);
    if (rows_ == kTermRows && steps % kWordBytes == 0) {
#pragma unroll
      for (int s = 0; s < kSamples; ++s) {
        if (s < samples_)
          whole(*reinterpret_cast<StoredSums*>(first + int64_t{s} * matrix_.k), sums_[s]);
      }
      return;
    }
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
#pragma unroll
      for (int r = 0; r < kTermRows; ++r) {
        if (s < samples_ && r < rows_) each(first[int64_t{s} * matrix_.k + r], sums_[s][r]);
      }
    }
  }

  const SeededMatrix& matrix_;
  int32_t band_;
  int32_t row_;  // its first, within the band
  int rows_;     // none or fewer at the band's end
  int64_t first_sample_;
  int samples_;
  uint64_t sign_word_ = kNoWord;  // the number of the one in `signs_`
  uint32_t signs_[kTermRows]{};
  Sums sums_[kSamples]{};
};

template <class S>
__global__ void __launch_bounds__(kTermThreads, 4)
    add_terms_kernel(const __grid_constant__ TermsJob job, const __grid_constant__ TermsPlan plan,
                     const __grid_constant__ TermList list, const Seed seed, S* partial_sums) {
  constexpr int kSamples = StripSums<S>::kSamples;
  wait_for_earlier_kernels();
  int64_t split = global_thread();
  const int64_t strip = peel(split, plan.band_strips);
  const int32_t band = peel(split, job.c);
  const int64_t first_sample = peel(split, plan.groups) * kSamples;
  if (split >= plan.splits) return;

  const SeededMatrix matrix(job.tiling(list.terms[0]), seed);
  StripSums<S> own(matrix, band, strip * kTermRows, first_sample,
                   clamp(job.samples - first_sample, 0, kSamples));
  const int64_t begin = split * plan.split_tiles;
  const int64_t end = begin + plan.split_tiles;
  int i = first_true(0, list.count, [&](int term) { return list.starts[term + 1] > begin; });
#pragma unroll 1
  for (; i < list.count && list.starts[i] < end; ++i) {
    const Term& term = list.terms[i];
    const uint64_t origin = list.first_tiles[i] - list.starts[i];
    const uint64_t first_tile = origin + max(begin, list.starts[i]);
    const uint64_t end_tile = origin + min(end, list.starts[i + 1]);
    if constexpr (std::is_same_v<S, double>) {
      own.template add<double>(term, first_tile, end_tile);
    } else if (term.dtype == DType::kBFloat16) {
      own.template add<BFloat16>(term, first_tile, end_tile);
    } else if (term.dtype == DType::kFloat16) {
      own.template add<Half>(term, first_tile, end_tile);
    } else {
      own.template add<float>(term, first_tile, end_tile);
    }
  }

  if (plan.splits > 1) {
    own.write_to(partial_sums + split * job.samples * job.k);
  } else if (own.has_terms()) {
    // All loads come before the first store, so that they are in flight together.
    own.add_from(static_cast<const S*>(job.out));
    own.write_to(static_cast<S*>(job.out));
  }
}

template <class S>
cudaError_t launch(const TermsJob& job, const TermList& list, const Seed& seed,
                   const TermsPlan& plan, S* partial_sums, const Queue& queue) {
  const int64_t threads = plan.band_strips * job.c * plan.groups * plan.splits;
  const cudaError_t error = enqueue(add_terms_kernel<S>, ceil_div(threads, kTermThreads),
                                    kTermThreads, 0, queue, job, plan, list, seed, partial_sums);
  if (error != cudaSuccess || plan.splits == 1) return error;
  return add_splits(partial_sums, plan.splits, job.samples * job.k, 1, job.out, queue);
}

}  // namespace

cudaError_t add_terms(const TermsJob& job, const std::vector<Term>& terms, const Seed& seed,
                      const TermsPlan& plan, void* scratch, const Queue& queue) {
  if (terms.empty() || terms.size() > kMaxTerms) return cudaErrorInvalidValue;
  const TermList list(job, terms);
  if (job.dtype == DType::kFloat64)
    return launch(job, list, seed, plan, static_cast<double*>(scratch), queue);
  return launch(job, list, seed, plan, static_cast<float*>(scratch), queue);
}

}  // namespace sjlt::cuda
