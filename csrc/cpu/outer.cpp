// Projects a product of few tokens without storing it.
//
// A task owns some rows of one band, for a few samples. Of each tile, it forms only the entries
// that land there, and adds them while they are in the first cache.
#include <algorithm>
#include <memory>

#include "cpu/kernels.h"
#include "cpu/signed_add.h"

namespace sjlt::cpu {
namespace {

constexpr int32_t kRowsPerTask = 2048;
constexpr int64_t kSamplesPerTask = 16;  // they share the hashing
// Forming works on whole vectors, so it reads and writes up to this many numbers too far.
constexpr int kOverrun = 16;

// Entries of the product that follow one another, and land on rows that do.
struct Run {
  int32_t entry;
  int32_t count;
  int32_t row;  // from the task's first
  uint32_t sign_shift;
};

struct Share {
  int64_t first_sample;
  int64_t end_sample;
  int32_t band;
  int32_t first_row;  // within the band
  int32_t rows;
};

// From one token's copy to the next. An odd number of cache lines spreads them over the cache.
int64_t token_stride(const OuterJob& job) {
  return round_up(job.features() + kOverrun, kOverrun) | kOverrun;
}

// As (tokens, features), with the job's factor in the rows.
template <class T>
void copy_sample(const OuterJob& job, int64_t sample, Sum<T>* target) {
  const auto factor = static_cast<Sum<T>>(job.factor);
  for (int64_t token = 0; token < job.tokens; ++token) {
    const T* row = job.rows.at<T>(sample, token);
    const T* column = job.columns.at<T>(sample, token);
    for (int32_t i = 0; i < job.height; ++i) *target++ = factor * widen(row[i * job.rows.stride]);
    for (int32_t j = 0; j < job.width; ++j) *target++ = widen(column[j * job.columns.stride]);
    target = std::fill_n(target, token_stride(job) - job.features(), 0);
  }
}

// Appends the tile's runs. There can be two, as a tile wraps around in its band.
void find_runs(const SeededMatrix& matrix, uint64_t tile, const Share& share,
               std::vector<Run>& runs) {
  const Landing landing = matrix.landing(tile, share.band);
  const int64_t unwrapped = landing.start;
  for (const int64_t start : {unwrapped, unwrapped - matrix.height(share.band)}) {
    const int64_t begin = std::max<int64_t>(start, share.first_row);
    const int64_t end = std::min<int64_t>(start + landing.count, share.first_row + share.rows);
    if (begin >= end) continue;
    runs.push_back({static_cast<int32_t>(landing.column + begin - start),
                    static_cast<int32_t>(end - begin),
                    static_cast<int32_t>(begin - share.first_row), SeededMatrix::sign_shift(tile)});
  }
}

// Forms kVectors vectors of one line of the product.
template <class Isa, int kVectors, class S>
void form_vectors(const S* row, const S* column, int64_t tokens, int64_t stride, S* entries) {
  constexpr int64_t kLanes = Isa::kBytes / sizeof(S);
  using Values = Vector<S, kLanes>;
  Values sums[kVectors]{};
  for (int64_t token = 0; token < tokens; ++token, row += stride, column += stride) {
#pragma GCC unroll 4
    for (int n = 0; n < kVectors; ++n) {
      Values values;
      load_sums<Isa>(column + n * kLanes, values);
      sums[n] += values * *row;
    }
  }
#pragma GCC unroll 4
  for (int n = 0; n < kVectors; ++n) memcpy(entries + n * kLanes, &sums[n], sizeof(Values));
}

template <class Isa, class S>
void form_run(const OuterJob& job, const S* factors, const Run& run, S* entries) {
  constexpr int kLanes = Isa::kBytes / sizeof(S);
  constexpr int kChains = 4;  // so that one addition need not wait for the last
  const int64_t tokens = job.tokens;
  const int64_t stride = token_stride(job);
  const S* row = factors + run.entry / job.width;
  int32_t first = run.entry % job.width;
  for (int32_t left = run.count; left > 0; ++row) {
    const int32_t count = std::min(left, job.width - first);
    const S* column = factors + job.height + first;
    int32_t i = 0;
    for (; i + (kChains - 1) * kLanes < count; i += kChains * kLanes)
      form_vectors<Isa, kChains>(row, column + i, tokens, stride, entries + i);
    for (; i < count; i += kLanes)
      form_vectors<Isa, 1>(row, column + i, tokens, stride, entries + i);
    entries += count;
    left -= count;
    first = 0;
  }
}

template <class Isa, class S>
void add_share(const OuterJob& job, const SeededMatrix& matrix, const S* factors,
               const Share& share) {
  alignas(64) uint32_t signs[kRowsPerTask];
  alignas(64) S entries[kRowsPerTask + kOverrun];
  std::vector<Run> runs;
  Prefetch<S> nothing;
  const int32_t first_row = matrix.first_row(share.band) + share.first_row;
  const TileRange tiles = matrix.cover(kTilesPerSignWord);
  for (int64_t done = 0; done < tiles.count; done += kTilesPerSignWord) {
    const uint64_t first_tile = tiles.first + done;
    runs.clear();
    for (int n = 0; n < kTilesPerSignWord; ++n) find_runs(matrix, first_tile + n, share, runs);
    if (runs.empty()) continue;
    for (int32_t i = 0; i < share.rows; ++i) signs[i] = matrix.sign_word(first_tile, first_row + i);
    for (int64_t sample = share.first_sample; sample < share.end_sample; ++sample) {
      S* sums = static_cast<S*>(job.out) + sample * matrix.k + first_row;
      for (const Run& run : runs) {
        form_run<Isa>(job, factors + sample * job.tokens * token_stride(job), run, entries);
        SignedAdd<Isa, S, 1, 1>::along(sums + run.row, signs + run.row,
                                       {{{entries, 1, run.sign_shift}}}, run.count, nothing, 0);
      }
    }
  }
}

template <class S>
void add_all(const OuterJob& job, const Seed& seed, const S* factors, const Threads& threads) {
  const SeededMatrix matrix(job.tiling, seed);
  const int64_t parts = ceil_div(int64_t{matrix.height(0)}, kRowsPerTask);
  const int64_t all_parts = parts * matrix.c;
  // The order of a sample's additions does not depend on this.
  const int64_t samples = clamp(job.samples * all_parts / threads.count / 4, 1, kSamplesPerTask);
  threads.run(ceil_div(job.samples, samples) * all_parts, [&](int64_t task) {
    const int64_t first_sample = task / all_parts * samples;
    const auto band = static_cast<int32_t>(task % all_parts / parts);
    const auto first_row = static_cast<int32_t>(task % parts * kRowsPerTask);
    const Share share{first_sample, std::min(job.samples, first_sample + samples), band, first_row,
                      std::min(kRowsPerTask, matrix.height(band) - first_row)};
    with_simd([&](auto isa) { add_share<decltype(isa)>(job, matrix, factors, share); });
  });
}

}  // namespace

void add_outer(const OuterJob& job, const Seed& seed, const Threads& threads) {
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t size = job.tokens * token_stride(job);  // of a sample
    const std::unique_ptr<Sum<T>[]> factors(new Sum<T>[job.samples * size]);
    const int64_t samples = ceil_div(int64_t{1} << 16, size);
    threads.run(ceil_div(job.samples, samples), [&](int64_t task) {
      const int64_t end = std::min(job.samples, (task + 1) * samples);
      for (int64_t sample = task * samples; sample < end; ++sample)
        copy_sample<T>(job, sample, factors.get() + sample * size);
    });
    add_all(job, seed, factors.get(), threads);
  });
}

}  // namespace sjlt::cpu
