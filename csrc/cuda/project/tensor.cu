// The seeded projection of one tensor.
#include "cuda/project/launch.cuh"

namespace sjlt::cuda {

cudaError_t project(const Launch& launch, const Seed& seed) {
  return project_input(launch, WholeInput{tiling_of(launch.job, seed)}, seed);
}

}  // namespace sjlt::cuda
