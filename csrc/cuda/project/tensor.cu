// The seeded projection of one tensor.
#include "cuda/project/direct.cuh"
#include "cuda/project/inputs.cuh"
#include "cuda/project/staged.cuh"

namespace sjlt::cuda {

cudaError_t run(const Launch& launch, const ProjectPlan& chosen, const Seed& seed) {
  return with_plan(launch, chosen, [&](auto element, const auto& plan) {
    return project<decltype(element)>(launch, plan, WholeInput{tiling_of(launch.job, seed)}, seed);
  });
}

}  // namespace sjlt::cuda
