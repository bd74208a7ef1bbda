// The extension module sjlt._C. Only the two functions of the 0.1 interface are public.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/call.h"
#include "bindings/grass.h"
#include "bindings/operators.h"
#include "bindings/sparse.h"
#include "cpu/kernels.h"
#include "cuda/plan/sparse.h"

namespace sjlt::bindings {
namespace {

using pybind11::literals::operator""_a;

// These reach the dispatcher some microseconds sooner than torch.ops does.
template <bool kTransposed>
at::Tensor call_seeded(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, int64_t seed,
                       const std::optional<at::Tensor>& spec, int64_t offset, bool unrounded) {
  return seeded_operator<kTransposed>().call(input, size, dim, c, seed, spec, offset, unrounded);
}

template <bool kTransposed>
at::Tensor call_tables(const at::Tensor& input, int64_t size, int64_t dim,
                       const at::Tensor& indices, const at::Tensor& signs, int64_t offset,
                       bool unrounded) {
  return tables_operator<kTransposed>().call(input, size, dim, indices, signs, offset, unrounded);
}

template <bool kTransposed>
std::vector<at::Tensor> call_0_1(const at::Tensor& input, const at::Tensor& indices,
                                 const at::Tensor& signs, int64_t size, int64_t c, int64_t threads,
                                 int64_t fixed_blocks) {
  const int64_t d = kTransposed ? size : input.size(-1);
  TORCH_CHECK_VALUE(indices.sizes().equals({d, c}), "indices must have shape [", d, ", ", c,
                    "], but has ", indices.sizes());
  TORCH_CHECK_VALUE(threads >= 1 && fixed_blocks >= 1,
                    "threads and fixed_blocks must be at least 1, but are ", threads, " and ",
                    fixed_blocks);
  return {call_tables<kTransposed>(input, size, -1, indices, signs, 0, false)};
}

py::dict describe_plan(const cuda::Plan& plan) {
  const cuda::Staging& staging = plan.staging;
  return py::dict(
      "kernel"_a = std::array{"direct", "staged", "spread"}[static_cast<int>(plan.kernel)],
      "samples"_a = plan.variant.samples, "items"_a = plan.variant.items,
      "packed"_a = plan.variant.packed, "threads"_a = plan.threads, "blocks"_a = plan.blocks,
      "lanes"_a = plan.lanes, "parts"_a = plan.parts, "splits"_a = plan.splits,
      "split_size"_a = plan.split_size, "replicas"_a = plan.replicas, "windows"_a = staging.windows,
      "teams"_a = staging.teams, "run"_a = staging.run, "stages"_a = staging.stages,
      "shared_bytes"_a = plan.shared_bytes, "scratch_bytes"_a = plan.scratch_bytes,
      "cost"_a = plan.cost);
}

// Takes meta tensors too, so that plans can be studied for any size and any GPU without either.
py::list list_plans(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, uint64_t offset,
                    bool transposed, bool tables, const std::array<int, 4>& limits, int pieces) {
  const Call call = prepare_call(input, size, dim, c, transposed, false);
  TORCH_CHECK_VALUE(call.output.numel() > 0, "an empty input needs no plan");
  using cuda::Operation;
  const Operation forward = tables ? Operation::kProjectTables : Operation::kProject;
  const Operation back = tables ? Operation::kTransposeTables : Operation::kTranspose;
  py::list plans;
  for (const cuda::Plan& plan :
       cuda::candidate_plans(transposed ? back : forward, call.job, offset,
                             {limits[0], limits[1], limits[2], limits[3]}, pieces)) {
    plans.append(describe_plan(plan));
  }
  return plans;
}

bool uses_panels(int64_t lines, int64_t length, int64_t entries, int64_t inner,
                 const std::array<int, 4>& limits) {
  const Pattern pattern{true, {}, {}, lines, length, entries};
  return cuda::plan_panels({pattern, {}, {}, nullptr, 1, inner, DType::kFloat32},
                           {limits[0], limits[1], limits[2], limits[3]})
      .has_value();
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using torch::wrap_pybind_function;
  using torch::wrap_pybind_function_no_gil;
  module.def("sjlt_projection_cuda", wrap_pybind_function_no_gil(call_0_1<false>), "x"_a,
             "indices"_a, "signs"_a, "proj_dim"_a, "c"_a, "threads"_a, "fixed_blocks"_a);
  module.def("sjlt_transpose_cuda", wrap_pybind_function_no_gil(call_0_1<true>), "y"_a, "indices"_a,
             "signs"_a, "original_dim"_a, "c"_a, "threads"_a, "fixed_blocks"_a);

  module.def("_project", wrap_pybind_function_no_gil(call_seeded<false>));
  module.def("_transpose", wrap_pybind_function_no_gil(call_seeded<true>));
  module.def("_project_tables", wrap_pybind_function_no_gil(call_tables<false>));
  module.def("_transpose_tables", wrap_pybind_function_no_gil(call_tables<true>));
  module.def("_project_factored", wrap_pybind_function_no_gil(project_factored));
  module.def("_gather_columns", wrap_pybind_function_no_gil(gather_columns));
  module.def("_csr_tensor", wrap_pybind_function(csr_tensor));
  module.def("_project_lines", wrap_pybind_function_no_gil(project_lines));
  module.def("_project_lines_to_csr", wrap_pybind_function_no_gil(project_lines_to_csr));
  module.def("_scatter_entries", wrap_pybind_function_no_gil(scatter_entries));
  module.def("_sample_product", wrap_pybind_function_no_gil(sample_product));

  module.def("_plans", wrap_pybind_function(list_plans));
  module.def("_uses_panels", uses_panels);
  module.def("_force_plan", cuda::force_plan);
  module.def("_instruction_sets", cpu::instruction_sets);
  module.def("_use_instruction_set", cpu::use_instruction_set);
#ifdef SJLT_WITH_CUDA
  module.attr("_with_cuda") = true;
#else
  module.attr("_with_cuda") = false;
#endif
}

}  // namespace sjlt::bindings
