// The two functions of the 0.1 interface, which are all that is public in sjlt._C.
#pragma once

#include <torch/csrc/Exceptions.h>

#include "bindings/operators/operators.h"
#include "bindings/python/casters.h"

namespace sjlt::bindings {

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
  return {tables_operator<kTransposed>().call(input, size, -1, indices, signs, 0, false)};
}

inline void define_legacy_functions(py::module_& module) {
  using pybind11::literals::operator""_a;
  using torch::wrap_pybind_function_no_gil;
  module.def("sjlt_projection_cuda", wrap_pybind_function_no_gil(call_0_1<false>), "x"_a,
             "indices"_a, "signs"_a, "proj_dim"_a, "c"_a, "threads"_a, "fixed_blocks"_a);
  module.def("sjlt_transpose_cuda", wrap_pybind_function_no_gil(call_0_1<true>), "y"_a, "indices"_a,
             "signs"_a, "original_dim"_a, "c"_a, "threads"_a, "fixed_blocks"_a);
}

}  // namespace sjlt::bindings
