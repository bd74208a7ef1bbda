// Lets tests and benchmarks see and force the choice of kernel.
#pragma once

#include <ATen/Context.h>
#include <torch/csrc/Exceptions.h>

#include "bindings/backends/cuda_backend.h"
#include "bindings/python/casters.h"
#include "cpu/kernels.h"
#include "cuda/plan/planner.h"
#include "cuda/plan/sparse.h"

namespace sjlt::bindings {

using pybind11::literals::operator""_a;
using Limits = std::array<int, 6>;  // the fields of cuda::Device

// The fields that tell one kind of plan from another, or that tests put a limit on.
inline py::dict describe(const cuda::Grid& /*plan*/) { return {}; }
template <class Plan, class = decltype(Plan::lanes)>
py::dict describe(const Plan& plan) {
  return py::dict("lanes"_a = plan.lanes);
}
inline py::dict describe(const cuda::ProjectStagedPlan& plan) {
  const cuda::Staging& staging = plan.staging;
  return py::dict("lanes"_a = plan.lanes, "windows"_a = staging.windows, "teams"_a = staging.teams,
                  "stages"_a = staging.stages);
}
inline py::dict describe(const cuda::ProjectPairedPlan& plan) {
  return py::dict("lanes"_a = plan.lanes, "teams"_a = plan.teams, "run"_a = plan.run);
}
inline py::dict describe(const cuda::ScatterStagedPlan& plan) {
  return py::dict("replicas"_a = plan.replicas);
}
inline py::dict describe(const cuda::SortedStagedPlan& plan) {
  return py::dict("lanes"_a = plan.lanes, "columns_per_round"_a = plan.columns_per_round,
                  "partial_bytes"_a = plan.partial_bytes);
}
inline py::dict describe(const cuda::SortedDirectPlan& plan) {
  return py::dict("is_ragged"_a = plan.is_ragged, "columns_per_round"_a = plan.columns_per_round,
                  "partial_bytes"_a = plan.partial_bytes);
}
inline py::dict describe(const cuda::SortedWidePlan& plan) {
  return py::dict("lanes"_a = plan.lanes, "is_ragged"_a = plan.is_ragged, "merges"_a = plan.merges,
                  "copied_samples"_a = plan.copied_samples,
                  "columns_per_round"_a = plan.columns_per_round,
                  "partial_bytes"_a = plan.partial_bytes);
}

inline bool is_interleaved(const cuda::TiledGrid& grid) { return grid.interleaved > 1; }
inline bool is_interleaved(const cuda::Grid& /*grid*/) { return false; }

template <class Plan>
py::list describe_candidates(const cuda::Planner& planner) {
  cuda::Candidates<Plan> all;
  add_candidates(planner, all);
  py::list described;
  for (const cuda::Candidate<Plan>& each : all) {
    const cuda::Grid& grid = cuda::grid_of(each.plan);
    described.append(py::dict(
        "samples"_a = grid.variant.samples, "items"_a = grid.variant.items,
        "packed"_a = grid.variant.packed, "threads"_a = grid.threads, "blocks"_a = grid.blocks,
        "splits"_a = grid.splits, "shared_bytes"_a = grid.shared_bytes,
        "scratch_bytes"_a = grid.scratch_bytes, "cost"_a = each.cycles,
        "kernel"_a = std::visit([](const auto& plan) { return plan.kName; }, each.plan),
        "interleaved"_a =
            std::visit([](const auto& plan) { return is_interleaved(plan); }, each.plan),
        **std::visit([](const auto& plan) { return describe(plan); }, each.plan)));
  }
  return described;
}

// Takes meta tensors too, so that plans can be studied for any size and any GPU without either.
inline py::list list_plans(const at::Tensor& input, int64_t size, int64_t dim, int64_t c,
                           int64_t offset, bool transposed, bool tables, const Limits& limits,
                           int pieces, int float64_slowdown) {
  const Call call = prepare_call(input, size, dim, c, offset, transposed, false);
  TORCH_CHECK_VALUE(call.output.numel() > 0, "an empty input needs no plan");
  cuda::Planner planner(call.job, offset, sjlt::bit_cast<cuda::Device>(limits), pieces);
  if (at::globalContext().deterministicAlgorithms()) planner.sorts = cuda::Sorts::kAlways;
  planner.float64_slowdown = float64_slowdown;
  if (tables) {
    return transposed ? describe_candidates<cuda::TransposeTablesPlan>(planner)
                      : describe_candidates<cuda::ProjectTablesPlan>(planner);
  }
  return transposed ? describe_candidates<cuda::TransposePlan>(planner)
                    : describe_candidates<cuda::ProjectPlan>(planner);
}

inline bool uses_panels(int64_t lines, int64_t length, int64_t entries, int64_t inner,
                        const Limits& limits) {
  const SampledJob job{
      {true, {}, {}, lines, length, entries}, {}, {}, nullptr, 1, inner, DType::kFloat32};
  return cuda::plan_panels(job, sjlt::bit_cast<cuda::Device>(limits)).has_value();
}

inline void define_test_hooks(py::module_& module) {
  module.def("_plans", torch::wrap_pybind_function(list_plans), "input"_a, "size"_a, "dim"_a, "c"_a,
             "offset"_a, "transposed"_a, "tables"_a, "limits"_a, "pieces"_a,
             "float64_slowdown"_a = cuda::kHopperFloat64Slowdown);
  module.def("_uses_panels", uses_panels);
  module.def("_force_plan", cuda::force_plan);
  module.def("_instruction_sets", cpu::instruction_sets);
  module.def("_use_instruction_set", cpu::use_instruction_set);
#ifdef SJLT_WITH_CUDA
  module.def("_gpu_limits", [] { return sjlt::bit_cast<Limits>(CudaBackend::limits_of(0)); });
  module.def("_pretend_gpu_limits", [](const Limits& limits) {
    CudaBackend::pretend_limits(sjlt::bit_cast<cuda::Device>(limits));
  });
#endif
}

}  // namespace sjlt::bindings
