// Reads cells and takes checksums without the GIL, so that many threads can do so at once.
#pragma once

#include <ATen/Parallel.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <system_error>

#include "cpu/cells.h"

namespace sjlt::bindings {

inline bool is_flat(const pybind11::buffer_info& buffer) {
  return buffer.ndim == 1 && (buffer.size <= 1 || buffer.strides[0] == buffer.itemsize);
}

// `numbers` is a flat array of rising int64, and `out` a flat array of bytes for those cells.
inline bool read_cells(int descriptor, int64_t cell_bytes, int64_t cells_start,
                       std::optional<int64_t> checksums_start, const pybind11::buffer& numbers,
                       const pybind11::buffer& out) {
  const pybind11::buffer_info wanted = numbers.request();
  const pybind11::buffer_info target = out.request(true);
  if (!is_flat(wanted) || wanted.itemsize != 8 || !is_flat(target) || cell_bytes < 1 ||
      target.size * target.itemsize != wanted.size * cell_bytes) {
    throw pybind11::value_error("out must be flat, with one cell for each int64 in numbers");
  }
  const auto* first = static_cast<const int64_t*>(wanted.ptr);
  const int64_t* last = first + wanted.size;
  if (std::adjacent_find(first, last, std::greater_equal<>()) != last) {
    throw pybind11::value_error("the numbers of the cells must rise");
  }
  try {
    const pybind11::gil_scoped_release without_gil;
    return cpu::read_cells({descriptor, cell_bytes, cells_start, checksums_start}, first,
                           wanted.size, static_cast<uint8_t*>(target.ptr));
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw pybind11::error_already_set();
  }
}

// The CRC-32 of each of the `count` equal parts of a flat array.
inline std::vector<uint32_t> checksums_of_parts(const pybind11::buffer& array, int64_t count) {
  constexpr int64_t kMinTaskBytes = int64_t{1} << 18;
  const pybind11::buffer_info source = array.request();
  if (!is_flat(source) || count < 1 || source.size % count != 0)
    throw pybind11::value_error("the array must be flat, and have so many equal parts");
  const auto* data = static_cast<const uint8_t*>(source.ptr);
  const int64_t bytes = source.size / count * source.itemsize;
  std::vector<uint32_t> checksums(count);
  const pybind11::gil_scoped_release without_gil;
  at::parallel_for(0, count, 1 + kMinTaskBytes / (1 + bytes), [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part)
      checksums[part] = cpu::crc32(data + part * bytes, bytes, 0);
  });
  return checksums;
}

}  // namespace sjlt::bindings
