// The packed transpose, for either form of the matrix. It reads each row of y as packs of
// neighbouring samples, so a random read wastes little and k can be any size. A block finds its
// columns' entries once, and uses them for many samples.
#pragma once

#include <algorithm>

#include "cuda/common/columns.cuh"

namespace sjlt::cuda {

// Stores a warp's packs as a (columns, samples) piece of an output whose rows are not aligned.
template <class T, int kPack>
__device__ __forceinline__ void store_unaligned(T* out, int64_t stride, int columns, int samples,
                                                int pitch, const Pack<T, kPack>& own) {
  const int lane = threadIdx.x % kWarp;
  auto* packs = reinterpret_cast<Pack<T, kPack>*>(shared_memory()) + (threadIdx.x - lane);
  __syncwarp();
  packs[lane] = own;
  __syncwarp();
  const int reciprocal = ceil_div(1 << 16, samples);  // exact for numbers so small
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int place = lane + i * kWarp;
    const int column = place * reciprocal >> 16;
    const int sample = place - column * samples;
    if (column < columns)
      out[column * stride + sample] = reinterpret_cast<T*>(packs)[column * pitch + sample];
  }
}

// The job's input is aligned, and padded to whole packs.
template <class T, class Source>
__global__ void __launch_bounds__(TransposePackedPlan::kThreads,
                                  kRegistersPerSm /
                                      (kPackedRegisters * TransposePackedPlan::kThreads))
    transpose_packed_kernel(const __grid_constant__ Job job,
                            const __grid_constant__ TransposePackedPlan plan, Source source,
                            Sum<T> scale, bool is_aligned) {
  constexpr int kPack = 16 / sizeof(T);
  constexpr int kThreads = TransposePackedPlan::kThreads;
  wait_for_earlier_kernels();
  uint32_t group = blockIdx.x;
  const int first_sample = peel(group, plan.sample_blocks) * plan.lanes * kPack;
  const int64_t first_column = peel(group, plan.splits) * plan.columns;
  const int columns = min(job.d - first_column, int64_t{plan.columns});

  // Each is the place of a row among the packs, and its sign.
  auto* entries = reinterpret_cast<uint2*>(shared_memory() + 16 * kThreads);
  const auto& matrix = source.open();
  const uint32_t pitch = job.in.stride / kPack;
#pragma unroll 2
  for (int i = threadIdx.x; i < columns * job.c; i += kThreads) {
    const int column = i / job.c;
    const int slot = i - column * job.c;
    const Entry entry = matrix.entry(first_column + column, slot);
    entries[slot * plan.columns + column] = {static_cast<uint32_t>(entry.row) * pitch,
                                             __float_as_uint(entry.sign)};
  }
  __syncthreads();

  const int samples = job.samples;
  const int warp_columns = kWarp / plan.lanes;
  int own_column = threadIdx.x % kWarp;
  const int own_sample = peel(own_column, plan.lanes) * kPack;
#pragma unroll 1
  for (int base = first_sample; base < samples; base += plan.sample_blocks * plan.lanes * kPack) {
    const int sample = base + own_sample;
    const auto* packs = reinterpret_cast<const Pack<T, kPack>*>(
        job.in.at<T>(group, sample < samples ? sample : base));
    T* out = job.out.at<T>(group, base, first_column);
#pragma unroll 1
    for (int first = threadIdx.x / kWarp * warp_columns; first < columns;
         first += kThreads / kWarp * warp_columns) {
      const int column = first + own_column;
      const uint2* own = entries + min(column, columns - 1);
      Pack<Sum<T>, kPack> sums = {};
#pragma unroll 4
      for (int slot = 0; slot < job.c; ++slot) {
        const uint2 entry = own[slot * plan.columns];
        sums.add_from(packs + entry.x, __uint_as_float(entry.y));
      }
      Pack<T, kPack> values;
#pragma unroll
      for (int s = 0; s < kPack; ++s) values[s] = narrow<T>(sums[s] * scale);

      const bool is_wanted = own_column < warp_columns && column < columns && sample < samples;
      if (job.out.stride == 1) {
        T* target = out + own_sample * job.out.sample_stride + column;
#pragma unroll
        for (int s = 0; s < kPack; ++s, target += job.out.sample_stride) {
          if (is_wanted && sample + s < samples) *target = values[s];
        }
      } else if (!is_aligned) {
        store_unaligned(out + first * job.out.stride, job.out.stride,
                        min(warp_columns, columns - first), min(plan.lanes * kPack, samples - base),
                        plan.lanes * kPack, values);
      } else if (is_wanted) {
        *reinterpret_cast<Pack<T, kPack>*>(out + column * job.out.stride + own_sample) = values;
      }
    }
  }
  source.report();
}

template <class T, class Source>
cudaError_t transpose(const Launch& launch, const TransposePackedPlan& plan, const Source& source) {
  constexpr int kPack = 16 / sizeof(T);
  const Job& whole = launch.job;
  cudaError_t error = cudaSuccess;
  for (int64_t first = 0; error == cudaSuccess && first < whole.samples;
       first += plan.samples_per_round) {
    Launch round = launch;
    Job& job = round.job;
    job.samples = std::min(plan.samples_per_round, whole.samples - first);
    job.in.data = whole.in.at<T>(0, first);
    job.out.data = whole.out.at<T>(0, first);
    if (plan.scratch_bytes > 0) {
      const int64_t pitch = round_up(job.samples, kPack);
      const Copy copy{{job.in.data, job.in.group_stride, job.in.stride, job.in.sample_stride},
                      {launch.scratch, job.k * pitch, pitch, 1},
                      job.groups,
                      job.k,
                      job.samples,
                      pitch};
      error = copy_matrices({copy}, job.dtype, launch.queue);
      job.in = {launch.scratch, job.k * pitch, 1, pitch};
    }
    if (error != cudaSuccess) break;
    error = run_plan(transpose_packed_kernel<T, Source>, round, plan, source,
                     static_cast<Sum<T>>(job.scale()), whole.samples % kPack == 0);
  }
  return error;
}

}  // namespace sjlt::cuda
