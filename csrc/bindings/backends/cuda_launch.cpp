#include "bindings/backends/cuda_launch.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <torch/version.h>

#include <array>

#define SJLT_TORCH_VERSION (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)

namespace sjlt::bindings {
namespace {

// A thread's first product on a device makes its cuBLAS handle, which a graph's capture forbids.
bool& has_used_cublas() {
  thread_local std::array<bool, C10_COMPILE_TIME_MAX_GPUS> by_device{};
  return by_device.at(c10::cuda::current_device());
}

void multiply_unrounded(at::Tensor sums, const at::Tensor& left, const at::Tensor& right) {
#if SJLT_TORCH_VERSION >= 208
  at::mm_out(sums, left, right, at::kFloat);
#else
  TORCH_INTERNAL_ASSERT(false, "the planner offers this only from PyTorch 2.8 on");
#endif
}

}  // namespace

void launch(const Job& job, const Gpu& device, const cuda::DensePlan& plan, const Matrix& matrix) {
  constexpr std::array kTypes{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  const auto options = at::TensorOptions(at::kCUDA).dtype(kTypes[static_cast<int>(job.dtype)]);
  const at::Tensor signs = at::zeros({job.d + 1, job.k}, options).narrow(0, 0, job.d);
  const at::Tensor right = plan.transposed ? signs.t() : signs;
  const auto rows = [&](void* data, const View& like, int64_t width, at::ScalarType type) {
    return at::from_blob(data, {job.samples, width}, {like.sample_stride, like.stride},
                         options.dtype(type));
  };
  const at::Tensor left = rows(job.in.data, job.in, right.size(0), signs.scalar_type());
  const c10::DataPtr sums =
      scratch_space(plan.has_sums ? job.projected_elements() * sum_bytes(job.dtype) : 0);
  const auto multiply = [&] {
    if (plan.has_sums) {
      multiply_unrounded(rows(sums.get(), job.out, job.k, at::kFloat), left, right);
    } else {
      rows(job.out.data, job.out, right.size(1), signs.scalar_type())
          .addmm_(left, plan.copies_signs ? right.contiguous() : right, 0, job.scale());
    }
  };
  check_launch(
      cuda::run({job, signs.data_ptr(), device.queue()}, plan, matrix, sums.get(), multiply));
  has_used_cublas() = true;
}

cuda::Planner planner_for(const Job& job, uint64_t offset, const Gpu& device, size_t pieces) {
  cuda::Planner planner(job, offset, device, static_cast<int>(pieces));
  if (at::globalContext().deterministicAlgorithms()) planner.sorts = cuda::Sorts::kAlways;
  planner.may_use_cublas = has_used_cublas() || !is_capturing();
  planner.float64_slowdown = device.float64_slowdown;
  planner.cublas_keeps_sums = SJLT_TORCH_VERSION >= 208;
#if SJLT_TORCH_VERSION >= 207
  planner.cublas_may_round = at::globalContext().allowFP16AccumulationCuBLAS();
#endif
  return planner;
}

}  // namespace sjlt::bindings
