// Calls on sparse matrices. PyTorch cannot trace those, so these are functions and not operators.
// Each throws a ValueError if the pattern is malformed.
#pragma once

#include "bindings/call.h"

namespace sjlt::bindings {

// Python's Pattern.
struct PatternArguments {
  bool compressed;
  at::Tensor major;
  at::Tensor minor;
  int64_t lines;
  int64_t length;
};

// Whether the next two functions would be the quickest way to the result, were the samples lines.
bool prefers_lines(int64_t samples, int64_t entries, int64_t k, int64_t c, bool to_csr,
                   bool on_cuda);

// Each line of a compressed pattern is a sample. The result is (lines, k).
// The host waits for the check, so a pattern that is known to be well formed may go without.
at::Tensor project_lines(const PatternArguments& pattern, const at::Tensor& values,
                         const MatrixArguments& matrix, bool unrounded, bool check);

// The same as a CSR matrix: its row starts, columns and values.
std::tuple<at::Tensor, at::Tensor, at::Tensor> project_lines_to_csr(const PatternArguments& pattern,
                                                                    const at::Tensor& values,
                                                                    const MatrixArguments& matrix,
                                                                    bool unrounded);

// The same on the CPU for any pattern, with the samples along either axis of input and result.
std::tuple<at::Tensor, at::Tensor, at::Tensor> project_to_csr_on_cpu(
    const PatternArguments& pattern, const at::Tensor& values, const MatrixArguments& matrix,
    bool unrounded, bool samples_are_lines, bool samples_first);

// Unscaled sums in float64, (samples, k) or else (k, samples).
at::Tensor scatter_entries(const PatternArguments& pattern, const at::Tensor& values,
                           const MatrixArguments& matrix, bool samples_are_lines,
                           bool samples_first, bool check);

// (groups, lines, inner) and (groups, length, inner) to (groups, entries), or all without groups.
// Only a pattern that is known to be well formed may go without the check.
at::Tensor sample_product(const PatternArguments& pattern, const at::Tensor& a, const at::Tensor& b,
                          bool check);

// The same without groups, as a CSR tensor with its own copy of the indices.
at::Tensor sample_to_csr(const PatternArguments& pattern, const at::Tensor& a, const at::Tensor& b);

// PyTorch's constructor, without its checks or the cost of reaching it from Python.
at::Tensor csr_tensor(const at::Tensor& starts, const at::Tensor& columns, const at::Tensor& values,
                      const std::vector<int64_t>& shape);

}  // namespace sjlt::bindings
