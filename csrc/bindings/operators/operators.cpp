// Defines the operators and gives them their CPU and CUDA kernels.
#include "bindings/operators/operators.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "bindings/backends/cpu_backend.h"
#include "bindings/backends/cuda_backend.h"
#include "bindings/call.h"
#include "bindings/operators/in_order.h"

namespace sjlt::bindings {
namespace {

// Calls apply(input, dim). A permuted view goes in the order of its memory, if the result is the
// smaller tensor to copy.
template <class Apply>
at::Tensor in_best_order(const at::Tensor& input, int64_t size, int64_t dim, const Apply& apply) {
  dim = c10::maybe_wrap_dim(dim, input.dim(), /*wrap_scalar=*/false);
  const auto order = size < input.size(dim) ? better_order(input, dim) : std::nullopt;
  return order ? in_original_order(apply(input.permute(*order), -1), *order) : apply(input, dim);
}

template <class Backend, bool kTransposed>
at::Tensor apply_seeded(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, int64_t seed,
                        const std::optional<at::Tensor>& seed_tensor, int64_t offset,
                        bool unrounded) {
  const c10::DeviceGuard guard(input.device());
  const Seed matrix = checked_seed(input, seed, seed_tensor, offset);
  return in_best_order(input, size, dim, [&](const at::Tensor& view, int64_t along) {
    const Call call = prepare_call(view, size, along, c, offset, kTransposed, unrounded);
    if (call.output.numel() > 0) Backend::run(call.job, matrix, kTransposed);
    return call.output;
  });
}

template <class Backend, bool kTransposed>
at::Tensor apply_tables(const at::Tensor& input, int64_t size, int64_t dim,
                        const at::Tensor& indices, const at::Tensor& signs, int64_t offset,
                        bool unrounded) {
  const c10::DeviceGuard guard(input.device());
  const TableTensors tables(input, indices, signs, offset, kTransposed ? size : input.size(dim));
  return in_best_order(input, size, dim, [&](const at::Tensor& view, int64_t along) {
    const Call call =
        prepare_call(view, size, along, indices.size(1), offset, kTransposed, unrounded);
    if (call.output.numel() == 0) return call.output;

    Backend::check_rows(indices, call.job.k);
    Backend::run(call.job, tables.view(), kTransposed);
    return call.output;
  });
}

template <class Backend>
std::tuple<at::Tensor, at::Tensor> make_tables(const at::Tensor& seed_tensor, int64_t d, int64_t k,
                                               int64_t c) {
  check_matrix_sizes(d, k, c, 0);
  const Seed seed = checked_seed(seed_tensor, 0, seed_tensor, 0);
  const c10::DeviceGuard guard(seed_tensor.device());
  const at::Tensor indices = at::empty({d, c}, seed_tensor.options());
  const at::Tensor signs = at::empty({d, c}, seed_tensor.options().dtype(at::kChar));
  Backend::write_tables({d, static_cast<int32_t>(k), static_cast<int32_t>(c), 0}, seed,
                        indices.data_ptr<int64_t>(), signs.data_ptr<int8_t>());
  return {indices, signs};
}

template <class Backend>
void register_kernels(torch::Library& library) {
  library.impl("project", apply_seeded<Backend, false>);
  library.impl("transpose", apply_seeded<Backend, true>);
  library.impl("project_tables", apply_tables<Backend, false>);
  library.impl("transpose_tables", apply_tables<Backend, true>);
  library.impl("tables", make_tables<Backend>);
}

}  // namespace

// Exported programs store these schemas, so an argument may only ever be added, with a default.
// In them, `spec` is the seed tensor.
TORCH_LIBRARY(sjlt, library) {
  const std::string seeded =
      "(Tensor input, SymInt size, int dim, int c, SymInt seed, Tensor? spec, SymInt offset, "
      "bool unrounded) -> Tensor";
  const std::string tables =
      "(Tensor input, SymInt size, int dim, Tensor indices, Tensor signs, SymInt offset, "
      "bool unrounded) -> Tensor";
  for (const std::string& schema :
       {"project" + seeded, "transpose" + seeded, "project_tables" + tables,
        "transpose_tables" + tables, "project_tables_in_order" + tables,
        std::string("project_list(Tensor[] inputs, SymInt[] offsets, SymInt size, int c, "
                    "SymInt seed, Tensor? spec, Tensor? indices=None, Tensor? signs=None, "
                    "bool unrounded=True) -> Tensor"),
        std::string("tables(Tensor spec, int d, int k, int c) -> (Tensor, Tensor)")}) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(sjlt, CompositeExplicitAutograd, library) {
  library.impl("project_tables_in_order", project_tables_in_order);
}
TORCH_LIBRARY_IMPL(sjlt, CPU, library) { register_kernels<CpuBackend>(library); }

#ifdef SJLT_WITH_CUDA
TORCH_LIBRARY_IMPL(sjlt, CUDA, library) { register_kernels<CudaBackend>(library); }
#endif

}  // namespace sjlt::bindings
