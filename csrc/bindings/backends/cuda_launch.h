// Chooses the plan for a job, and launches it.
#pragma once

#include "bindings/backends/cuda_device.h"
#include "cuda/plan/planner.h"

namespace sjlt::bindings {

template <class Plan, class... Arguments>
void launch(const Job& job, const Gpu& device, const Plan& plan, const Arguments&... arguments) {
  const c10::DataPtr scratch = scratch_space(cuda::grid_of(plan).scratch_bytes);
  check_launch(cuda::run({job, scratch.get(), device.queue()}, plan, arguments...));
}

void launch(const Job& job, const Gpu& device, const cuda::DensePlan& plan, const Matrix& matrix);

cuda::Planner planner_for(const Job& job, uint64_t offset, const Gpu& device, size_t pieces = 1);

template <class Plan, class Form>
void plan_and_launch(const Job& job, const Form& matrix, uint64_t offset) {
  const Gpu& device = current_device();
  const Plan plan = cuda::choose_plan<Plan>(planner_for(job, offset, device));
  if (const auto* dense = std::get_if<cuda::DensePlan>(&plan))
    return launch(job, device, *dense, Matrix{matrix});
  launch(job, device, plan, matrix);
}

}  // namespace sjlt::bindings
