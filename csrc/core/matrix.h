// The two forms of the matrix. The seeded one is format 1 of docs/matrix-format.md: stored
// projections depend on every bit of it.
#pragma once

#include <variant>

#include "core/portable.h"

namespace sjlt {

struct Entry {
  int64_t row;
  int32_t sign;
};

// Row-major (d, c) tables. Their rows come from the user, so check each before using it.
struct Tables {
  const int64_t* indices;
  const int8_t* signs;
  int32_t c;

  SJLT_INLINE Entry entry(int64_t column, int32_t slot) const {
    return {indices[column * c + slot], signs[column * c + slot]};
  }
  SJLT_INLINE Tables from_column(int64_t column) const {
    return {indices + column * c, signs + column * c, c};
  }
};

struct Seed {
  uint64_t value;
  const int64_t* stored;  // if set, holds the seed in the memory of the device that computes
  uint64_t offset;        // the number of the input's first column
};

using Matrix = std::variant<Seed, Tables>;

constexpr uint64_t kGamma = 0x9E3779B97F4A7C15ULL;

SJLT_INLINE uint64_t mix(uint64_t z) {
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31);
}

// Output number `index` of the SplitMix64 generator started at `key`.
SJLT_INLINE uint64_t stream(uint64_t key, uint64_t index) {
  return mix(key + kGamma * (index + 1));
}

struct TileRange {
  uint64_t first;
  int64_t count;
};

// How k rows are cut into c bands, and the input's columns into tiles.
struct Tiling {
  uint64_t offset;
  int64_t d;
  int32_t k;
  int32_t c;
  int32_t width;   // of a tile
  int32_t taller;  // this many bands have height width + 1

  SJLT_INLINE Tiling(int64_t d, int32_t k, int32_t c, uint64_t offset)
      : offset(offset), d(d), k(k), c(c), width(k / c), taller(k % c) {}

  SJLT_INLINE int32_t height(int32_t band) const { return width + (band < taller ? 1 : 0); }
  SJLT_INLINE int32_t first_row(int32_t band) const {
    return band * width + (band < taller ? band : taller);
  }
  SJLT_INLINE int32_t band_of(int32_t row) const {
    return row < first_row(taller) ? row / (width + 1) : (row - taller) / width;
  }

  SJLT_INLINE uint64_t tile_of(int64_t column) const { return (offset + column) / width; }
  // Negative, or past d, for a tile that starts outside the input.
  SJLT_INLINE int64_t first_column(uint64_t tile) const {
    return static_cast<int64_t>(tile * width - offset);
  }
  // The tiles that hold the input, from a multiple of `alignment` on.
  SJLT_INLINE TileRange cover(int alignment) const {
    const uint64_t first = tile_of(0) / alignment * alignment;
    return {first, static_cast<int64_t>(tile_of(d - 1) + 1 - first)};
  }
};

// Where the input's part of a tile lands in a band: `count` columns from `column` on take the
// band's rows from `start` on, and wrap around at its height.
struct Landing {
  int64_t column;
  int32_t count;
  int32_t start;
};

constexpr int kTilesPerSignWord = 32;

// Columns count from the input's first. Tiles count from the first of the whole matrix.
class SeededMatrix : public Tiling {
 public:
  SJLT_INLINE SeededMatrix(const Tiling& tiling, const Seed& seed) : Tiling(tiling) {
    const uint64_t value = seed.stored != nullptr ? *seed.stored : seed.value;
    shift_key_ = stream(value, 0);
    sign_key_ = stream(value, 1);
  }

  // Its shifts and sign words in tile t are ours in tile `first` + t, if t starts a sign word.
  // Moving the keys along like this saves 64-bit multiplications in a loop.
  SJLT_INLINE SeededMatrix from_tile(uint64_t first) const {
    SeededMatrix rest = *this;
    rest.shift_key_ += kGamma * first * c;
    rest.sign_key_ += kGamma * (first / kTilesPerSignWord) * k;
    return rest;
  }

  SJLT_INLINE int32_t shift(uint64_t tile, int32_t band) const {
    return below(height(band), stream(shift_key_, tile * c + band));
  }

