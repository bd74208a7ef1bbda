// Calls on sparse matrices. PyTorch cannot trace those, so these are functions and not operators.
// Each returns nothing if the pattern is malformed, and leaves it to the caller to say how.
#pragma once

#include <ATen/core/Tensor.h>

namespace sjlt::bindings {

// The fields of Pattern in sjlt/_pattern.py: compressed, by_line, places, lines, length.
using PatternArguments = std::tuple<bool, at::Tensor, at::Tensor, int64_t, int64_t>;
// The fields of Matrix in sjlt/_matrix.py: k, c, seed, spec, tables, offset.
using MatrixArguments = std::tuple<int64_t, int64_t, int64_t, std::optional<at::Tensor>,
                                   std::optional<std::pair<at::Tensor, at::Tensor>>, int64_t>;

// Each line of a compressed pattern is a sample. The result is (lines, k).
std::optional<at::Tensor> project_lines(const PatternArguments& pattern, const at::Tensor& values,
                                        const MatrixArguments& matrix, bool unrounded);

// The same as a CSR matrix: its row starts, columns and values.
std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> project_lines_to_csr(
    const PatternArguments& pattern, const at::Tensor& values, const MatrixArguments& matrix,
    bool unrounded);

// Unscaled sums in float64, (samples, k) or else (k, samples).
std::optional<at::Tensor> scatter_entries(const PatternArguments& pattern, const at::Tensor& values,
                                          const MatrixArguments& matrix, bool samples_are_lines,
                                          bool samples_first);

// (groups, lines, inner) and (groups, length, inner) to (groups, entries), or all without groups.
// Only a pattern that is known to be well formed may go without the check.
std::optional<at::Tensor> sample_product(const PatternArguments& pattern, const at::Tensor& a,
                                         const at::Tensor& b, bool check);

// PyTorch's constructor, without its checks or the cost of reaching it from Python.
at::Tensor csr_tensor(const at::Tensor& starts, const at::Tensor& columns, const at::Tensor& values,
                      const std::vector<int64_t>& shape);

}  // namespace sjlt::bindings
