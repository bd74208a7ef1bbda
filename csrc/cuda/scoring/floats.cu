// Products in float64 of rows of floats with a few queries, and the rows' squared norms.
//
// It reads each number once, where cuBLAS would need a copy in float64. Loads are of single
// numbers, so rows may have any alignment.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpRows = 4;  // which share each load of a query

// The sums of kRows rows: one for each query, and then that of the squares.
template <int kRows, int kQueries>
struct RowSums {
  double values[kRows][kQueries + 1] = {};

  // Adds every `stride`-th column from `first` up to `last`. A batch of loads is in flight at once.
  template <int kBatch, class T>
  __device__ __forceinline__ void add(const FloatJob& job, const T* const (&rows)[kRows],
                                      int64_t column_stride, int64_t first, int64_t last,
                                      int stride) {
    for (; first + (kBatch - 1) * stride < last; first += kBatch * stride) {
      T loaded[kBatch][kRows];
#pragma unroll
      for (int i = 0; i < kBatch * kRows; ++i) {
        loaded[i / kRows][i % kRows] =
            rows[i % kRows][(first + i / kRows * stride) * column_stride];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add_column(job, loaded[i], first + i * stride);
    }
    if constexpr (kBatch > 1) add<1>(job, rows, column_stride, first, last, stride);
  }

  template <class T>
  __device__ __forceinline__ void add_column(const FloatJob& job, const T (&entries)[kRows],
                                             int64_t column) {
    double factors[kQueries];
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      factors[query] = query < job.query_count ? job.queries[query * job.columns + column] : 0;
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const double entry = widen(entries[row]);
#pragma unroll
      for (int query = 0; query < kQueries; ++query) values[row][query] += entry * factors[query];
      values[row][kQueries] += entry * entry;
    }
  }

  __device__ __forceinline__ void write(const FloatJob& job, int64_t segment,
                                        int64_t first_row) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (first_row + row >= job.rows) break;
#pragma unroll
      for (int query = 0; query < kQueries; ++query) {
        if (query < job.query_count) job.sums(segment, query)[first_row + row] = values[row][query];
      }
      job.sums(segment, job.query_count)[first_row + row] = values[row][kQueries];
    }
  }
};

// For contiguous rows. A warp takes a few, and its lanes take their columns in turn.
template <class T, int kQueries>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_along_rows(const __grid_constant__ FloatJob job, int64_t row_blocks) {
  unsigned segment = blockIdx.x;
  const int64_t warp = (peel(segment, row_blocks) * kThreads + threadIdx.x) / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t first_row = warp * kWarpRows;
  const int64_t first = int64_t{segment} * kSegmentColumns;
  const T* rows[kWarpRows];
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    rows[row] =
        static_cast<const T*>(job.data) + min(first_row + row, job.rows - 1) * job.row_stride;
  }

  wait_for_earlier_kernels();
  if (first_row >= job.rows) return;
  RowSums<kWarpRows, kQueries> sums;
  sums.template add<8>(job, rows, 1, first + lane, min(first + kSegmentColumns, job.columns),
                       kWarp);
#pragma unroll
  for (auto& row : sums.values) {
#pragma unroll
    for (double& value : row) value = warp_sum(value);
  }
  if (lane == 0) sums.write(job, segment, first_row);
}

// For contiguous columns. Each thread takes a row.
template <class T, int kQueries>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_across_rows(const __grid_constant__ FloatJob job, int64_t row_blocks) {
  unsigned segment = blockIdx.x;
  const int64_t row = peel(segment, row_blocks) * kThreads + threadIdx.x;
  const int64_t first = int64_t{segment} * kSegmentColumns;

  wait_for_earlier_kernels();
  if (row >= job.rows) return;
  const T* const rows[1] = {static_cast<const T*>(job.data) + row};
  RowSums<1, kQueries> sums;
  sums.template add<16>(job, rows, job.column_stride, first,
                        min(first + kSegmentColumns, job.columns), 1);
  sums.write(job, segment, row);
}

template <class T, int kQueries>
cudaError_t launch(const FloatJob& job, const Queue& queue) {
  const bool is_along = job.column_stride == 1;
  const int64_t row_blocks = ceil_div(job.rows, is_along ? kThreads / kWarp * kWarpRows : kThreads);
  return enqueue(is_along ? multiply_along_rows<T, kQueries> : multiply_across_rows<T, kQueries>,
                 row_blocks * job.segments(), kThreads, 0, queue, job, row_blocks);
}

}  // namespace

cudaError_t float_products(const FloatJob& job, const Queue& queue) {
  return with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    return job.query_count <= 1 ? launch<T, 1>(job, queue)
                                : launch<T, kMaxFloatQueries>(job, queue);
  });
}

}  // namespace sjlt::cuda
