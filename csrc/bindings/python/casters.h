// Reads Python's named tuples by the names of their fields.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/gradients/convolution.h"
#include "bindings/gradients/sides.h"
#include "bindings/sparse/sparse.h"

// The name is made once, since making it would take longer than the lookup.
#define SJLT_READ_FIELD(field)                                           \
  static const handle field##_name = PyUnicode_InternFromString(#field); \
  value.field = source.attr(field##_name).cast<decltype(value.field)>()

namespace pybind11::detail {

template <>
struct type_caster<sjlt::bindings::MatrixArguments> {
  PYBIND11_TYPE_CASTER(sjlt::bindings::MatrixArguments, const_name("Matrix"));

  bool load(handle source, bool /*convert*/) {
    SJLT_READ_FIELD(k);
    SJLT_READ_FIELD(c);
    SJLT_READ_FIELD(seed);
    SJLT_READ_FIELD(seed_tensor);
    SJLT_READ_FIELD(tables);
    SJLT_READ_FIELD(offset);
    return true;
  }
};

template <>
struct type_caster<sjlt::bindings::PatternArguments> {
  PYBIND11_TYPE_CASTER(sjlt::bindings::PatternArguments, const_name("Pattern"));

  bool load(handle source, bool /*convert*/) {
    SJLT_READ_FIELD(compressed);
    SJLT_READ_FIELD(major);
    SJLT_READ_FIELD(minor);
    SJLT_READ_FIELD(lines);
    SJLT_READ_FIELD(length);
    return true;
  }
};

template <>
struct type_caster<sjlt::bindings::Side> {
  PYBIND11_TYPE_CASTER(sjlt::bindings::Side, const_name("Side"));

  bool load(handle source, bool /*convert*/) {
    SJLT_READ_FIELD(size);
    SJLT_READ_FIELD(shrunk_size);
    SJLT_READ_FIELD(seed);
    SJLT_READ_FIELD(factors);
    return true;
  }
};

template <>
struct type_caster<sjlt::bindings::Convolved> {
  PYBIND11_TYPE_CASTER(sjlt::bindings::Convolved, const_name("Convolved"));

  bool load(handle source, bool /*convert*/) {
    SJLT_READ_FIELD(x);
    SJLT_READ_FIELD(delta);
    SJLT_READ_FIELD(kernel);
    SJLT_READ_FIELD(stride);
    SJLT_READ_FIELD(padding);
    SJLT_READ_FIELD(dilation);
    SJLT_READ_FIELD(groups);
    SJLT_READ_FIELD(max_bytes);
    SJLT_READ_FIELD(allows_tf32);
    return true;
  }
};

}  // namespace pybind11::detail

#undef SJLT_READ_FIELD
