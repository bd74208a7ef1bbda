// Where a projection's sums go: to the output if one block saw all columns, and otherwise to
// partial sums that a second kernel adds in a fixed order.
#pragma once

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

template <class T>
struct Sink {
  void* data;
  int64_t split_stride;
  int64_t sample_stride;
  Sum<T> scale;
  bool unrounded;

  static Sink output(const Job& job) {
    return {job.out.data, 0, job.out.sample_stride, static_cast<Sum<T>>(job.scale()),
            job.unrounded};
  }
  static Sink partial_sums(const Launch& launch) {
    return {launch.scratch, launch.job.projected_elements(), launch.job.out.sample_stride, 1, true};
  }

  // Calls body(out, store), where `out` is laid out like the output, and store(wanted, target,
  // pack) scales, rounds and writes. The choice of type is made once, outside the body's loops.
  template <class Body>
  __device__ __forceinline__ void open(int64_t split, Body&& body) const {
    const auto store = [&](bool wanted, auto* target, const auto& sums) {
      using Out = std::remove_pointer_t<decltype(target)>;
      constexpr int kCount = sizeof(sums) / sizeof(Sum<T>);
      Pack<Out, kCount> values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = narrow<Out>(sums[i] * scale);
      if (!wanted) return;
      if (kCount == 1 || sample_stride == 1) {
        *reinterpret_cast<Pack<Out, kCount>*>(target) = values;
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) target[i * sample_stride] = values[i];
      }
    };
    if (std::is_same_v<T, Sum<T>> || unrounded) {
      body(static_cast<Sum<T>*>(data) + split * split_stride, store);
    } else {
      body(static_cast<T*>(data), store);
    }
  }

  // What was stored, if that went to the partial sums.
  __device__ Sum<T> partial(int64_t split, int64_t index) const {
    return static_cast<const Sum<T>*>(data)[split * split_stride + index];
  }

  template <int kCount>
  __device__ void store(int64_t split, int64_t index, const Pack<Sum<T>, kCount>& sums) const {
    open(split, [&](auto* out, auto store) { store(true, out + index, sums); });
  }
  __device__ void store(int64_t split, int64_t index, Sum<T> sum) const {
    store<1>(split, index, {{sum}});
  }
};

constexpr int kFinishThreads = 256;

// `lanes` threads share each output, which keeps the GPU busy when outputs are few.
template <class T, class Partial>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const Partial* partials, int64_t outputs, int splits, int lanes, Sink<T> sink) {
  auto* lane_sums = reinterpret_cast<Partial*>(shared_memory());
  const int block_outputs = kFinishThreads / lanes;
  int lane = threadIdx.x;
  const int64_t output = int64_t{blockIdx.x} * block_outputs + peel(lane, block_outputs);
  wait_for_earlier_kernels();
  Partial sum = 0;
  if (output < outputs) {
#pragma unroll 8
    for (int split = lane; split < splits; split += lanes)
      sum += partials[split * outputs + output];
  }
  if (lanes > 1) {
    lane_sums[threadIdx.x] = sum;
    __syncthreads();
    if (lane > 0) return;
    for (int other = 1; other < lanes; ++other)
      sum += lane_sums[other * block_outputs + threadIdx.x];
  }
  if (output < outputs) sink.store(0, output, static_cast<Sum<T>>(sum));
}

// Adds the partial sums in the scratch space into the output.
template <class T, class Partial = Sum<T>>
cudaError_t finish(const Launch& launch, int64_t splits) {
  const int64_t outputs = launch.job.projected_elements();
  int lanes = 1;  // with thousands of splits, the outputs are too few to fill the GPU
  while (lanes < (splits > 4096 ? 128 : 32) && 8 * lanes < splits) lanes *= 2;
  return enqueue(finish_kernel<T, Partial>, ceil_div(outputs * lanes, kFinishThreads),
                 kFinishThreads, kFinishThreads * sizeof(Partial), launch.queue,
                 static_cast<const Partial*>(launch.scratch), outputs, static_cast<int>(splits),
                 lanes, Sink<T>::output(launch.job));
}

// Launches a projection whose last parameter is its sink, and then adds up any partial sums.
template <class T, class Kernel, class Plan, class... Arguments>
cudaError_t run_projection(Kernel kernel, const Launch& launch, const Plan& plan,
                           const Arguments&... arguments) {
  const bool partial = plan.scratch_bytes > 0;
  const auto sink = partial ? Sink<T>::partial_sums(launch) : Sink<T>::output(launch.job);
  const cudaError_t error = run_plan(kernel, launch, plan, arguments..., sink);
  return error == cudaSuccess && partial ? finish<T>(launch, plan.splits) : error;
}

}  // namespace sjlt::cuda
