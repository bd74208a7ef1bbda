// Projects a product of few tokens without forming it.
//
// A first kernel widens the factors, and puts the same feature of a few samples in one 16-byte
// word, as these share each position and sign. In the second, a thread owns a row of the result. Of
// each tile, it takes the entry that lands there straight from the two factors.
#include "cuda/gradients/splits.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kTilesInFlight = 4;

template <class S>
constexpr int kGroup = kWordBytes / sizeof(S);
template <class S>
using Word = Pack<S, kGroup<S>>;

// Divides numbers below 2³¹ by multiplying.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor) {
    while ((uint64_t{1} << bits_) < divisor) ++bits_;
    multiplier_ = (((uint64_t{1} << bits_) - divisor) << 32) / divisor + 1;
  }
  __device__ uint32_t divide(uint32_t number) const {
    return (__umulhi(number, multiplier_) + number) >> bits_;
  }

 private:
  uint32_t multiplier_;
  uint32_t bits_ = 0;
};

// Writes (groups, tokens, token_words) words.
template <class T>
__global__ void __launch_bounds__(kCopyThreads)
    group_factors(const OuterJob job, int64_t count, Word<Sum<T>>* words) {
  using S = Sum<T>;
  wait_for_earlier_kernels();
  int64_t index = global_thread();
  if (index >= count) return;
  const int64_t feature = peel(index, token_words(job));
  const int64_t token = peel(index, job.tokens);
  const bool is_row = feature < job.height;
  const View factor = is_row ? job.rows : job.columns;
  Word<S> word{};
#pragma unroll
  for (int i = 0; i < kGroup<S>; ++i) {
    const int64_t sample = index * kGroup<S> + i;
    if (sample < job.samples && feature < job.features())
      word[i] = widen(*factor.at<T>(sample, token, is_row ? feature : feature - job.height));
  }
  words[global_thread()] = word;
}

// The sums of one row of the result, for a group of samples. It takes the tiles in order.
template <class S>
class RowSums {
 public:
  __device__ RowSums(const OuterJob& job, const Divisor& by_width, const Word<S>* factors,
                     uint32_t row_in_band, uint32_t height, int64_t first_entry)
      : job_(job),
        by_width_(by_width),
        factors_(factors),
        row_(row_in_band),
        height_(height),
        positions_(row_in_band < height ? job.tiling.width : 0),
        tile_start_(first_entry) {}

  // The whole warp calls it. Lane n has the shift of tile n, whose sign is the nth bit from the
  // top.
  __device__ __forceinline__ void add_tiles(uint32_t count, uint32_t shifts, uint32_t signs) {
    uint32_t tile = 0;
#pragma unroll 1
    for (; tile + kTilesInFlight <= count; tile += kTilesInFlight)
      add<kTilesInFlight>(tile, shifts, signs << tile);
#pragma unroll 1
    for (; tile < count; ++tile) add<1>(tile, shifts, signs << tile);
  }

  Word<S> sums{};
  bool has_terms = false;

 private:
  template <int kTiles>
  __device__ __forceinline__ void add(uint32_t first_tile, uint32_t shifts, uint32_t signs) {
    // A tile with no entry for this row reads the zeros, which spares each tile a branch.
    const uint32_t zeros = token_words(job_) - 1;
    uint32_t rows[kTiles];
    uint32_t columns[kTiles];
    bool has_entries = false;
#pragma unroll
    for (int n = 0; n < kTiles; ++n, tile_start_ += job_.tiling.width) {
      const uint32_t unwrapped = row_ - __shfl_sync(~0U, shifts, first_tile + n);
      const uint32_t position = add_then_min(unwrapped, height_, unwrapped);
      const uint32_t entry = tile_start_ + position;
      const bool is_entry = position < positions_ && entry < static_cast<uint32_t>(job_.tiling.d);
      const uint32_t line = by_width_.divide(entry);
      rows[n] = is_entry ? line : zeros;
      columns[n] = is_entry ? job_.height + entry - line * job_.width : zeros;
      has_entries |= is_entry;
    }
    if (!has_entries) return;
    has_terms = true;

    Word<S> terms[kTiles]{};
    const Word<S>* token = factors_;
#pragma unroll 1
    for (int left = job_.tokens; left > 0; --left, token += token_words(job_)) {
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        const Word<S> row = token[rows[n]];
        const Word<S> column = token[columns[n]];
#pragma unroll
        for (int i = 0; i < kGroup<S>; ++i) terms[n][i] = fma(row[i], column[i], terms[n][i]);
      }
    }
#pragma unroll
    for (int n = 0; n < kTiles; ++n) sums.add(terms[n], unit_from_top_bit<S>(signs << n));
  }

  const OuterJob& job_;
  Divisor by_width_;
  const Word<S>* factors_;
  uint32_t row_;
  uint32_t height_;      // of the band
  uint32_t positions_;   // of a tile, or 0 for a lane past the band's end
  uint32_t tile_start_;  // before the product's first entry, it wraps around to more than any
};

