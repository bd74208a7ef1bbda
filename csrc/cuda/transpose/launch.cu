// The seeded transpose.
#include "cuda/transpose/direct.cuh"
#include "cuda/transpose/spread.cuh"
#include "cuda/transpose/staged.cuh"

namespace sjlt::cuda {

cudaError_t run(const Launch& launch, const TransposePlan& chosen, const Seed& seed) {
  return with_plan(launch, chosen, [&](auto element, const auto& plan) {
    return transpose<decltype(element)>(launch, plan,
                                        SeededSource{tiling_of(launch.job, seed), seed});
  });
}

}  // namespace sjlt::cuda