  // Calls take(shifts, height) for each band, with its shifts in kTiles tiles, `step` apart.
  template <int kTiles, class Take>
  SJLT_INLINE void for_each_band(uint64_t tile, uint32_t step, Take&& take) const {
    uint64_t key = shift_key_ + kGamma * (tile * c + 1);
    for (int32_t band = 0; band < c; ++band, key += kGamma) {
      int32_t shifts[kTiles];
      for (int i = 0; i < kTiles; ++i)
        shifts[i] = below(height(band), mix(key + kGamma * step * i * c));
      take(shifts, height(band));
    }
  }

  // The signs of a row in the 32 tiles around `tile`.
  SJLT_INLINE uint32_t sign_word(uint64_t tile, uint32_t row) const {
    return static_cast<uint32_t>(stream(sign_key_, tile / kTilesPerSignWord * k + row));
  }
  // Calls take(r, word) with the sign words of kRows rows that lie `step` apart.
  template <int kRows, class Take>
  SJLT_INLINE void sign_words(uint64_t tile, uint32_t row, uint32_t step, Take&& take) const {
    // Moving the key along saves each row a 64-bit multiplication.
    uint64_t key = sign_key_ + kGamma * (tile / kTilesPerSignWord * k + row);
    for (int r = 0; r < kRows; ++r, key += kGamma * step) {
      take(r, static_cast<uint32_t>(stream(key, 0)));
    }
  }
  // Shifting a sign word left by this moves the tile's sign to the top bit.
  SJLT_INLINE static uint32_t sign_shift(uint64_t tile) {
    return ~static_cast<uint32_t>(tile) % kTilesPerSignWord;
  }

  // (position + shift) mod height, for position and shift below height.
  SJLT_INLINE static int32_t rotate(uint32_t position, uint32_t shift, uint32_t height) {
    const uint32_t sum = position + shift;
    return static_cast<int32_t>(sum - height < sum ? sum - height : sum);
  }

  SJLT_INLINE Entry entry(int64_t column, int32_t band) const {
    const uint64_t tile = tile_of(column);
    const auto position = static_cast<uint32_t>(column - first_column(tile));
    const int32_t row = first_row(band) + rotate(position, shift(tile, band), height(band));
    return {row, sign_in(sign_word(tile, row), tile)};
  }
  // Calls take(entry) for each band. Moving the keys along makes this quicker than `entry`.
  template <class Take>
  SJLT_INLINE void for_each_entry(int64_t column, Take&& take) const {
    const uint64_t tile = tile_of(column);
    const auto position = static_cast<uint32_t>(column - first_column(tile));
    const uint64_t sign_key = sign_key_ + kGamma * (tile / kTilesPerSignWord * k + 1);
    uint32_t first = 0;
    for_each_band<1>(tile, 0, [&](const int32_t* shifts, int32_t height) {
      const uint32_t row = first + rotate(position, shifts[0], height);
      take(Entry{row, sign_in(static_cast<uint32_t>(mix(sign_key + kGamma * row)), tile)});
      first += height;
    });
  }

  SJLT_INLINE Landing landing(uint64_t tile, int32_t band) const {
    return landing_in(*this, tile, band);
  }
  template <class Seeded>
  SJLT_INLINE static Landing landing_in(const Seeded& matrix, uint64_t tile, int32_t band) {
    const int64_t first = matrix.first_column(tile);
    if (first >= 0 && first + matrix.width <= matrix.d)
      return {first, matrix.width, matrix.shift(tile, band)};
    const int64_t begin = clamp(first, 0, matrix.d);
    const auto count = static_cast<int32_t>(clamp(first + matrix.width, 0, matrix.d) - begin);
    const auto skipped = static_cast<uint32_t>(count > 0 ? begin - first : 0);
    return {begin, count, rotate(skipped, matrix.shift(tile, band), matrix.height(band))};
  }

 private:
  SJLT_INLINE static int32_t below(uint32_t height, uint64_t draw) {
    return static_cast<int32_t>((draw >> 32) * height >> 32);
  }
  SJLT_INLINE static int32_t sign_in(uint32_t word, uint64_t tile) {
    // Written as a choice, it becomes a branch that the CPU mispredicts half the time.
    return static_cast<int32_t>(word << sign_shift(tile)) >> 31 | 1;
  }

  uint64_t shift_key_;
  uint64_t sign_key_;
};

}  // namespace sjlt
