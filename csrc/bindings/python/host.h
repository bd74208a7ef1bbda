// Helps the thread that drives a model, which sets the pace unless the batches are large.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/python_variable.h>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace sjlt::bindings {

// For the calling thread alone, whereas torch.set_num_threads changes the whole process. Returns
// the earlier count.
inline int set_own_threads([[maybe_unused]] int count) {
  const int earlier = at::get_num_threads();  // first, as a thread's first call sets its count
#ifdef _OPENMP
  omp_set_num_threads(count);
#endif
  return earlier;
}

// Whether any tensor among a call's arguments, or in a list or tuple among them, has one of these
// ids or this attribute. In Python, asking this takes as long as many of those calls do.
inline bool has_marked_tensor(const py::tuple& args, const py::dict& kwargs, const py::dict& ids,
                              const py::str& attribute) {
  const auto is_marked = [&](py::handle value) {
    if (!PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)))
      return false;
    return ids.contains(reinterpret_cast<uintptr_t>(value.ptr())) || py::hasattr(value, attribute);
  };
  const auto holds_marked = [&](py::handle value) {
    if (!PyList_CheckExact(value.ptr()) && !PyTuple_CheckExact(value.ptr()))
      return is_marked(value);
    for (const py::handle item : value) {
      if (is_marked(item)) return true;
    }
    return false;
  };
  for (const py::handle value : args) {
    if (holds_marked(value)) return true;
  }
  for (const auto& [name, value] : kwargs) {
    if (holds_marked(value)) return true;
  }
  return false;
}

inline void define_host_functions(py::module_& module) {
  module.def("_set_own_threads", set_own_threads);
  module.def("_has_marked_tensor", has_marked_tensor);
}

}  // namespace sjlt::bindings
