// The extension module sjlt._C.
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/python/cells.h"
#include "bindings/python/gradients.h"
#include "bindings/python/host.h"
#include "bindings/python/legacy.h"
#include "bindings/python/test_hooks.h"
#include "bindings/scoring/scoring.h"
#include "bindings/scoring/storing.h"

namespace sjlt::bindings {
namespace {

// These reach the dispatcher some microseconds sooner than torch.ops does.
template <bool kTransposed>
at::Tensor call_seeded(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, int64_t seed,
                       const std::optional<at::Tensor>& seed_tensor, int64_t offset,
                       bool unrounded) {
  return seeded_operator<kTransposed>().call(input, size, dim, c, seed, seed_tensor, offset,
                                             unrounded);
}

template <bool kTransposed>
at::Tensor call_tables(const at::Tensor& input, int64_t size, int64_t dim,
                       const at::Tensor& indices, const at::Tensor& signs, int64_t offset,
                       bool unrounded) {
  return tables_operator<kTransposed>().call(input, size, dim, indices, signs, offset, unrounded);
}

// Whether all are dense float tensors, and no subclass, that have elements and share a batch size.
bool are_plain_pieces(const py::list& pieces) {
  int64_t batch = 0;
  for (const py::handle piece : pieces) {
    if (!THPVariable_CheckExact(piece.ptr())) return false;
    const at::Tensor& tensor = THPVariable_Unpack(piece.ptr());
    const at::ScalarType type = tensor.scalar_type();
    const bool is_float =
        type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
    if (!is_float || tensor.layout() != at::kStrided || tensor.is_nested() ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || tensor.dim() == 0 ||
        tensor.numel() == 0 || (batch > 0 && tensor.size(0) != batch)) {
      return false;
    }
    batch = tensor.size(0);
  }
  return batch > 0;
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using torch::wrap_pybind_function;
  using torch::wrap_pybind_function_no_gil;
  define_gradient_functions(module);
  define_host_functions(module);
  define_legacy_functions(module);
  define_test_hooks(module);

  py::module_ operators = module.def_submodule("_operators");
  operators.def("project", wrap_pybind_function_no_gil(call_seeded<false>));
  operators.def("transpose", wrap_pybind_function_no_gil(call_seeded<true>));
  operators.def("project_tables", wrap_pybind_function_no_gil(call_tables<false>));
  operators.def("transpose_tables", wrap_pybind_function_no_gil(call_tables<true>));

  module.def("_are_plain_pieces", are_plain_pieces);
  module.def("_prefers_lines", prefers_lines);
  module.def("_csr_tensor", wrap_pybind_function(csr_tensor));
  module.def("_project_lines", wrap_pybind_function_no_gil(project_lines));
  module.def("_project_lines_to_csr", wrap_pybind_function_no_gil(project_lines_to_csr));
  module.def("_project_to_csr_on_cpu", wrap_pybind_function_no_gil(project_to_csr_on_cpu));
  module.def("_scatter_entries", wrap_pybind_function_no_gil(scatter_entries));
  module.def("_sample_product", wrap_pybind_function_no_gil(sample_product));
  module.def("_sample_to_csr", wrap_pybind_function_no_gil(sample_to_csr));

  module.def("_block_sums", wrap_pybind_function_no_gil(block_sums));
  module.def("_round_rows", wrap_pybind_function_no_gil(round_rows));
  module.def("_to_digits", wrap_pybind_function_no_gil(to_digits));
  module.def("_add_code_products", wrap_pybind_function_no_gil(add_code_products));
  module.def("_packed_products", wrap_pybind_function_no_gil(packed_products));
  module.def("_float_products", wrap_pybind_function_no_gil(float_products));
  module.def("_top_places", wrap_pybind_function_no_gil(top_places));
  module.def("_read_cells", read_cells);
  module.def("_checksums_of_parts", checksums_of_parts);

#ifdef SJLT_WITH_CUDA
  module.attr("_with_cuda") = true;
#else
  module.attr("_with_cuda") = false;
#endif
}

}  // namespace sjlt::bindings
