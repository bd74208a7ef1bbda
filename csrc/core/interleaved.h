// Samples that are interleaved in memory, as along dim=0, seen as one long sample.
//
// With n samples, element s of column j is element j n + s of that sample, and likewise for the
// rows. Tiles, bands and shifts are then n times as large, and n neighbouring rows share each sign.
// So the kernels for contiguous samples serve, however narrow or unaligned the matrix is.
#pragma once

#include "core/job.h"
#include "core/matrix.h"

namespace sjlt {

// The job's output is left as it is.
inline Job as_one_sample(Job job) {
  job.d *= job.samples;
  job.k *= static_cast<int32_t>(job.samples);
  job.samples = 1;
  job.in.sample_stride = 0;
  job.in.stride = 1;
  return job;
}

struct InterleavedTiling : Tiling {
  Tiling plain;
  int32_t samples;

  InterleavedTiling(const Tiling& plain, int32_t samples)
      : Tiling(plain.d * samples, plain.k * samples, plain.c, plain.offset * samples),
        plain(plain),
        samples(samples) {
    width = plain.width * samples;
    taller = plain.taller;
  }

  SJLT_INLINE int32_t height(int32_t band) const { return plain.height(band) * samples; }
  SJLT_INLINE int32_t first_row(int32_t band) const { return plain.first_row(band) * samples; }
};

class InterleavedMatrix : public InterleavedTiling {
 public:
  SJLT_INLINE InterleavedMatrix(const InterleavedTiling& tiling, const Seed& seed)
      : InterleavedTiling(tiling), matrix_(tiling.plain, seed) {}

  SJLT_INLINE int32_t shift(uint64_t tile, int32_t band) const {
    return matrix_.shift(tile, band) * samples;
  }
  SJLT_INLINE uint32_t sign_word(uint64_t tile, uint32_t row) const {
    return matrix_.sign_word(tile, row / samples);
  }
  template <int kRows, class Take>
  SJLT_INLINE void sign_words(uint64_t tile, uint32_t row, uint32_t step, Take&& take) const {
    for (int r = 0; r < kRows; ++r) take(r, sign_word(tile, row + r * step));
  }
  SJLT_INLINE Landing landing(uint64_t tile, int32_t band) const {
    return SeededMatrix::landing_in(*this, tile, band);
  }

 private:
  SeededMatrix matrix_;
};

template <class AnyTiling>
using MatrixOver =
    std::conditional_t<std::is_same_v<AnyTiling, Tiling>, SeededMatrix, InterleavedMatrix>;

}  // namespace sjlt
