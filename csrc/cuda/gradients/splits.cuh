// Adds the sums of several splits of the work to sums that are already there.
#pragma once

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

constexpr int kSplitThreads = 256;

// It adds them in a fixed order.
template <class S>
__global__ void __launch_bounds__(kSplitThreads)
    add_splits_kernel(const S* partial_sums, int64_t splits, int64_t count, S factor, S* out) {
  wait_for_earlier_kernels();
  const int64_t index = global_thread();
  if (index >= count) return;
  S sum = 0;
#pragma unroll 8
  for (int64_t split = 0; split < splits; ++split) sum += partial_sums[split * count + index];
  out[index] = fma(factor, sum, out[index]);
}

// out += factor × Σ partial_sums, for (splits, count) of them.
template <class S>
cudaError_t add_splits(const S* partial_sums, int64_t splits, int64_t count, double factor,
                       void* out, const Queue& queue) {
  return enqueue(add_splits_kernel<S>, ceil_div(count, kSplitThreads), kSplitThreads, 0, queue,
                 partial_sums, splits, count, static_cast<S>(factor), static_cast<S*>(out));
}

}  // namespace sjlt::cuda
