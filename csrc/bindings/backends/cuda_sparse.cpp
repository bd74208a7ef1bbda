// Sparse input and the sampled product.
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/util/ScopeExit.h>

#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_device.h"

namespace sjlt::bindings {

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

void CudaBackend::sample_product(const SampledJob& job) {
  const Gpu& device = current_device();
  check_launch(cuda::sample_product(job, cuda::plan_panels(job, device), device.queue()));
}

}  // namespace sjlt::bindings
