// The seeded transpose.
#include "cuda/transpose/direct.cuh"
#include "cuda/transpose/narrow.cuh"
#include "cuda/transpose/packed.cuh"
#include "cuda/transpose/spread.cuh"
#include "cuda/transpose/staged.cuh"
#include "cuda/transpose/streamed.cuh"

namespace sjlt::cuda {

cudaError_t run(const Launch& launch, const TransposePlan& chosen, const Seed& seed) {
  return with_plan(launch, chosen, seed, [&](auto element, const auto& plan) {
    using T = decltype(element);
    const Tiling tiling = tiling_of(launch.job, seed);
    if constexpr (std::is_base_of_v<TiledGrid, std::decay_t<decltype(plan)>>) {
      if (plan.interleaved > 1) {
        const SeededSource<InterleavedTiling> source{
            {tiling, static_cast<int32_t>(plan.interleaved)}, seed};
        return transpose<T>({as_one_sample(launch.job), launch.scratch, launch.queue}, plan,
                            source);
      }
    }
    return transpose<T>(launch, plan, SeededSource<Tiling>{tiling, seed});
  });
}

}  // namespace sjlt::cuda
