// The transpose under tables. Rows are read at random, so the staged kernel keeps them in shared
// memory.
#include "cuda/transpose/direct.cuh"
#include "cuda/transpose/packed.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kSlotsInFlight = 4;  // for a thread that has one column at a time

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
  // A thread's columns lie a warp apart.
  const int lane = threadIdx.x % kWarp;
  for (int64_t first = begin + (threadIdx.x - lane) * kColumns; first < end;
       first += kColumns * kWideThreads) {
    const int count = min(end - first, int64_t{kWarp * kColumns});
    Pack<Sum<T>, kSamples> sums[kColumns] = {};
    int slot = 0;
    if constexpr (kColumns == 1) {
      for (; job.c - slot >= kSlotsInFlight; slot += kSlotsInFlight) {
        Entry entries[kSlotsInFlight];
        tables.load_together(first + min(lane, count - 1), slot, entries);
#pragma unroll
        for (const Entry& entry : entries) sums[0].add_from(rows + entry.row, entry.sign);
      }
    }
    for (; slot < job.c; ++slot) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const Entry entry = tables.entry(first + min(lane + i * kWarp, count - 1), slot);
        sums[i].add_from(rows + entry.row, entry.sign);
      }
    }
    T* target = out + first + lane;
#pragma unroll
    for (int s = 0; s < kSamples; ++s, target += job.out.sample_stride) {
      if (s >= samples) break;
      T values[kColumns];
#pragma unroll
      for (int i = 0; i < kColumns; ++i) values[i] = narrow<T>(sums[i][s] * scale);
      if (kColumns > 1 && count == kWarp * kColumns) {
        store_stretch(target, values);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (lane + i * kWarp < count) target[i * kWarp] = values[i];
      }
    }
  }
  tables.report();
}

template <class T>
cudaError_t transpose(const Launch& launch, const GatherStagedPlan& plan,
                      const TableSource& source) {
  return with_variant<kGatherStaged>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (fits_gather(v, sizeof(T))) {
      return run_plan(transpose_tables_kernel<T, v.samples, v.items>, launch, plan, source,
                      static_cast<Sum<T>>(launch.job.scale()));
    }
    return cudaErrorInvalidConfiguration;
  });
}

}  // namespace

cudaError_t run(const Launch& launch, const TransposeTablesPlan& chosen, const Tables& tables) {
  return with_plan(launch, chosen, tables, [&](auto element, const auto& plan) {
    return transpose<decltype(element)>(launch, plan, TableSource{tables, launch.job.k});
  });
}

}  // namespace sjlt::cuda
