// The transpose under tables. Rows are read at random, so the staged kernel keeps them in shared
// memory.
#include "cuda/transpose/direct.cuh"
#include "cuda/transpose/packed.cuh"

namespace sjlt::cuda {
namespace {

template <class T, int kSamples, int kColumns>
__global__ void __launch_bounds__(kWideThreads)
    transpose_tables_kernel(Job job, const __grid_constant__ GatherStagedPlan plan,
                            TableSource tables, Sum<T> scale) {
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

  const int64_t begin = slice.split * plan.columns_per_split;
  const int64_t end = min(begin + plan.columns_per_split, job.d);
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

template <class T>
cudaError_t transpose(const Launch& launch, const GatherStagedPlan& plan,
                      const TableSource& source) {
  return with_variant<kTablesStaged>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    return run_plan(transpose_tables_kernel<T, v.samples, v.items>, launch, plan, source,
                    static_cast<Sum<T>>(launch.job.scale()));
  });
}

}  // namespace

cudaError_t run(const Launch& launch, const TransposeTablesPlan& chosen, const Tables& tables) {
  return with_plan(launch, chosen, [&](auto element, const auto& plan) {
    return transpose<decltype(element)>(launch, plan, TableSource{tables, launch.job.k});
  });
}

}  // namespace sjlt::cuda
