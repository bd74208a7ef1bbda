// Rounds queries to fixed point, and writes their digits as the tensor cores take them.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 256;

// Each thread writes one byte of each digit. A block lies within one query.
__global__ void __launch_bounds__(kThreads)
    write_digits(const __grid_constant__ DigitJob job, int64_t blocks_per_query) {
  unsigned query = blockIdx.x;
  const int64_t place = peel(query, blocks_per_query) * kThreads + threadIdx.x;
  // The words of a step are transposed, as 4 × 4.
  const int word = place % kStepBytes / 4;
  const int byte = (word % 4 * 4 + word / 4) * 4 + place % 4;

  wait_for_earlier_kernels();
  const double entry = place < job.vector_bytes() ? job.write(query, place, byte) : 0;
  const double sum = warp_sum(entry);
  __shared__ double sums[kThreads / kWarp];
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    double total = 0;
    for (const double each : sums) total += each;
    atomicAdd(job.sums + query, total);
  }
}

}  // namespace

cudaError_t to_digits(const DigitJob& job, const Queue& queue) {
  const int64_t blocks_per_query = ceil_div(job.vector_bytes(), kThreads);
  return enqueue(write_digits, job.count * blocks_per_query, kThreads, 0, queue, job,
                 blocks_per_query);
}

}  // namespace sjlt::cuda
