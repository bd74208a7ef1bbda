// Rounds rows to codes in one pass. A block takes one part of a row.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kSteps = kRoundedPart / kThreads;

__global__ void __launch_bounds__(kThreads)
    rounding_kernel(const __grid_constant__ RoundingJob job) {
  __shared__ double of_warps[kThreads / kWarp][2];
  wait_for_earlier_kernels();
  int64_t row = blockIdx.x;
  const int64_t first = peel(row, job.parts()) * kRoundedPart + threadIdx.x;
  double* values = job.values + row * job.k;
  uint8_t* bytes = job.codes + row * job.code_bytes();
  const double step = job.steps[row];

  double own[kSteps]{};
#pragma unroll
  for (int n = 0; n < kSteps; ++n) {
    if (first + n * kThreads < job.k) own[n] = values[first + n * kThreads];
  }
  const int shift = threadIdx.x * job.bits % 8;
  double overlaps = 0;
  double squares = 0;
#pragma unroll
  for (int n = 0; n < kSteps; ++n) {
    const int64_t place = first + n * kThreads;
    const int code = place < job.k ? job.code_of(own[n], step) : 0;
    int byte = code << shift;
    for (int distance = 1; distance * job.bits < 8; distance *= 2)
      byte |= __shfl_xor_sync(~0U, byte, distance);
    if (place < job.k) {
      const double level = job.level_of(code);
      overlaps += own[n] * level;
      squares += level * level;
      values[place] = level;
      if (shift == 0) bytes[place * job.bits / 8] = byte;
    }
  }

  overlaps = warp_sum(overlaps);
  squares = warp_sum(squares);
  if (threadIdx.x % kWarp == 0) {
    of_warps[threadIdx.x / kWarp][0] = overlaps;
    of_warps[threadIdx.x / kWarp][1] = squares;
  }
  __syncthreads();
  if (threadIdx.x >= 2) return;
  double total = 0;
  for (const auto& sums : of_warps) total += sums[threadIdx.x];
  job.sums[int64_t{blockIdx.x} * 2 + threadIdx.x] = total;
}

}  // namespace

cudaError_t round_rows(const RoundingJob& job, const Queue& queue) {
  return enqueue(rounding_kernel, job.rows * job.parts(), kThreads, 0, queue, job);
}

}  // namespace sjlt::cuda
