// The kernels for masks, sums over tokens and losses, which GraSS and the sketcher use.
#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_launch.h"
#include "bindings/call.h"

namespace sjlt::bindings {

void CudaBackend::gather_columns(const std::vector<Piece>& pieces, const at::Tensor& columns,
                                 int64_t width, const at::Tensor& out) {
  check_launch(cuda::gather_columns(pieces, columns.const_data_ptr<int64_t>(), columns.numel(),
                                    width, out.size(0), dtype_of(out), out.data_ptr(),
                                    current_device().queue()));
}

void CudaBackend::project_short_rows(const Job& job, const void* factors, const Seed& seed) {
  check_launch(cuda::project_short_rows(job, factors, seed, current_device().queue()));
}

void CudaBackend::feature_sums(const FeatureSumsJob& job) {
  check_launch(cuda::feature_sums(job, current_device().queue()));
}

void CudaBackend::patches(const PatchJob& job, bool by_position) {
  const cuda::Queue queue = current_device().queue();
  check_launch(by_position ? cuda::patches_by_position(job, queue)
                           : cuda::patches_by_feature(job, queue));
}

void CudaBackend::depthwise_sums(const DepthwiseJob& job, DType dtype) {
  check_launch(cuda::depthwise_sums(job, dtype, current_device().queue()));
}

void CudaBackend::project_factored(const Job& job, const FactoredJob& factors, const Seed& seed) {
  const Gpu& device = current_device();
  launch(job, device, cuda::plan_factored(job, factors.tokens, device), factors, seed);
}

void CudaBackend::add_terms(const TermsJob& job, const std::vector<Term>& terms, const Seed& seed) {
  const Gpu& device = current_device();
  const cuda::TermsPlan plan = cuda::plan_terms(job, terms, device);
  const c10::DataPtr scratch = scratch_space(plan.scratch_bytes);
  check_launch(cuda::add_terms(job, terms, seed, plan, scratch.get(), device.queue()));
}

void CudaBackend::add_outer(const OuterJob& job, const Seed& seed) {
  const Gpu& device = current_device();
  const cuda::OuterPlan plan = cuda::plan_outer(job, device);
  const c10::DataPtr scratch = scratch_space(plan.scratch_bytes);
  check_launch(cuda::add_outer(job, seed, plan, scratch.get(), device.queue()));
}

void CudaBackend::cross_entropies(const CrossEntropyJob& job) {
  check_launch(cuda::cross_entropies(job, current_device().queue()));
}

void CudaBackend::cross_entropy_gradients(const CrossEntropyJob& job) {
  check_launch(cuda::cross_entropy_gradients(job, current_device().queue()));
}

}  // namespace sjlt::bindings
