#include "bindings/backends/cuda_launch.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <torch/version.h>

#include <array>

namespace sjlt::bindings {
namespace {

// A thread's first product on a device makes its cuBLAS handle, which a graph's capture forbids.
bool& has_used_cublas() {
  thread_local std::array<bool, C10_COMPILE_TIME_MAX_GPUS> by_device{};
  return by_device.at(c10::cuda::current_device());
}

}  // namespace

void launch(const Job& job, const Gpu& device, const cuda::DensePlan& plan, const Matrix& matrix) {
  constexpr std::array kTypes{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  const auto options = at::TensorOptions(at::kCUDA).dtype(kTypes[static_cast<int>(job.dtype)]);
  const at::Tensor signs = at::zeros({job.d + 1, job.k}, options).narrow(0, 0, job.d);
  const at::Tensor right = plan.transposed ? signs.t() : signs;
  const auto rows = [&](const View& of, int64_t width) {
    return at::from_blob(of.data, {job.samples, width}, {of.sample_stride, of.stride}, options);
  };
  check_launch(cuda::run({job, signs.data_ptr(), device.queue()}, plan, matrix, [&] {
    rows(job.out, right.size(1)).addmm_(rows(job.in, right.size(0)), right, 0, job.scale());
  }));
  has_used_cublas() = true;
}

cuda::Planner planner_for(const Job& job, uint64_t offset, const Gpu& device, size_t pieces) {
  cuda::Planner planner(job, offset, device, static_cast<int>(pieces));
  if (at::globalContext().deterministicAlgorithms()) planner.sorts = cuda::Sorts::kAlways;
  planner.may_use_cublas = has_used_cublas() || !is_capturing();
  planner.float64_slowdown = device.float64_slowdown;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 7
  planner.cublas_may_round = at::globalContext().allowFP16AccumulationCuBLAS();
#endif
  return planner;
}

}  // namespace sjlt::bindings
