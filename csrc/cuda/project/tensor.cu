// The seeded projection of one tensor.
#include "cuda/project/direct.cuh"
#include "cuda/project/inputs.cuh"
#include "cuda/project/resident.cuh"
#include "cuda/project/staged.cuh"

namespace sjlt::cuda {

cudaError_t run(const Launch& launch, const ProjectPlan& chosen, const Seed& seed) {
  return with_plan(launch, chosen, seed, [&](auto element, const auto& plan) {
    using T = decltype(element);
    const Tiling tiling = tiling_of(launch.job, seed);
    if constexpr (std::is_same_v<decltype(plan), const ProjectStagedPlan&>) {
      if (plan.interleaved > 1) {
        const WholeInput<InterleavedTiling> input{{tiling, static_cast<int32_t>(plan.interleaved)}};
        return project<T>({as_one_sample(launch.job), launch.scratch, launch.queue}, plan, input,
                          seed);
      }
    }
    return project<T>(launch, plan, WholeInput<Tiling>{tiling}, seed);
  });
}

}  // namespace sjlt::cuda
