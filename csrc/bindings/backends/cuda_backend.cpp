#include "bindings/backends/cuda_backend.h"

#include <ATen/Context.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <torch/version.h>

#include <mutex>
#include <unordered_map>

#include "bindings/call.h"
#include "cuda/kernels.h"
#include "cuda/plan/planner.h"

namespace sjlt::bindings {
namespace {

int device_attribute(cudaDeviceAttr attribute,
                     c10::DeviceIndex index = c10::cuda::current_device()) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, index));
  return value;
}

struct Gpu : cuda::Device {
  int generation;

  cuda::Queue queue() const {
    return {c10::cuda::getCurrentCUDAStream(), shared_per_block, generation == 9};
  }
};

std::optional<Gpu> pretended;

const Gpu& gpu_at(c10::DeviceIndex index) {
  if (pretended) return *pretended;
  thread_local std::array<Gpu, C10_COMPILE_TIME_MAX_GPUS> devices{};
  Gpu& device = devices.at(index);
  if (device.num_sms == 0) {
    // Memory moves its bus's width twice a cycle, and clocks are in kHz.
    const int64_t bandwidth = int64_t{device_attribute(cudaDevAttrMemoryClockRate, index)} *
                              device_attribute(cudaDevAttrGlobalMemoryBusWidth, index) / 4'000'000;
    device = {{device_attribute(cudaDevAttrMultiProcessorCount, index),
               device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, index),
               device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index),
               device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
               device_attribute(cudaDevAttrClockRate, index) / 1000, static_cast<int>(bandwidth)},
              device_attribute(cudaDevAttrComputeCapabilityMajor, index)};
  }
  return device;
}

const Gpu& current_device() { return gpu_at(c10::cuda::current_device()); }

void check_launch(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    const std::string arch = c10::str(device_attribute(cudaDevAttrComputeCapabilityMajor), '.',
                                      device_attribute(cudaDevAttrComputeCapabilityMinor));
    TORCH_CHECK(false, "sjlt was not built for this GPU (compute capability ", arch,
                "). In its source folder, run: TORCH_CUDA_ARCH_LIST=", arch,
                " pip install --no-build-isolation --no-deps --force-reinstall .");
  }
  C10_CUDA_CHECK(error);
}

c10::DataPtr scratch_space(int64_t bytes) {
  return bytes > 0 ? c10::cuda::CUDACachingAllocator::get()->allocate(bytes) : c10::DataPtr();
}

bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

template <class Plan, class... Arguments>
void launch(const Job& job, const Gpu& device, const Plan& plan, const Arguments&... arguments) {
  const c10::DataPtr scratch = scratch_space(cuda::grid_of(plan).scratch_bytes);
  check_launch(cuda::run({job, scratch.get(), device.queue()}, plan, arguments...));
}

