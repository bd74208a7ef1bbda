// Adds the projection of values to sums in place, and touches only the sums that they reach.
//
// A task owns some rows of one band, for a few samples. Of each tile, it asks only for the entries
// that land there, and adds them while they are in the first cache.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/signed_add.h"

namespace sjlt::cpu {

constexpr int32_t kRowsPerShare = 2048;
constexpr int64_t kSamplesPerShare = 16;  // they share the hashing
// Whoever fills in a run may write up to this many numbers too far.
constexpr int kOverrun = 16;

// Entries that follow one another, and land on rows that do.
struct Run {
  int64_t entry;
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

// Appends the tile's runs. There can be two, as a tile wraps around in its band.
inline void find_runs(const SeededMatrix& matrix, uint64_t tile, const Share& share,
                      std::vector<Run>& runs) {
  const Landing landing = matrix.landing(tile, share.band);
  const int64_t unwrapped = landing.start;
  for (const int64_t start : {unwrapped, unwrapped - matrix.height(share.band)}) {
    const int64_t begin = std::max<int64_t>(start, share.first_row);
    const int64_t end = std::min<int64_t>(start + landing.count, share.first_row + share.rows);
    if (begin >= end) continue;
    runs.push_back({landing.column + begin - start, static_cast<int32_t>(end - begin),
                    static_cast<int32_t>(begin - share.first_row), SeededMatrix::sign_shift(tile)});
  }
}

template <class Isa, class S, class Fill>
void add_share(const SeededMatrix& matrix, const Share& share, S* out, const Fill& fill) {
  alignas(64) uint32_t signs[kRowsPerShare];
  alignas(64) S entries[kRowsPerShare + kOverrun];
  std::vector<Run> runs;
  Prefetch<S> nothing;
  const int32_t first_row = matrix.first_row(share.band) + share.first_row;
  const TileRange tiles = matrix.cover(1);
  const uint64_t end_tile = tiles.first + tiles.count;
  for (uint64_t tile = tiles.first; tile < end_tile;) {
    // The tiles of one sign word.
    const uint64_t first_tile = tile;
    const uint64_t end = std::min(end_tile, round_up(tile + 1, kTilesPerSignWord));
    runs.clear();
    for (; tile < end; ++tile) find_runs(matrix, tile, share, runs);
    if (runs.empty()) continue;
    for (int32_t i = 0; i < share.rows; ++i) signs[i] = matrix.sign_word(first_tile, first_row + i);
    for (int64_t sample = share.first_sample; sample < share.end_sample; ++sample) {
      S* sums = out + sample * matrix.k + first_row;
      for (const Run& run : runs) {
        fill(Isa{}, sample, run, entries);
        SignedAdd<Isa, S, 1, 1>::along(sums + run.row, signs + run.row,
                                       {{{entries, 1, run.sign_shift}}}, run.count, nothing, 0);
      }
    }
  }
}

// `out` holds contiguous (samples, k) sums. fill(isa, sample, run, entries) writes a run's values.
template <class S, class Fill>
void add_runs(const SeededMatrix& matrix, int64_t samples, S* out, const Threads& threads,
              const Fill& fill) {
  const int64_t parts = ceil_div(int64_t{matrix.height(0)}, kRowsPerShare);
  const int64_t all_parts = parts * matrix.c;
  // The order of a sample's additions does not depend on this.
  const int64_t step = clamp(samples * all_parts / threads.count / 4, 1, kSamplesPerShare);
  threads.run(ceil_div(samples, step) * all_parts, [&](int64_t task) {
    const int64_t first_sample = task / all_parts * step;
    const auto band = static_cast<int32_t>(task % all_parts / parts);
    const auto first_row = static_cast<int32_t>(task % parts * kRowsPerShare);
    const Share share{first_sample, std::min(samples, first_sample + step), band, first_row,
                      std::min(kRowsPerShare, matrix.height(band) - first_row)};
    with_simd([&](auto isa) { add_share<decltype(isa)>(matrix, share, out, fill); });
  });
}

}  // namespace sjlt::cpu
