// The sums behind the checksums of tensors. A block of threads takes one block of bytes.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads)
    block_sums_kernel(const __grid_constant__ BlockSumsJob job) {
  __shared__ uint64_t of_warps[kThreads / kWarp];
  wait_for_earlier_kernels();
  const Bytes block = job.block(blockIdx.x);
  const bool is_aligned = reinterpret_cast<uintptr_t>(block.data) % 4 == 0;
  const int whole_words = is_aligned ? block.size / 4 : 0;
  const auto* words = reinterpret_cast<const int32_t*>(block.data);
  uint64_t sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < whole_words; i += kThreads)
    sum += static_cast<uint64_t>(int64_t{words[i]}) * job.multipliers[i];
  for (int i = whole_words + threadIdx.x; 4 * i < block.size; i += kThreads)
    sum += word_of_bytes(block.data + 4 * i, block.size - 4 * i) * job.multipliers[i];

  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += of_warps[warp];
  job.out[blockIdx.x] = sum;
}

}  // namespace

cudaError_t block_sums(const BlockSumsJob& job, const Queue& queue) {
  return enqueue(block_sums_kernel, job.first_blocks[job.count], kThreads, 0, queue, job);
}

}  // namespace sjlt::cuda