void launch(const Job& job, const Gpu& device, const cuda::DensePlan& plan, const Matrix& matrix) {
  constexpr std::array kTypes{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  const auto options = at::TensorOptions(at::kCUDA).dtype(kTypes[static_cast<int>(job.dtype)]);
  const at::Tensor signs = at::zeros({job.d + 1, job.k}, options).narrow(0, 0, job.d);
  const at::Tensor right = plan.transposed ? signs.t() : signs;
  const auto rows = [&](const View& of, int64_t width) {
    return at::from_blob(of.data, {job.samples, width}, {of.sample_stride, of.stride}, options);
  };
  check_launch(cuda::run({job, signs.data_ptr(), device.queue()}, plan, matrix, [&] {
    rows(job.out, right.size(1)).addmm_(rows(job.in, right.size(0)), right, 0, job.scale());
  }));
}

cuda::Planner planner_for(const Job& job, uint64_t offset, const Gpu& device, size_t pieces = 1) {
  cuda::Planner planner(job, offset, device, static_cast<int>(pieces));
  if (at::globalContext().deterministicAlgorithms()) planner.sorts = cuda::Sorts::kAlways;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 7
  planner.cublas_may_round = at::globalContext().allowFP16AccumulationCuBLAS();
#endif
  return planner;
}

template <class Plan, class Form>
void plan_and_launch(const Job& job, const Form& matrix, uint64_t offset) {
  const Gpu& device = current_device();
  const Plan plan = cuda::choose_plan<Plan>(planner_for(job, offset, device));
  if (const auto* dense = std::get_if<cuda::DensePlan>(&plan))
    return launch(job, device, *dense, Matrix{matrix});
  launch(job, device, plan, matrix);
}

// PyTorch's sort, for tables that the sorting kernel cannot hold.
class WideSorter {
 public:
  WideSorter(const Tables& tables, int32_t k) : tables_(tables), k_(k) {}

  cuda::WideSorted operator()(int64_t first, int64_t columns) {
    const at::Tensor rows =
        at::from_blob(const_cast<int64_t*>(tables_.indices) + first * tables_.c,
                      {columns * tables_.c}, at::TensorOptions(at::kCUDA).dtype(at::kLong));
    at::Tensor sorted;
    std::tie(sorted, entries_) =
        at::sort(rows.clamp(-1, k_).to(at::kInt), /*stable=*/std::optional(true));
    starts_ = at::searchsorted(sorted, at::arange(int64_t{k_} + 1, sorted.options()));
    at::_assert_async(starts_[k_].sub(starts_[0]).eq(rows.numel()),
                      "sjlt: rand_indices holds an index outside [0, proj_dim)");
    return {starts_.const_data_ptr<int64_t>(), entries_.const_data_ptr<int64_t>()};
  }

 private:
  Tables tables_;
  int32_t k_;
  at::Tensor starts_;
  at::Tensor entries_;
};

// A lone piece starts at the tables' first column.
void project_under_tables(const Job& job, const std::vector<Piece>& pieces, const Tables& tables) {
  const Gpu& device = current_device();
  const auto run = [&](const auto& plan) {
    using Plan = std::decay_t<decltype(plan)>;
    if constexpr (std::is_same_v<Plan, cuda::SortedStagedPlan> ||
                  std::is_same_v<Plan, cuda::ScatterStagedPlan>) {
      launch(job, device, plan, tables, pieces);
    } else if constexpr (std::is_same_v<Plan, cuda::SortedDirectPlan>) {
      launch(job, device, plan, tables, WideSorter(tables, job.k));
    } else if constexpr (std::is_same_v<Plan, cuda::SmallPlan> ||
                         std::is_same_v<Plan, cuda::DensePlan>) {
      launch(job, device, plan, Matrix{tables});
    } else {
      launch(job, device, plan, tables);
    }
  };
  cuda::Planner planner = planner_for(job, 0, device, pieces.size());
  try {
    std::visit(run, cuda::choose_plan<cuda::ProjectTablesPlan>(planner));
  } catch (const c10::OutOfMemoryError&) {
    if (planner.sorts == cuda::Sorts::kAlways) throw;
    planner.sorts = cuda::Sorts::kNever;  // a scatter needs no memory for sorted tables
    std::visit(run, cuda::choose_plan<cuda::ProjectTablesPlan>(planner));
  }
}

// The tables that have passed the range check, and the state that they were in.
class CheckedTables {
 public:
  bool has(const at::Tensor& indices, int64_t k) {
    const std::lock_guard lock(mutex_);
    const auto found = records_.find(indices.unsafeGetTensorImpl());
    return found != records_.end() && found->second.state == state_of(indices, k);
  }

  void add(const at::Tensor& indices, int64_t k) {
    const std::lock_guard lock(mutex_);
    for (auto record = records_.begin(); record != records_.end();) {
      record = record->second.tensor.expired() ? records_.erase(record) : std::next(record);
    }
    records_.insert_or_assign(indices.unsafeGetTensorImpl(),
                              Record{WeakTensor(indices.getIntrusivePtr()), state_of(indices, k)});
  }

 private:
  using State = std::tuple<int64_t, const void*, int64_t>;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Record {
    WeakTensor tensor;  // keeps the address from being reused, but not the data alive
    State state;
  };

  static State state_of(const at::Tensor& indices, int64_t k) {
    return {indices.unsafeGetTensorImpl()->version_counter().current_version(),
            indices.const_data_ptr(), k};
  }

  std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Record> records_;
};

}  // namespace

const cuda::Device& CudaBackend::limits_of(c10::DeviceIndex index) { return gpu_at(index); }

void CudaBackend::pretend_limits(const cuda::Device& limits) {
  pretended = Gpu{limits, current_device().generation};
}

void CudaBackend::run(const Job& job, const Seed& seed, bool transposed) {
  transposed ? plan_and_launch<cuda::TransposePlan>(job, seed, seed.offset)
             : plan_and_launch<cuda::ProjectPlan>(job, seed, seed.offset);
}

void CudaBackend::run(const Job& job, const Tables& tables, bool transposed) {
  if (transposed) return plan_and_launch<cuda::TransposeTablesPlan>(job, tables, 0);
  project_under_tables(job, {{job.in, job.d, 0}}, tables);
}

bool CudaBackend::project_list(const Job& job, const std::vector<Piece>& pieces,
                               const Tables& tables) {
  try {
    project_under_tables(job, pieces, tables);
  } catch (const std::length_error&) {
    return false;
  }
  return true;
}

void CudaBackend::stream_list(const Job& job, const std::vector<TypedPiece>& pieces,
                              const Seed& seed) {
  const Gpu& device = current_device();
  launch(job, device, cuda::plan_streamed_list(job, seed.offset, device), pieces, seed);
}

void CudaBackend::write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices,
                               int8_t* signs) {
  check_launch(cuda::write_tables(tiling, seed, indices, signs, current_device().queue()));
}

