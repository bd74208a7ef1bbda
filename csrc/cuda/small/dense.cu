// What comes before and after a product with the whole matrix, which runs on the tensor cores.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

template <class T>
__global__ void write_signs_kernel(Tiling tiling, Seed seed, T* signs) {
  wait_for_earlier_kernels();
  int64_t column = global_thread();
  const int row = peel(column, tiling.k);
  if (column >= tiling.d) return;
  const Entry entry = SeededMatrix(tiling, seed).entry(column, tiling.band_of(row));
  signs[global_thread()] = narrow<T>(entry.row == row ? entry.sign : 0);
}

// The matrix's zeros spread a NaN or an infinity to all of a sample's outputs, so the first one
// shows it. A warp then computes that sample again from the entries alone.
template <class T>
__global__ void confine_kernel(Job job, Tiling tiling, Seed seed, bool transposed, float scale) {
  wait_for_earlier_kernels();
  const int64_t own = global_thread();
  const int lane = threadIdx.x % kWarp;
  const bool is_spoilt = own < job.samples && !isfinite(widen(*job.out.at<T>(0, own)));
  for (uint32_t left = __ballot_sync(~0U, is_spoilt); left != 0; left &= left - 1) {
    const int64_t sample = own - lane + __ffs(left) - 1;
    const T* in = job.in.at<T>(0, sample);
    const SeededMatrix matrix(tiling, seed);
    for (int output = lane; output < (transposed ? job.d : job.k); output += kWarp) {
      float sum = 0;
      const int band = transposed ? 0 : tiling.band_of(output);
      if (transposed) {
        matrix.for_each_entry(output, [&](Entry each) { sum += each.sign * widen(in[each.row]); });
      }
      const TileRange tiles = tiling.cover(1);
      for (uint64_t tile = tiles.first; !transposed && tile < tiles.first + tiles.count; ++tile) {
        const int height = tiling.height(band);
        const int position = matrix.rotate(output - tiling.first_row(band),
                                           height - matrix.shift(tile, band), height);
        const int64_t column = tiling.first_column(tile) + position;
        if (position < tiling.width && is_below(column, job.d))
          sum += matrix.entry(column, band).sign * widen(in[column]);
      }
      *job.out.at<T>(0, sample, output) = narrow<T>(sum * scale);
    }
  }
}

}  // namespace

cudaError_t write_signs(const Launch& launch, const Seed& seed) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    return enqueue(write_signs_kernel<T>, ceil_div(launch.job.d * launch.job.k, kDirectThreads),
                   kDirectThreads, 0, launch.queue, tiling_of(launch.job, seed), seed,
                   static_cast<T*>(launch.scratch));
  };
  return launch.job.dtype == DType::kFloat16 ? run(Half{}) : run(BFloat16{});
}

cudaError_t confine_nans(const Launch& launch, const DensePlan& plan, const Seed& seed) {
  const Job& job = launch.job;
  return enqueue(job.dtype == DType::kFloat16 ? confine_kernel<Half> : confine_kernel<BFloat16>,
                 plan.blocks, plan.threads, 0, launch.queue, job, tiling_of(job, seed), seed,
                 plan.transposed, static_cast<float>(job.scale()));
}

}  // namespace sjlt::cuda
