// Turns tensors into the plain structs that the back ends take.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/job.h"
#include "core/matrix.h"

namespace sjlt::bindings {

// A job, with the tensors that keep its memory alive.
struct Call {
  at::Tensor input;
  at::Tensor output;
  Job job;
};

// Python's Matrix. Tables define it if there are any, else the seed tensor, else the seed.
struct MatrixArguments {
  int64_t k;
  int64_t c;
  int64_t seed;
  std::optional<at::Tensor> seed_tensor;
  std::optional<std::pair<at::Tensor, at::Tensor>> tables;
  int64_t offset;
};

// Whether it has elements, and a kernel may use its memory without autograd or a transform knowing.
bool is_plain_memory(const at::Tensor& tensor);

DType dtype_of(const at::Tensor& tensor);
// The dtype that a tensor's sums are kept in.
at::ScalarType sum_type(const at::Tensor& tensor);
// Of a tensor with up to three dimensions.
View view_of(const at::Tensor& tensor);
// Of a tensor flattened behind its first dimension, if that needs no copy.
std::optional<View> view_as_rows(const at::Tensor& tensor);

// Of a tensor as (first dimension, rows, columns), if that needs no copy. Also gives the columns.
std::optional<std::pair<View, int64_t>> view_as_matrices(const at::Tensor& tensor);

// Keeps a direct call of an operator within its memory. sjlt/_checks.py words the errors for users.
void check_matrix_sizes(int64_t d, int64_t k, int64_t c, int64_t offset);
void check_same_device(const char* name, const at::Tensor& tensor, const at::Tensor& input);

// The seeded matrix from column `offset` on.
Seed checked_seed(const at::Tensor& input, int64_t seed,
                  const std::optional<at::Tensor>& seed_tensor, int64_t offset);

// Tables in the form that the kernels read, for d columns from `offset` on.
class TableTensors {
 public:
  TableTensors(const at::Tensor& input, const at::Tensor& indices, const at::Tensor& signs,
               int64_t offset, int64_t d);
  Tables view() const;

 private:
  at::Tensor indices_;
  at::Tensor signs_;
  int64_t offset_;
};

// The order of the input's dimensions in memory, with `dim` last, if that order spares a copy of
// the input.
std::optional<at::DimVector> better_order(const at::Tensor& input, int64_t dim);
// A contiguous tensor whose dimension order[i] is dimension i of this one.
at::Tensor in_original_order(const at::Tensor& tensor, at::IntArrayRef order);

// Checks the input and allocates the output. It copies the input only if its other dimensions
// cannot be described by two strides.
Call prepare_call(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, int64_t offset,
                  bool transposed, bool unrounded);

// A projection of d columns into (samples, k) sums, which are rounded if they have 16 bits. Its
// input is still to be filled in.
Job job_into(const at::Tensor& sums, int64_t d, int64_t c, DType dtype);

}  // namespace sjlt::bindings
