// The direct transpose, for either form of the matrix: a thread owns one column of a few samples,
// finds its c entries and reads those rows from global memory. It takes any k and any strides.
#pragma once

#include "cuda/common/columns.cuh"

namespace sjlt::cuda {

template <class T, int kSamples, class Source>
__global__ void __launch_bounds__(kDirectThreads)
    transpose_direct_kernel(Job job, const __grid_constant__ ColumnPlan plan, Source source,
                            Sum<T> scale) {
  wait_for_earlier_kernels();
  uint64_t index = global_thread();
  const int lane = plan.lanes > 1 ? peel(index, plan.lanes) : 0;
  const int64_t column = peel(index, job.d);
  const Slice slice(index, job, plan, plan.lanes * kSamples);
  const int64_t sample = slice.sample + lane;
  if (slice.split > 0 || sample >= job.samples) return;
  const int left = min(job.samples - sample, int64_t{plan.lanes} * kSamples);

  const auto& matrix = source.open();
  Pack<Sum<T>, kSamples> sums = {};
#pragma unroll 1
  for (int slot = 0; slot < job.c; ++slot) {
    const Entry entry = matrix.entry(column, slot);
    const T* row = job.in.at<T>(slice.group, sample, entry.row);
    Pack<T, kSamples> values = {};
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
      if (s * plan.lanes < left) values[s] = row[s * plan.lanes * job.in.sample_stride];
    }
    sums.add(values, entry.sign);
  }
  store_column(job.out.at<T>(slice.group, sample, column), plan.lanes * job.out.sample_stride,
               ceil_div(left, plan.lanes), sums, scale);
  source.report();
}

template <class T, class Source>
cudaError_t transpose(const Launch& launch, const ColumnPlan& plan, const Source& source) {
  return with_variant<kTransposeDirect>(plan.variant, [&](auto constant) {
    return run_plan(transpose_direct_kernel<T, decltype(constant)::value.samples, Source>, launch,
                    plan, source, static_cast<Sum<T>>(launch.job.scale()));
  });
}

}  // namespace sjlt::cuda
