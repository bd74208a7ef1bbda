// Defines the operators and gives them their CPU and CUDA kernels.
#include "bindings/operators.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "bindings/call.h"
#include "bindings/cuda_backend.h"
#include "cpu/kernels.h"

namespace sjlt::bindings {
namespace {

struct CpuBackend {
  static cpu::Threads threads() {
    return {at::get_num_threads(), [](int64_t tasks, const std::function<void(int64_t)>& body) {
              // Tasks differ in size, so each thread takes the next one that is free.
              std::atomic<int64_t> next{0};
              at::parallel_for(0, tasks, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
                for (int64_t task = next++; task < tasks; task = next++) body(task);
              });
            }};
  }

  template <class Matrix>
  static void run(const Job& job, const Matrix& matrix, bool transposed) {
    try {
      transposed ? cpu::transpose(job, matrix, threads()) : cpu::project(job, matrix, threads());
    } catch (const std::out_of_range& error) {
      TORCH_CHECK_INDEX(false, error.what());
    }
  }

  static void write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices,
                           int8_t* signs) {
    cpu::write_tables(tiling, seed, indices, signs, threads());
  }
};

void check_same_device(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  TORCH_CHECK_VALUE(tensor.device() == input.device(), name, " must be on the input's device, ",
                    input.device(), ", but is on ", tensor.device());
}

// A module's seed is the last number of its spec, and is read where that tensor lives. So whatever
// writes to the buffer changes the matrix, with no copy on the host to go stale.
const int64_t* stored_seed(const at::Tensor& spec) {
  TORCH_CHECK_VALUE(spec.scalar_type() == at::kLong && spec.dim() == 1 && spec.numel() > 0,
                    "sizes_and_seed must be an int64 vector, but is ", spec.scalar_type(),
                    spec.sizes());
  return spec.const_data_ptr<int64_t>() + (spec.size(0) - 1) * spec.stride(0);
}

template <class Backend, bool kTransposed>
at::Tensor apply_seeded(const at::Tensor& input, int64_t size, int64_t dim, int64_t c, int64_t seed,
                        const std::optional<at::Tensor>& spec, int64_t offset, bool unrounded) {
  if (spec) check_same_device("sizes_and_seed", *spec, input);
  const Seed matrix{static_cast<uint64_t>(seed), spec ? stored_seed(*spec) : nullptr,
                    static_cast<uint64_t>(offset)};
  TORCH_CHECK_VALUE(offset >= 0, "offset must be at least 0, but is ", offset);
  const c10::DeviceGuard guard(input.device());
  const Call call = prepare_call(input, size, dim, c, kTransposed, unrounded);
  TORCH_CHECK_VALUE(call.job.d - 1 <= INT64_MAX - offset, "columns must stay below 2**63, but ",
                    call.job.d, " start at offset ", offset);
  if (call.output.numel() > 0) Backend::run(call.job, matrix, kTransposed);
  return call.output;
}

void check_table(const char* name, const at::Tensor& table, const at::Tensor& input) {
  check_same_device(name, table, input);
  TORCH_CHECK_TYPE(at::isIntegralType(table.scalar_type(), /*includeBool=*/false), name,
                   " must hold integers, but is ", table.scalar_type());
}

template <class Backend, bool kTransposed>
at::Tensor apply_tables(const at::Tensor& input, int64_t size, int64_t dim,
                        const at::Tensor& indices, const at::Tensor& signs) {
  check_table("rand_indices", indices, input);
  check_table("rand_signs", signs, input);
  const int64_t d = kTransposed ? size : input.size(dim);
  TORCH_CHECK_VALUE(indices.dim() == 2 && indices.size(0) == d && signs.sizes() == indices.sizes(),
                    "rand_indices and rand_signs must both have shape [", d, ", c], but have ",
                    indices.sizes(), " and ", signs.sizes());
  const c10::DeviceGuard guard(input.device());
  const Call call = prepare_call(input, size, dim, indices.size(1), kTransposed, false);
  if (call.output.numel() == 0) return call.output;

  if constexpr (std::is_same_v<Backend, CudaBackend>) {
    Backend::check_rows(indices, call.job.k);
    if (!kTransposed && at::globalContext().deterministicAlgorithms()) {
      static const auto in_order = find_operator<TablesSignature>("sjlt::project_tables_in_order");
      return in_order.call(input, size, dim, indices, signs);
    }
  }
  const at::Tensor rows = indices.to(at::kLong).contiguous();
  const at::Tensor factors = signs.to(at::kChar).contiguous();
  Backend::run(call.job,
               Tables{rows.const_data_ptr<int64_t>(), factors.const_data_ptr<int8_t>(), call.job.c},
               kTransposed);
  return call.output;
}

template <class Backend>
std::tuple<at::Tensor, at::Tensor> make_tables(const at::Tensor& spec, int64_t d, int64_t k,
                                               int64_t c) {
  check_matrix_sizes(d, k, c);
  const Seed seed{0, stored_seed(spec), 0};
  const c10::DeviceGuard guard(spec.device());
  const at::Tensor indices = at::empty({d, c}, spec.options());
  const at::Tensor signs = at::empty({d, c}, spec.options().dtype(at::kChar));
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
TORCH_LIBRARY(sjlt, library) {
  const std::string seeded =
      "(Tensor input, SymInt size, int dim, int c, SymInt seed, Tensor? spec, SymInt offset, "
      "bool unrounded) -> Tensor";
  const std::string tables =
      "(Tensor input, SymInt size, int dim, Tensor indices, Tensor signs) -> Tensor";
  for (const std::string& schema :
       {"project" + seeded, "transpose" + seeded, "project_tables" + tables,
        "transpose_tables" + tables, "project_tables_in_order" + tables,
        std::string("tables(Tensor spec, int d, int k, int c) -> (Tensor, Tensor)")}) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(sjlt, CPU, library) { register_kernels<CpuBackend>(library); }

#ifdef SJLT_WITH_CUDA
TORCH_LIBRARY_IMPL(sjlt, CUDA, library) { register_kernels<CudaBackend>(library); }
#endif

}  // namespace sjlt::bindings
