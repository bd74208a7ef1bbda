// The arguments of calls on sparse matrices.
#pragma once

#include "core/job.h"

namespace sjlt {

// An array of int32 or int64.
struct Indices {
  void* data;
  bool wide;

  SJLT_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  SJLT_INLINE void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }
  // The loop has no branch in it, so that its loads overlap.
  SJLT_INLINE bool all_below(int64_t size, int64_t begin, int64_t end, int step) const {
    const auto scan = [&](const auto* values) {
      const auto count = static_cast<int>(ceil_div(end - begin, step));
      bool sound = true;
      for (int i = 0; i < count; ++i) sound &= is_below(values[begin + int64_t{i} * step], size);
      return sound;
    };
    if (begin >= end) return true;
    return wide ? scan(static_cast<const int64_t*>(data)) : scan(static_cast<const int32_t*>(data));
  }
};

struct Range {
  int64_t begin;
  int64_t end;
};

// Where a sparse matrix has entries. A line is a row, or under CSC a column. An entry's major index
// says which line it is in, and its minor index where it is along that line. Minor indices may come
// in any order, and may repeat.
struct Pattern {
  bool compressed;
  Indices major;  // each line's first entry if compressed, and otherwise each entry's line
  Indices minor;
  int64_t lines;
  int64_t length;
  int64_t entries;

  // The pattern is well formed if it is sound at every number below checks().
  SJLT_INLINE int64_t checks() const { return compressed && lines > entries ? lines : entries; }
  SJLT_INLINE bool is_sound(int64_t begin, int64_t end, int step) const {
    const int64_t last_entry = clamp(end, 0, entries);
    bool sound = minor.all_below(length, begin, last_entry, step);
    if (!compressed) return major.all_below(lines, begin, last_entry, step) && sound;
    if (begin == 0) sound &= major[0] == 0 && major[lines] == entries;
    for (int64_t i = begin; i < clamp(end, 0, lines); i += step) sound &= major[i] <= major[i + 1];
    return sound;
  }

  // A valid entry number, or their count, even if the pattern is malformed.
  SJLT_INLINE int64_t start(int64_t line) const { return clamp(major[line], 0, entries); }
  SJLT_INLINE Range entries_of(int64_t line) const { return {start(line), start(line + 1)}; }
  SJLT_INLINE int64_t line_of(int64_t entry) const {
    if (!compressed) return major[entry];
    return first_true(int64_t{0}, lines - 1, [&](int64_t line) { return major[line + 1] > entry; });
  }
};

// Where to copy a compressed pattern's indices, if anywhere. They have the pattern's types.
struct IndexCopies {
  Indices major;
  Indices minor;
};

// The projection of a sparse matrix's stored values. No size is zero.
struct SparseJob {
  Pattern pattern;
  const void* values;
  int64_t d;
  int32_t k;
  int32_t c;
  DType dtype;

  // Entries are cut into chunks of this many. A chunk that lies within one line is projected apart
  // from it, into partial sums, so that a long line does not hold up the rest.
  int64_t chunk_size() const {
    const int64_t most_chunks = kMaxPartialBytes / (int64_t{k} * sum_bytes(dtype));
    const int64_t size = most_chunks == 0 ? pattern.entries + 1 : pattern.entries / most_chunks + 1;
    return size < 4096 ? 4096 : size;
  }
};

// What the choice of a kernel for sparse input depends on.
struct SparseSizes {
  int64_t samples;
  int64_t entries;
  int64_t k;
  int64_t c;

  double terms() const { return static_cast<double>(entries) * static_cast<double>(c); }
  double sums() const { return static_cast<double>(samples) * static_cast<double>(k); }
};

// For a sparse result, on either back end. The line kernels look at all k sums of each sample, so
// where those far outnumber the terms, sorting the terms is quicker.
inline bool lines_beat_sorting(const SparseSizes& sizes) {
  constexpr int64_t kMaxRows = 1 << 18;
  constexpr double kMaxSumsPerTerm = 512;
  return sizes.k <= kMaxRows && sizes.sums() <= kMaxSumsPerTerm * sizes.terms();
}

// The chunks that lie within these entries.
SJLT_INLINE Range whole_chunks(Range entries, int64_t chunk_size) {
  if (entries.end - entries.begin < chunk_size) return {0, 0};
  const Range chunks{ceil_div(entries.begin, chunk_size), entries.end / chunk_size};
  return chunks.begin < chunks.end ? chunks : Range{0, 0};
}

// A sparse result is counted, and then filled, in segments of this many rows of each sample.
constexpr int32_t kSegmentRows = 512;

// Where the sums go when each line is a sample.
struct LineSink {
  enum class Mode : uint8_t { kDense, kCount, kFill };

  Mode mode;
  bool unrounded;
  double scale;
  void* values;     // dense: (lines, k); fill: one for each row that a term reached
  int64_t* starts;  // count: receives each segment's size; fill: holds each one's first entry
  Indices rows;     // fill
};

// Unscaled sums, zero at the start, for entries in any order and samples along either axis.
struct ScatterSink {
  bool samples_are_lines;
  int64_t sample_stride;
  int64_t row_stride;
  double* sums;
};

// out[group, entry] = a[group, major] · b[group, minor], under a compressed pattern.
struct SampledJob {
  Pattern pattern;
  View a;  // (groups, lines, inner)
  View b;  // (groups, length, inner)
  void* out;
  int64_t groups;
  int64_t inner;
  DType dtype;
};

}  // namespace sjlt
