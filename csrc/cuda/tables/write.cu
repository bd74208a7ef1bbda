// Writes the seeded matrix out as tables.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

__global__ void write_tables_kernel(Tiling tiling, Seed seed, int64_t* indices, int8_t* signs) {
  wait_for_earlier_kernels();
  const int64_t index = global_thread();
  if (index >= tiling.d * tiling.c) return;
  const Entry entry = SeededMatrix(tiling, seed).entry(index / tiling.c, index % tiling.c);
  indices[index] = entry.row;
  signs[index] = entry.sign;
}

}  // namespace

cudaError_t write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                         const Queue& queue) {
  return enqueue(write_tables_kernel, ceil_div(tiling.d * tiling.c, kDirectThreads), kDirectThreads,
                 0, queue, tiling, seed, indices, signs);
}

}  // namespace sjlt::cuda
