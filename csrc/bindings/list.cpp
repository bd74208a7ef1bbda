// The operator sjlt::project_list. Each tensor is flattened behind its first dimension, and meets
// the matrix from its own offset on. The result is the sum of their projections, unrounded.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include <map>

#include "bindings/call.h"
#include "bindings/cpu_list.h"
#include "bindings/cuda_backend.h"
#include "bindings/operators.h"

namespace sjlt::bindings {
namespace {

void check_list(at::TensorList inputs, size_t offsets) {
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

at::Tensor plus(const at::Tensor& total, const at::Tensor& term) {
  return total.defined() ? total.add(term) : term;
}

// One call for each tensor. This serves other devices, and whatever differentiates or batches.
// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInt by value.
at::Tensor project_each(at::TensorList inputs, c10::SymIntArrayRef offsets, c10::SymInt k,
                        int64_t c, c10::SymInt seed, const std::optional<at::Tensor>& seed_tensor) {
  check_list(inputs, offsets.size());
  at::Tensor total;
  for (size_t i = 0; i < inputs.size(); ++i) {
    total = plus(total, seeded_operator<false>().call(flattened(inputs[i]), k, 1, c, seed,
                                                      seed_tensor, offsets[i], true));
  }
  return total;
}
// NOLINTEND(performance-unnecessary-value-param)

at::Tensor project_or_record(c10::DispatchKeySet keys, at::TensorList inputs,
                             c10::SymIntArrayRef offsets, c10::SymInt k, int64_t c,
                             c10::SymInt seed, const std::optional<at::Tensor>& seed_tensor) {
  const auto has_tangent = [](const at::Tensor& input) { return input._fw_grad(0).defined(); };
  if (torch::autograd::compute_requires_grad(inputs) ||
      std::any_of(inputs.begin(), inputs.end(), has_tangent)) {
    return project_each(inputs, offsets, std::move(k), c, std::move(seed), seed_tensor);
  }
  static const auto handle = find_operator<decltype(project_each)>("sjlt::project_list");
  const at::AutoDispatchBelowADInplaceOrView guard;
  return handle.redispatch(keys & c10::after_ADInplaceOrView_keyset, inputs, offsets, std::move(k),
                           c, std::move(seed), seed_tensor);
}

at::Tensor project_on_cpu(at::TensorList inputs, at::IntArrayRef offsets, int64_t k, int64_t c,
                          int64_t seed, const std::optional<at::Tensor>& seed_tensor) {
  check_list(inputs, offsets.size());
  return project_list_on_cpu(inputs, offsets, k, c, checked_seed(inputs[0], seed, seed_tensor, 0));
}

#ifdef SJLT_WITH_CUDA
// Pieces share a launch if they have one dtype, and their samples are aligned alike.
using Kind = std::tuple<DType, bool, int64_t>;

Kind kind_of(const Piece& piece, DType dtype) {
  const bool dense = piece.in.stride == 1;
  return {dtype, dense, dense ? piece.in.sample_stride * element_bytes(dtype) % 16 : 0};
}

at::Tensor project_pieces(const std::vector<Piece>& pieces, const at::Tensor& like, DType dtype,
                          int64_t k, int64_t c, const Seed& seed) {
  const at::ScalarType type = dtype == DType::kFloat64 ? at::kDouble : at::kFloat;
  at::Tensor sums = at::empty({like.size(0), k}, like.options().dtype(type));
  Job job = job_into(sums, 0, c, dtype);
  job.in = pieces[0].in;
  for (const Piece& piece : pieces) job.d += piece.d;
  if (pieces.size() > 1) {
    CudaBackend::project_list(job, pieces, seed);
  } else {
    job.in_end = job.end_of_input(job.d);
    CudaBackend::run(job, Seed{seed.value, seed.stored, pieces[0].offset}, false);
  }
  return sums;
}

at::Tensor project_together(at::TensorList inputs, at::IntArrayRef offsets, int64_t k, int64_t c,
                            int64_t seed, const std::optional<at::Tensor>& seed_tensor) {
  check_list(inputs, offsets.size());
  const c10::DeviceGuard guard(inputs[0].device());
  const Seed matrix = checked_seed(inputs[0], seed, seed_tensor, 0);
  const int64_t samples = inputs[0].size(0);
  at::Tensor total;
  std::map<Kind, std::vector<Piece>> waiting;
  const auto launch = [&](const Kind& kind, std::vector<Piece>& pieces) {
    if (pieces.empty()) return;
    total = plus(total, project_pieces(pieces, inputs[0], std::get<DType>(kind), k, c, matrix));
    pieces.clear();
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& input = inputs[i];
    const std::optional<View> view = view_as_rows(input);
    if (!view || samples == 0) {
      total = plus(total, project_each(input, c10::SymInt(offsets[i]), k, c, seed, seed_tensor));
      continue;
    }
    const int64_t d = input.numel() / samples;
    check_matrix_sizes(d, k, c, offsets[i]);
    const Piece piece{*view, d, static_cast<uint64_t>(offsets[i])};
    auto& [kind, pieces] = *waiting.try_emplace(kind_of(piece, dtype_of(input))).first;
    pieces.push_back(piece);
    if (pieces.size() == cuda::kMaxPieces) launch(kind, pieces);
  }
  for (auto& [kind, pieces] : waiting) launch(kind, pieces);
  return total;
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
TORCH_LIBRARY_IMPL(sjlt, CUDA, library) { library.impl("project_list", project_together); }
#endif

}  // namespace sjlt::bindings