template <class S, bool kIsStaged>
__global__ void __launch_bounds__(kMaxOuterThreads)
    add_outer_kernel(const __grid_constant__ OuterJob job, const __grid_constant__ OuterPlan plan,
                     const Seed seed, const Divisor by_width, const Word<S>* words,
                     S* partial_sums) {
  wait_for_earlier_kernels();
  uint32_t block = blockIdx.x;
  const int64_t part = peel(block, plan.parts);
  const int64_t split = peel(block, plan.splits);
  const int64_t first_sample = int64_t{block} * kGroup<S>;
  const Word<S>* factors = words + block * plan.group_words;
  if constexpr (kIsStaged) {
    auto* staged = reinterpret_cast<Word<S>*>(shared_memory());
    for (int i = threadIdx.x; i < plan.group_words; i += blockDim.x) staged[i] = factors[i];
    __syncthreads();
    factors = staged;
  }

  const SeededMatrix matrix(job.tiling, seed);
  const TileRange tiles = matrix.cover(1);
  const uint64_t first_tile = tiles.first + split * plan.split_tiles;
  const uint32_t tile_count = min(plan.split_tiles, tiles.count - split * plan.split_tiles);
  const uint32_t lane = threadIdx.x % kWarp;
  const uint32_t end_strip = min((part + 1) * plan.part_strips, plan.band_strips * matrix.c);
  for (uint32_t strip = part * plan.part_strips + threadIdx.x / kWarp; strip < end_strip;
       strip += blockDim.x / kWarp) {
    uint32_t band = strip;
    const uint32_t row_in_band = peel(band, static_cast<uint32_t>(plan.band_strips)) * kWarp + lane;
    const uint32_t height = matrix.height(band);
    const uint32_t row = matrix.first_row(band) + row_in_band;
    RowSums<S> own(job, by_width, factors, row_in_band, height, matrix.first_column(first_tile));
    for (uint32_t done = 0; done < tile_count;) {
      // The tiles of one sign word.
      const uint64_t tile = first_tile + done;
      const uint32_t skipped = tile % kTilesPerSignWord;
      const uint32_t count = min(kTilesPerSignWord - skipped, tile_count - done);
      own.add_tiles(count, matrix.shift(tile + lane, band),
                    __brev(matrix.sign_word(tile, row)) << skipped);
      done += count;
    }

    const int samples = clamp(job.samples - first_sample, 0, kGroup<S>);
    const int64_t first = first_sample * matrix.k + row;
    if (plan.splits > 1 && row_in_band < height) {
      S* target = partial_sums + split * job.samples * matrix.k + first;
#pragma unroll
      for (int i = 0; i < kGroup<S>; ++i) {
        if (i < samples) target[int64_t{i} * matrix.k] = own.sums[i];
      }
    } else if (own.has_terms) {
      // All loads come before the first store, so that they are in flight together.
      S* target = static_cast<S*>(job.out) + first;
      Word<S> totals{};
#pragma unroll
      for (int i = 0; i < kGroup<S>; ++i) {
        if (i < samples) totals[i] = target[int64_t{i} * matrix.k];
      }
      totals.add(own.sums, static_cast<S>(job.factor));
#pragma unroll
      for (int i = 0; i < kGroup<S>; ++i) {
        if (i < samples) target[int64_t{i} * matrix.k] = totals[i];
      }
    }
  }
}

}  // namespace

cudaError_t add_outer(const OuterJob& job, const Seed& seed, const OuterPlan& plan, void* scratch,
                      const Queue& queue) {
  return with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    using S = Sum<T>;
    auto* words = static_cast<Word<S>*>(scratch);
    const int64_t word_count = plan.groups * plan.group_words;
    auto* partial_sums = reinterpret_cast<S*>(words + word_count);
    cudaError_t error = enqueue(group_factors<T>, ceil_div(word_count, kCopyThreads), kCopyThreads,
                                0, queue, job, word_count, words);
    if (error != cudaSuccess) return error;
    error = enqueue(plan.shared_bytes > 0 ? add_outer_kernel<S, true> : add_outer_kernel<S, false>,
                    plan.groups * plan.parts * plan.splits, plan.threads, plan.shared_bytes, queue,
                    job, plan, seed, Divisor(job.width), words, partial_sums);
    if (error != cudaSuccess || plan.splits == 1) return error;
    return add_splits(partial_sums, plan.splits, job.samples * job.tiling.k, job.factor, job.out,
                      queue);
  });
}

}  // namespace sjlt::cuda
