// The seeded projection of a list of tensors.
#include "cuda/project/launch.cuh"

namespace sjlt::cuda {

cudaError_t project(const Launch& launch, const std::vector<Piece>& pieces, const Seed& seed) {
  return project_input(launch, ListInput(launch, pieces), seed);
}

}  // namespace sjlt::cuda
