// The operator sjlt::project_list. Each tensor is flattened behind its first dimension, and meets
// the matrix from its own offset on. The result is the sum of their projections. Unless it is
// `unrounded`, it has the dtype of the tensors' concatenation.
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include "bindings/call.h"
#include "bindings/lists/cpu_list.h"
#include "bindings/lists/cuda_list.h"
#include "bindings/operators/operators.h"

namespace sjlt::bindings {
namespace {

using Table = std::optional<at::Tensor>;

void check_list(at::TensorList inputs, size_t offsets, const Table& indices, const Table& signs) {
  TORCH_CHECK_VALUE(indices.has_value() == signs.has_value(), "give both tables, or neither");
  TORCH_CHECK_VALUE(!inputs.empty() && inputs.size() == offsets,
                    "there must be at least one tensor, and an offset for each");
  for (const at::Tensor& input : inputs) {
    check_same_device("every tensor", input, inputs[0]);
    TORCH_CHECK_VALUE(input.dim() > 0 && input.sym_size(0) == inputs[0].sym_size(0),
                      "the tensors must share their first dimension");
  }
}

at::Tensor flattened(const at::Tensor& input) {
  return input.dim() == 1 ? input.unsqueeze(1) : input.flatten(1);
}

at::Tensor as_result(const at::Tensor& sums, at::TensorList inputs, bool unrounded) {
  if (unrounded) return sums;
  at::ScalarType type = inputs[0].scalar_type();
  for (const at::Tensor& input : inputs) type = c10::promoteTypes(type, input.scalar_type());
  return sums.to(type);
}

// One call for each tensor. This serves other devices, and whatever differentiates or batches.
// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInt by value.
at::Tensor project_each(at::TensorList inputs, c10::SymIntArrayRef offsets, c10::SymInt k,
                        int64_t c, c10::SymInt seed, const std::optional<at::Tensor>& seed_tensor,
                        const Table& indices, const Table& signs, bool unrounded) {
  check_list(inputs, offsets.size(), indices, signs);
  at::Tensor total;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor input = flattened(inputs[i]);
    const at::Tensor term =
        indices && signs
            ? tables_operator<false>().call(input, k, 1, *indices, *signs, offsets[i], true)
            : seeded_operator<false>().call(input, k, 1, c, seed, seed_tensor, offsets[i], true);
    total = total.defined() ? total.add(term) : term;
  }
  return as_result(total, inputs, unrounded);
}
// NOLINTEND(performance-unnecessary-value-param)

at::Tensor project_or_record(c10::DispatchKeySet keys, at::TensorList inputs,
                             c10::SymIntArrayRef offsets, c10::SymInt k, int64_t c,
                             c10::SymInt seed, const std::optional<at::Tensor>& seed_tensor,
                             const Table& indices, const Table& signs, bool unrounded) {
  const auto has_tangent = [](const at::Tensor& input) { return input._fw_grad(0).defined(); };
  if (torch::autograd::compute_requires_grad(inputs) ||
      std::any_of(inputs.begin(), inputs.end(), has_tangent)) {
    return project_each(inputs, offsets, std::move(k), c, std::move(seed), seed_tensor, indices,
                        signs, unrounded);
  }
  static const auto handle = find_operator<decltype(project_each)>("sjlt::project_list");
  const at::AutoDispatchBelowADInplaceOrView guard;
  return handle.redispatch(keys & c10::after_ADInplaceOrView_keyset, inputs, offsets, std::move(k),
                           c, std::move(seed), seed_tensor, indices, signs, unrounded);
}

at::Tensor project_on_cpu(at::TensorList inputs, at::IntArrayRef offsets, int64_t k, int64_t c,
                          int64_t seed, const std::optional<at::Tensor>& seed_tensor,
                          const Table& indices, const Table& signs, bool unrounded) {
  check_list(inputs, offsets.size(), indices, signs);
  if (indices)
    return project_each(inputs, c10::fromIntArrayRefSlow(offsets), k, c, seed, seed_tensor, indices,
                        signs, unrounded);
  const Seed matrix = checked_seed(inputs[0], seed, seed_tensor, 0);
  return as_result(project_list_on_cpu(inputs, offsets, k, c, matrix), inputs, unrounded);
}

#ifdef SJLT_WITH_CUDA
at::Tensor project_on_cuda(at::TensorList inputs, at::IntArrayRef offsets, int64_t k, int64_t c,
                           int64_t seed, const std::optional<at::Tensor>& seed_tensor,
                           const Table& indices, const Table& signs, bool unrounded) {
  check_list(inputs, offsets.size(), indices, signs);
  if (inputs[0].size(0) == 0) {
    return project_each(inputs, c10::fromIntArrayRefSlow(offsets), k, c, seed, seed_tensor, indices,
                        signs, unrounded);
  }
  const c10::DeviceGuard guard(inputs[0].device());
  if (indices) c = indices->size(-1);
  int64_t end = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t d = inputs[i].numel() / inputs[0].size(0);
    check_matrix_sizes(d, k, c, offsets[i]);
    if (indices) end = std::max(end, offsets[i] + std::min(d, INT64_MAX - offsets[i]));
  }
  const auto project = [&](const Matrix& matrix) {
    CudaList list(inputs, k, c, matrix, unrounded);
    return as_result(list.project(offsets), inputs, unrounded);
  };
  if (!indices || !signs) return project(checked_seed(inputs[0], seed, seed_tensor, 0));
  const TableTensors tables(inputs[0], *indices, *signs, 0, end);
  CudaBackend::check_rows(*indices, k);
  return project(tables.view());
}
#endif

}  // namespace

TORCH_LIBRARY_IMPL(sjlt, CompositeExplicitAutograd, library) {
  library.impl("project_list", project_each);
}
TORCH_LIBRARY_IMPL(sjlt, FuncTorchBatched, library) { library.impl("project_list", project_each); }
TORCH_LIBRARY_IMPL(sjlt, Autograd, library) { library.impl("project_list", project_or_record); }
TORCH_LIBRARY_IMPL(sjlt, CPU, library) { library.impl("project_list", project_on_cpu); }
#ifdef SJLT_WITH_CUDA
TORCH_LIBRARY_IMPL(sjlt, CUDA, library) { library.impl("project_list", project_on_cuda); }
#endif

}  // namespace sjlt::bindings
