// What comes before and after a product with the whole matrix, which runs on the tensor cores.
#include "cuda/common/columns.cuh"
#include "cuda/common/sink.cuh"

namespace sjlt::cuda {
namespace {

// Tables may repeat a row in a column. If T cannot hold such a sum, a mark follows the matrix.
template <class T, class Source>
__global__ void write_signs_kernel(Job job, Source source, T* signs) {
  wait_for_earlier_kernels();
  const int64_t column = global_thread();
  if (column >= job.d) return;
  source.open().for_each_entry(column, [&](Entry each) {
    T& cell = signs[column * job.k + each.row];
    const Sum<T> sum = widen(cell) + each.sign;
    cell = narrow<T>(sum);
    if (widen(cell) != sum) signs[job.d * job.k] = narrow<T>(1);
  });
  source.report();
}

// The matrix's zeros spread a NaN or an infinity to all of a sample's outputs, so the first one
// shows it. A warp then computes that sample again from the entries alone, or all after a mark.
template <class T, class Source>
__global__ void confine_kernel(Job job, DensePlan plan, Source source, T* signs, Sum<T> scale) {
  wait_for_earlier_kernels();
  const int lane = threadIdx.x % kWarp;
  const int64_t own = global_thread() / kWarp * plan.samples_per_warp + lane;
  const bool is_spoilt =
      lane < plan.samples_per_warp && own < job.samples &&
      (!isfinite(widen(*job.out.at<T>(0, own))) || widen(signs[job.d * job.k]) != 0);
  for (uint32_t left = __ballot_sync(~0U, is_spoilt); left != 0; left &= left - 1) {
    const int64_t sample = own - lane + __ffs(left) - 1;
    const auto in = [&](int64_t position) { return widen(*job.in.at<T>(0, sample, position)); };
    for (int output = lane; output < (plan.transposed ? job.d : job.k); output += kWarp) {
      Sum<T> sum = 0;
      if (plan.transposed) {
        source.open().for_each_entry(output, [&](Entry each) { sum += each.sign * in(each.row); });
      } else if constexpr (std::is_same_v<Source, TableSource>) {  // whose entries may cancel
        for (int i = 0; i < job.d * job.c; ++i)
          if (source.tables.indices[i] == output) sum += source.tables.signs[i] * in(i / job.c);
      } else {
        for (int i = 0; i < job.d; ++i)
          if (const Sum<T> sign = widen(signs[i * job.k + output]); sign != 0) sum += sign * in(i);
      }
      *job.out.at<T>(0, sample, output) = narrow<T>(sum * scale);
    }
  }
}

}  // namespace

cudaError_t run(const Launch& launch, const DensePlan& plan, const Matrix& matrix, void* sums,
                const std::function<void()>& multiply) {
  return with_types(launch.job, matrix, [&](auto element, auto source) {
    using T = decltype(element);
    T* signs = static_cast<T*>(launch.scratch);
    cudaError_t error =
        enqueue(write_signs_kernel<T, decltype(source)>, ceil_div(launch.job.d, kDirectThreads),
                kDirectThreads, 0, launch.queue, launch.job, source, signs);
    if (error != cudaSuccess) return error;
    multiply();
    if (plan.has_sums) error = finish<T>({launch.job, sums, launch.queue}, 1);
    if (error != cudaSuccess) return error;
    return run_plan(confine_kernel<T, decltype(source)>, launch, plan, source, signs,
                    static_cast<Sum<T>>(launch.job.scale()));
  });
}

}  // namespace sjlt::cuda
