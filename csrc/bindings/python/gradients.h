// What the sketcher and GraSS call.
#pragma once

#include <pybind11/functional.h>

#include "bindings/gradients/feature_sums.h"
#include "bindings/gradients/masked.h"
#include "bindings/gradients/sketch_sum.h"
#include "bindings/python/casters.h"

namespace sjlt::bindings {

// As a function whose errors and warnings PyTorch can translate.
template <class Result, class... Arguments>
auto released(Result (SketchSum::*method)(Arguments...)) {
  return torch::wrap_pybind_function_no_gil(
      [method](SketchSum& sum, Arguments... arguments) { return (sum.*method)(arguments...); });
}

using ProductReceiver = std::function<void(int64_t, const at::Tensor&, const at::Tensor&)>;
using FormedReceiver = std::function<void(int64_t, const at::Tensor&)>;

inline void read_parts(const Convolved& convolved, const ProductReceiver& of_product,
                       const FormedReceiver& of_formed) {
  const auto as_factors = [&](int64_t first_sample, const Outer& product) {
    of_product(first_sample, product.rows, product.columns);
  };
  for_each_part(convolved, {as_factors, of_formed});
}

inline void define_gradient_functions(py::module_& module) {
  using torch::wrap_pybind_function;
  using torch::wrap_pybind_function_no_gil;
  py::class_<SketchSum>(module, "_SketchSum")
      .def(py::init<int64_t, bool>(), py::arg("max_bytes"), py::arg("is_simple"))
      .def("add", released(&SketchSum::add))
      .def("add_projection", released(&SketchSum::add_projection))
      .def("add_outer", released(&SketchSum::add_outer))
      .def("add_convolved", released(&SketchSum::add_convolved))
      .def("flush", released(&SketchSum::flush))
      .def("result", released(&SketchSum::result));
  module.def("_read_parts", wrap_pybind_function(read_parts));
  module.def("_shrunk", wrap_pybind_function_no_gil(shrunk));
  module.def("_finished", wrap_pybind_function_no_gil(finished));
  module.def("_feature_sums", wrap_pybind_function_no_gil(feature_sums));
  module.def("_both_feature_sums", wrap_pybind_function_no_gil(both_feature_sums));
  module.def("_add_unformed", wrap_pybind_function_no_gil(add_unformed));  // for tests

#ifdef SJLT_WITH_CUDA
  module.def("_can_gather_columns", can_gather_columns);
  module.def("_gather_columns", wrap_pybind_function_no_gil(gather_columns));
  module.def("_can_project_factored", can_project_factored);
  module.def("_project_factored", wrap_pybind_function_no_gil(project_factored));
#endif
}

}  // namespace sjlt::bindings
