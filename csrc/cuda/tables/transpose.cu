// The transpose under tables. Rows are read at random, so the staged kernel keeps them in shared
// memory.
#include "cuda/transpose/direct.cuh"

namespace sjlt::cuda {
namespace {

template <class T, int kSamples, int kColumns>
__global__ void __launch_bounds__(kWideThreads)
    transpose_tables_kernel(Job job, Plan plan, TableSource tables, Sum<T> scale) {
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, kSamples);
  auto* rows = reinterpret_cast<Pack<T, kSamples>*>(shared_memory());
#pragma unroll 4
  for (int row = threadIdx.x; row < job.k; row += kWideThreads) {
    rows[row] = read_row<T, kSamples>(job, slice, row);
  }
  const int samples = min(job.samples - slice.sample, int64_t{kSamples});
  T* out = job.out.at<T>(slice.group, slice.sample);
  __syncthreads();

  const int64_t begin = slice.split * plan.split_size;
  const int64_t end = min(begin + plan.split_size, job.d);
  for (int64_t first = begin + threadIdx.x; first < end; first += kColumns * kWideThreads) {
    Pack<Sum<T>, kSamples> sums[kColumns] = {};
    for (int slot = 0; slot < job.c; ++slot) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const Entry entry = tables.entry(min(first + i * kWideThreads, end - 1), slot);
        sums[i].add_from(rows + entry.row, entry.sign);
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int64_t column = first + i * kWideThreads;
      if (column < end) store_column(out + column, job.out.sample_stride, samples, sums[i], scale);
    }
  }
  tables.report();
}

}  // namespace

cudaError_t transpose(const Launch& launch, const Tables& tables) {
  const TableSource source{tables, launch.job.k};
  return with_dtype(launch.job.dtype, [&](auto element) {
    using T = decltype(element);
    if (launch.plan.kernel == Kernel::kDirect) return transpose_direct<T>(launch, source);
    return with_variant<kTablesStaged>(launch.plan.variant, [&](auto constant) {
      constexpr Variant v = decltype(constant)::value;
      return run_plan(transpose_tables_kernel<T, v.samples, v.items>, launch, source,
                      static_cast<Sum<T>>(launch.job.scale()));
    });
  });
}

}  // namespace sjlt::cuda
