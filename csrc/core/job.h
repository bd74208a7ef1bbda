// The arguments of one call, free of any framework.
#pragma once

#include <cmath>

#include "core/dtypes.h"

namespace sjlt {

// A tensor seen as (groups, samples, projected axis). Strides count elements.
struct View {
  void* data;
  int64_t group_stride;
  int64_t sample_stride;
  int64_t stride;

  SJLT_INLINE int64_t index(int64_t group, int64_t sample, int64_t position = 0) const {
    return group * group_stride + sample * sample_stride + position * stride;
  }
  template <class T>
  SJLT_INLINE T* at(int64_t group, int64_t sample, int64_t position = 0) const {
    return static_cast<T*>(data) + index(group, sample, position);
  }
};

// y = S x or x = Sᵀ y for every sample. The output is contiguous, and no size is zero.
struct Job {
  View in;
  const void* in_end;  // just past the last element of the input
  View out;
  int64_t groups;
  int64_t samples;
  int64_t d;
  int32_t k;
  int32_t c;
  DType dtype;
  bool unrounded;  // the output holds Sum<T> rather than T; projections only

  SJLT_INLINE int64_t projected_elements() const { return groups * samples * k; }
  SJLT_INLINE const void* end_of_input(int64_t width) const {
    const int64_t last = in.index(groups - 1, samples - 1, width - 1);
    return static_cast<const char*>(in.data) + (last + 1) * element_bytes(dtype);
  }
  bool widens() const { return unrounded && element_bytes(dtype) == 2; }
  double scale() const { return 1 / std::sqrt(static_cast<double>(c)); }
};

// One tensor of a list, seen as (samples, d). It meets the matrix from column `offset` on.
struct Piece {
  View in;
  int64_t d;
  uint64_t offset;
};

struct TypedPiece : Piece {
  DType dtype;
};

// A copy of a (groups, rows, columns) view. The output's rows are contiguous, and zeros fill them
// up to their width.
struct Copy {
  View in;
  View out;
  int64_t groups;
  int64_t rows;
  int64_t columns;
  int64_t width;
};

// Work is split only so far that the extra copies of its sums fit in this.
constexpr int64_t kMaxPartialBytes = 30 << 20;

}  // namespace sjlt
