// The seeded projection of a list of tensors. It has a file of its own, to compile in parallel.
#include "cuda/project/direct.cuh"
#include "cuda/project/inputs.cuh"
#include "cuda/project/staged.cuh"

namespace sjlt::cuda {

cudaError_t run(const Launch& launch, const ProjectPlan& chosen, const std::vector<Piece>& pieces,
                const Seed& seed) {
  return with_plan(launch, chosen, seed, [&](auto element, const auto& plan) {
    if constexpr (std::is_same_v<decltype(plan), const ResidentPlan&>) {
      return cudaErrorInvalidConfiguration;
    } else {
      return project<decltype(element)>(launch, plan, ListInput(launch.job, plan, pieces), seed);
    }
  });
}

}  // namespace sjlt::cuda
