// Gathers some columns of a list of tensors.
#undef NDEBUG
#include <algorithm>
#include <cassert>

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

struct Pieces {
  int count;
  Piece all[kMaxPieces];
};

template <class T>
__global__ void gather_columns_kernel(const __grid_constant__ Pieces pieces, const int64_t* columns,
                                      int64_t count, int64_t width, int64_t samples, T* out) {
  wait_for_earlier_kernels();
  uint64_t sample = global_thread();
  if (sample >= count * samples) return;
  const int64_t column = columns[peel(sample, count)];
  assert(is_below(column, width) && "sjlt: a mask index is out of range");
  const Piece& piece = pieces.all[first_true(0, pieces.count - 1, [&](int i) {
    return pieces.all[i + 1].offset > static_cast<uint64_t>(column);
  })];
  const int64_t own = column - piece.offset;
  if (is_below(own, piece.d)) out[global_thread()] = *piece.in.at<T>(0, sample, own);
}

}  // namespace

cudaError_t gather_columns(const std::vector<Piece>& pieces, const int64_t* columns, int64_t count,
                           int64_t width, int64_t samples, DType dtype, void* out,
                           const Queue& queue) {
  Pieces table{static_cast<int>(pieces.size()), {}};
  std::copy(pieces.begin(), pieces.end(), table.all);
  return with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    return enqueue(gather_columns_kernel<T>, ceil_div(count * samples, kDirectThreads),
                   kDirectThreads, 0, queue, table, columns, count, width, samples,
                   static_cast<T*>(out));
  });
}

}  // namespace sjlt::cuda
