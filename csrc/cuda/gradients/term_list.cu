// Adds the projections of many terms to sums in place, in one pass over those sums.
//
// A thread owns a few rows of the result, for a few samples. Of each tile, it reads the entries
// that land there. It leaves the sums alone if there are none.
#include "cuda/gradients/splits.cuh"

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

  __device__ StripSums(const SeededMatrix& matrix, int32_t band, uint32_t row_in_band,
                       int64_t first_sample, int samples)
      : matrix_(matrix),
        band_(band),
        height_(matrix.height(band)),
        row_(row_in_band),
        first_sample_(first_sample),
        samples_(samples) {}

  template <class T>
  __device__ __forceinline__ void add(const Term& term, uint64_t first_tile, uint64_t end_tile) {
    const T* data = static_cast<const T*>(term.data) + first_sample_ * term.sample_stride;
#pragma unroll 1
    for (uint64_t tile = first_tile; tile < end_tile; ++tile) {
      const auto first_column = static_cast<int64_t>(tile * matrix_.width - term.offset);
      const uint32_t back = height_ - matrix_.shift(tile, band_);
      T values[kTermRows][kSamples]{};
      bool has_entries = false;
#pragma unroll
      for (int r = 0; r < kTermRows; ++r) {
        const uint32_t row = row_ + r * kWarp;
        const int32_t position = SeededMatrix::rotate(row, back, height_);
        const int64_t column = first_column + position;
        const bool is_entry = row < height_ && position < matrix_.width && is_below(column, term.d);
        has_entries |= is_entry;
        const T* source = data + column;
#pragma unroll
        for (int s = 0; s < kSamples; ++s, source += term.sample_stride) {
          if (is_entry && s < samples_) values[r][s] = *source;
        }
      }
      if (has_entries) add_values(values, tile, static_cast<S>(term.factor));
    }
  }

  // Calls body(index, r, s) with the place in the (samples, k) result of each of its sums.
  template <class Body>
  __device__ __forceinline__ void for_each_sum(const Body& body) const {
    const int64_t first = first_sample_ * matrix_.k + matrix_.first_row(band_) + row_;
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
#pragma unroll
      for (int r = 0; r < kTermRows; ++r) {
        if (s < samples_ && row_ + r * kWarp < height_)
          body(first + int64_t{s} * matrix_.k + r * kWarp, r, s);
      }
    }
  }

  __device__ bool has_terms() const { return sign_word_ != kNoWord; }

  S sums[kTermRows][kSamples]{};

 private:
  static constexpr uint64_t kNoWord = ~uint64_t{0};

  template <class T>
  __device__ __forceinline__ void add_values(const T (&values)[kTermRows][kSamples], uint64_t tile,
                                             S factor) {
    if (tile / kTilesPerSignWord != sign_word_) {
      sign_word_ = tile / kTilesPerSignWord;
      matrix_.sign_words<kTermRows>(tile, matrix_.first_row(band_) + row_, kWarp,
                                    [&](int r, uint32_t word) { signs_[r] = word; });
    }
#pragma unroll
    for (int r = 0; r < kTermRows; ++r) {
      const S scale = factor * unit_from_top_bit<S>(signs_[r] << SeededMatrix::sign_shift(tile));
#pragma unroll
      for (int s = 0; s < kSamples; ++s) sums[r][s] = fma(scale, widen(values[r][s]), sums[r][s]);
    }
  }

  const SeededMatrix& matrix_;
  int32_t band_;
  uint32_t height_;  // of the band
  uint32_t row_;     // the first of its own, within the band
  int64_t first_sample_;
  int samples_;
  uint64_t sign_word_ = kNoWord;  // the number of the one in `signs_`
  uint32_t signs_[kTermRows]{};
};

template <class S>
__global__ void __launch_bounds__(kTermThreads, 4)
    add_terms_kernel(const __grid_constant__ TermsJob job, const __grid_constant__ TermsPlan plan,
                     const __grid_constant__ TermList list, const Seed seed, S* partial_sums) {
  constexpr int kSamples = StripSums<S>::kSamples;
  wait_for_earlier_kernels();
  int64_t split = global_thread() / kWarp;
  const int64_t strip = peel(split, plan.band_strips);
  const int32_t band = peel(split, job.c);
  const int64_t first_sample = peel(split, plan.groups) * kSamples;
  if (split >= plan.splits) return;

  const SeededMatrix matrix(job.tiling(list.terms[0]), seed);
  StripSums<S> own(matrix, band, strip * kStripRows + threadIdx.x % kWarp, first_sample,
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

  S* target = static_cast<S*>(job.out);
  if (plan.splits > 1) {
    target = partial_sums + split * job.samples * job.k;
  } else if (own.has_terms()) {
    // All loads come before the first store, so that they are in flight together.
    own.for_each_sum([&](int64_t index, int r, int s) { own.sums[r][s] += target[index]; });
  } else {
    return;
  }
  own.for_each_sum([&](int64_t index, int r, int s) { target[index] = own.sums[r][s]; });
}

template <class S>
cudaError_t launch(const TermsJob& job, const TermList& list, const Seed& seed,
                   const TermsPlan& plan, S* partial_sums, const Queue& queue) {
  const int64_t warps = plan.band_strips * job.c * plan.groups * plan.splits;
  const cudaError_t error = enqueue(add_terms_kernel<S>, ceil_div(warps * kWarp, kTermThreads),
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
