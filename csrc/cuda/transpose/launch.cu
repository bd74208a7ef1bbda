// Launches the seeded transpose, and writes the seeded matrix out as tables.
#include "cuda/transpose/direct.cuh"
#include "cuda/transpose/spread.cuh"
#include "cuda/transpose/staged.cuh"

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

cudaError_t transpose(const Launch& launch, const Seed& seed) {
  const Tiling tiling = tiling_of(launch.job, seed);
  return with_dtype(launch.job.dtype, [&](auto element) {
    using T = decltype(element);
    if (launch.plan.kernel == Kernel::kDirect) {
      return transpose_direct<T>(launch, SeededSource{tiling, seed});
    }
    if (launch.plan.kernel == Kernel::kSpread) {
      return with_variant<kTransposeSpread>(launch.plan.variant, [&](auto constant) {
        constexpr Variant v = decltype(constant)::value;
        return run_plan(transpose_spread_kernel<T, v.samples, v.items>, launch, tiling, seed);
      });
    }
    return with_variant<kTransposeStaged>(launch.plan.variant, [&](auto constant) {
      constexpr Variant v = decltype(constant)::value;
      return run_plan(
          transpose_staged_kernel<T, v.samples, v.items, transpose_threads(v, sizeof(T))>, launch,
          tiling, seed, static_cast<Sum<T>>(launch.job.scale()));
    });
  });
}

cudaError_t write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                         const Queue& queue) {
  return enqueue(write_tables_kernel, ceil_div(tiling.d * tiling.c, kDirectThreads), kDirectThreads,
                 0, queue, tiling, seed, indices, signs);
}

}  // namespace sjlt::cuda
