#include "bindings/cuda_backend.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <unordered_map>

#include "bindings/call.h"
#include "cuda/kernels.h"
#include "cuda/plan/factored.h"

namespace sjlt::bindings {
namespace {

int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, c10::cuda::current_device()));
  return value;
}

struct Gpu : cuda::Device {
  int generation;

  cuda::Queue queue() const {
    return {c10::cuda::getCurrentCUDAStream(), shared_per_block, generation == 9};
  }
};

const Gpu& current_device() {
  thread_local std::array<Gpu, C10_COMPILE_TIME_MAX_GPUS> devices{};
  Gpu& device = devices.at(c10::cuda::current_device());
  if (device.multiprocessors == 0) {
    device = {{device_attribute(cudaDevAttrMultiProcessorCount),
               device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
               device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
               device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)},
              device_attribute(cudaDevAttrComputeCapabilityMajor)};
  }
  return device;
}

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

template <class Form>
void launch(cuda::Operation operation, const Job& job, const Form& matrix, uint64_t offset,
            bool transposed) {
  const Gpu& device = current_device();
  const cuda::Plan plan = cuda::choose_plan(operation, job, offset, device);
  const c10::DataPtr scratch = scratch_space(plan.scratch_bytes);
  const cuda::Launch launch{job, plan, scratch.get(), device.queue()};
  check_launch(transposed ? cuda::transpose(launch, matrix) : cuda::project(launch, matrix));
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

void CudaBackend::run(const Job& job, const Seed& seed, bool transposed) {
  launch(transposed ? cuda::Operation::kTranspose : cuda::Operation::kProject, job, seed,
         seed.offset, transposed);
}

void CudaBackend::run(const Job& job, const Tables& tables, bool transposed) {
  launch(transposed ? cuda::Operation::kTransposeTables : cuda::Operation::kProjectTables, job,
         tables, 0, transposed);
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
  const cuda::Plan plan =
      cuda::choose_plan(cuda::Operation::kProject, job, 0, device, static_cast<int>(pieces.size()));
  const c10::DataPtr scratch = scratch_space(plan.scratch_bytes);
  check_launch(cuda::project({job, plan, scratch.get(), device.queue()}, pieces, seed));
}

void CudaBackend::gather_columns(const std::vector<Piece>& pieces, const at::Tensor& columns,
                                 int64_t width, const at::Tensor& out) {
  check_launch(cuda::gather_columns(pieces, columns.const_data_ptr<int64_t>(), columns.numel(),
                                    width, out.size(0), dtype_of(out), out.data_ptr(),
                                    current_device().queue()));
}

bool CudaBackend::project_factored(const Job& job, const FactoredJob& factors, const Seed& seed) {
  const Gpu& device = current_device();
  const std::optional<cuda::Plan> plan = cuda::plan_factored(job, factors, device);
  if (!plan) return false;
  const c10::DataPtr scratch = scratch_space(plan->scratch_bytes);
  check_launch(cuda::project({job, *plan, scratch.get(), device.queue()}, factors, seed));
  return true;
}

// The work is queued behind the check, and the host waits for the check alone. So the GPU stays
// busy.
bool CudaBackend::with_checked(const Pattern& pattern, const std::function<void()>& work) {
  const cuda::Queue queue = current_device().queue();
  if (is_capturing()) {
    check_launch(cuda::check_pattern(pattern, nullptr, queue));
    work();
    return true;
  }
  const at::Tensor pinned = at::empty({}, at::TensorOptions(at::kBool).pinned_memory(true));
  bool* flawed = pinned.data_ptr<bool>();
  *flawed = false;
  check_launch(cuda::check_pattern(pattern, flawed, queue));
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
  check_launch(cuda::pack_rows(in, view_of(packed), groups, rows.size(-2), inner, dtype_of(rows),
                               current_device().queue()));
  return rows.dim() == 3 && groups == 1 ? packed.expand(sizes) : packed;
}

void CudaBackend::sample_product(const SampledJob& job) {
  const Gpu& device = current_device();
  check_launch(cuda::sample_product(job, cuda::plan_panels(job, device), device.queue()));
}

}  // namespace sjlt::bindings
