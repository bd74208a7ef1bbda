// Copies that change the layout, for inputs whose own layout no kernel reads well.
#include <algorithm>
#include <numeric>

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;
constexpr int kCopiesPerLaunch = 128;

// Each copy is cut into slabs, and all take their first slab first. Thin copies that lie side by
// side share sectors, which are then still in the cache.
template <int kCount>
struct Copies {
  int count;
  uint32_t first_blocks[kCount + 1];  // within a slab
  Copy all[kCount];
};

// Moves a square through shared memory, so that reads and writes each run along memory.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads)
    copy_kernel(const __grid_constant__ Copies<kCount> copies) {
  __shared__ T square[kSide][kSide + (sizeof(T) == 2 ? 2 : 1)];
  const uint32_t* firsts = copies.first_blocks;
  uint32_t slab = blockIdx.x;
  const uint32_t block = peel(slab, firsts[copies.count]);
  const int own = first_true(0, copies.count - 1, [&](int i) { return firsts[i + 1] > block; });
  const auto [in, out, groups, rows, columns, width] = copies.all[own];
  uint32_t group = slab * (firsts[own + 1] - firsts[own]) + block - firsts[own];
  const int64_t first_column = peel(group, ceil_div(width, kSide)) * kSide;
  const int64_t first_row = peel(group, ceil_div(rows, kSide)) * kSide;
  const int own_rows = min(rows - first_row, int64_t{kSide});
  const int own_columns = clamp(columns - first_column, 0, kSide);
  const int fast = threadIdx.x % kSide;
  const int slow = threadIdx.x / kSide;
  constexpr int kStep = kThreads / kSide;
  wait_for_earlier_kernels();

  const bool down_rows = in.sample_stride < in.stride;
  const T* source = in.template at<T>(group, first_row + (down_rows ? fast : slow),
                                      first_column + (down_rows ? slow : fast));
  const int64_t step = kStep * (down_rows ? in.stride : in.sample_stride);
  const int lines = fast >= (down_rows ? own_rows : own_columns)
                        ? 0
                        : (down_rows ? own_columns : own_rows) - slow;
  T values[kSide / kStep];
#pragma unroll
  for (int i = 0; i < kSide / kStep; ++i, source += step)
    values[i] = i * kStep < lines ? *source : T{};
  if (down_rows) {
#pragma unroll
    for (int i = 0; i < kSide / kStep; ++i) square[fast][slow + i * kStep] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSide / kStep; ++i) values[i] = square[slow + i * kStep][fast];
  }
  if (first_column + fast >= width) return;
  T* target = out.template at<T>(group, first_row + slow) + first_column + fast;
#pragma unroll
  for (int i = 0; i < kSide / kStep; ++i, target += kStep * out.sample_stride) {
    if (slow + i * kStep < own_rows) *target = values[i];
  }
}

template <int kCount>
cudaError_t launch_copies(const Copy* first, size_t count, DType dtype, const Queue& queue) {
  int64_t slabs = 0;  // it divides each copy's squares
  for (size_t i = 0; i < count; ++i)
    slabs = std::gcd(slabs, first[i].groups * ceil_div(first[i].rows, kSide));
  Copies<kCount> copies{static_cast<int>(count)};
  int64_t blocks = 0;
  for (size_t i = 0; i < count; ++i) {
    const Copy& copy = copies.all[i] = first[i];
    blocks += copy.groups * ceil_div(copy.rows, kSide) * ceil_div(copy.width, kSide) / slabs;
    copies.first_blocks[i + 1] = static_cast<uint32_t>(blocks);
  }
  const int bytes = element_bytes(dtype);
  const auto kernel =
      bytes == 2 ? copy_kernel<uint16_t, kCount>
                 : (bytes == 4 ? copy_kernel<uint32_t, kCount> : copy_kernel<uint64_t, kCount>);
  return enqueue(kernel, blocks * slabs, kThreads, 0, queue, copies);
}

}  // namespace

cudaError_t copy_matrices(const std::vector<Copy>& copies, DType dtype, const Queue& queue) {
  // Few parameters make a quicker launch.
  if (copies.size() == 1) return launch_copies<1>(copies.data(), 1, dtype, queue);
  cudaError_t error = cudaSuccess;
  for (size_t done = 0; error == cudaSuccess && done < copies.size(); done += kCopiesPerLaunch) {
    error = launch_copies<kCopiesPerLaunch>(
        &copies[done], std::min<size_t>(kCopiesPerLaunch, copies.size() - done), dtype, queue);
  }
  return error;
}

}  // namespace sjlt::cuda
