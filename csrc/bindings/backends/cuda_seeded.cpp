// Products with the seeded matrix.
#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_launch.h"

namespace sjlt::bindings {

void CudaBackend::run(const Job& job, const Seed& seed, bool transposed) {
  transposed ? plan_and_launch<cuda::TransposePlan>(job, seed, seed.offset)
             : plan_and_launch<cuda::ProjectPlan>(job, seed, seed.offset);
}

void CudaBackend::project_list(const Job& job, const std::vector<Piece>& pieces, const Seed& seed) {
  const Gpu& device = current_device();
  const cuda::Planner planner(job, 0, device, static_cast<int>(pieces.size()));
  launch(job, device, cuda::choose_plan<cuda::ProjectPlan>(planner), pieces, seed);
}

void CudaBackend::stream_list(const Job& job, const std::vector<TypedPiece>& pieces,
                              const Seed& seed) {
  const Gpu& device = current_device();
  launch(job, device, cuda::plan_streamed_list(job, seed.offset, device), pieces, seed);
}

}  // namespace sjlt::bindings