// An exception needs the host to wait for the device, so this looks only at tables that have been
// written since it last did, and never during graph capture. What slips past, such as a write
// through `.data`, meets an assertion in the kernel.
void CudaBackend::check_rows(const at::Tensor& indices, int64_t k) {
  // Never destroyed: the interpreter may be gone by then, and tensors can point into it.
  static auto* const checked = new CheckedTables;
  const bool has_version = !indices.is_inference();
  if (has_version && checked->has(indices, k)) return;
  if (is_capturing()) return;
  const auto [lowest, highest] = at::aminmax(indices);
  for (const int64_t row : {lowest.item<int64_t>(), highest.item<int64_t>()}) {
    TORCH_CHECK_INDEX(row >= 0 && row < k, "rand_indices must lie in [0, ", k, "), but holds ",
                      row);
  }
  if (has_version) checked->add(indices, k);
}

void CudaBackend::project_list(const Job& job, const std::vector<Piece>& pieces, const Seed& seed) {
  const Gpu& device = current_device();
  const cuda::Planner planner(job, 0, device, static_cast<int>(pieces.size()));
  launch(job, device, cuda::choose_plan<cuda::ProjectPlan>(planner), pieces, seed);
}

void CudaBackend::copy_matrices(const std::vector<Copy>& copies, DType dtype) {
  check_launch(cuda::copy_matrices(copies, dtype, current_device().queue()));
}

void CudaBackend::gather_columns(const std::vector<Piece>& pieces, const at::Tensor& columns,
                                 int64_t width, const at::Tensor& out) {
  check_launch(cuda::gather_columns(pieces, columns.const_data_ptr<int64_t>(), columns.numel(),
                                    width, out.size(0), dtype_of(out), out.data_ptr(),
                                    current_device().queue()));
}

void CudaBackend::project_short_rows(const Job& job, const Seed& seed) {
  check_launch(cuda::project_short_rows(job, seed, current_device().queue()));
}

void CudaBackend::token_sums(const at::Tensor& terms, const std::optional<at::Tensor>& factors,
                             const at::Tensor& out) {
  check_launch(cuda::token_sums(
      view_of(terms), factors ? std::optional(view_of(*factors)) : std::nullopt, terms.size(0),
      terms.size(1), terms.size(2), dtype_of(terms), out.data_ptr(), current_device().queue()));
}

void CudaBackend::depthwise_sums(const DepthwiseJob& job, DType dtype) {
  check_launch(cuda::depthwise_sums(job, dtype, current_device().queue()));
}

void CudaBackend::project_factored(const Job& job, const FactoredJob& factors, const Seed& seed) {
  const Gpu& device = current_device();
  launch(job, device, cuda::plan_factored(job, factors.tokens, device), factors, seed);
}

// The work is queued behind the check, and the host waits for the check alone. So the GPU stays
// busy.
bool CudaBackend::with_checked(const Pattern& pattern, const std::function<void()>& work,
                               const IndexCopies& copies) {
  const cuda::Queue queue = current_device().queue();
  if (is_capturing()) {
    check_launch(cuda::check_pattern(pattern, copies, nullptr, queue));
    work();
    return true;
  }
  const at::Tensor pinned = at::empty({}, at::TensorOptions(at::kBool).pinned_memory(true));
  bool* flawed = pinned.data_ptr<bool>();
  *flawed = false;
  check_launch(cuda::check_pattern(pattern, copies, flawed, queue));
  {
    c10::Event checked(c10::DeviceType::CUDA);
    checked.record(c10::cuda::getCurrentCUDAStream());
    // Also if the work throws, since the flag must outlive the kernel.
    const auto wait = c10::make_scope_exit(
        [&] { cudaEventSynchronize(static_cast<cudaEvent_t>(checked.eventId())); });
    work();
  }
  return !*flawed;
}

void CudaBackend::project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink) {
  const Gpu& device = current_device();
  const cuda::LinePlan plan = cuda::plan_lines(job, device);
  const c10::DataPtr scratch = scratch_space(plan.scratch_bytes);
  check_launch(cuda::project_lines(job, matrix, sink, plan, scratch.get(), device.queue()));
}

void CudaBackend::scatter_entries(const SparseJob& job, const Matrix& matrix,
                                  const ScatterSink& sink) {
  check_launch(cuda::scatter_entries(job, matrix, sink, current_device().queue()));
}

at::Tensor CudaBackend::as_operand(const at::Tensor& rows) {
  const int64_t word = 16 / rows.element_size();
  const View in = view_of(rows);
  const int64_t inner = rows.size(-1);
  if (in.stride == 1 && (in.group_stride | in.sample_stride | inner) % word == 0 &&
      reinterpret_cast<uintptr_t>(in.data) % 16 == 0) {
    return rows;
  }
  const int64_t groups = in.group_stride == 0 ? 1 : rows.size(0);
  at::DimVector sizes(rows.sizes());
  sizes.back() = round_up(inner, word);
  at::Tensor packed = at::empty({groups, rows.size(-2), sizes.back()}, rows.options());
  copy_matrices({{in, view_of(packed), groups, rows.size(-2), inner, sizes.back()}},
                dtype_of(rows));
  return rows.dim() == 3 && groups == 1 ? packed.expand(sizes) : packed;
}

void CudaBackend::sample_product(const SampledJob& job) {
  const Gpu& device = current_device();
  check_launch(cuda::sample_product(job, cuda::plan_panels(job, device), device.queue()));
}

}  // namespace sjlt::bindings
