// Launches the seeded projection.
#include "cuda/project_direct.cuh"
#include "cuda/project_staged.cuh"

namespace sjlt::cuda {
namespace {

template <class T>
cudaError_t project_as(const Launch& launch, const Seed& seed) {
  const Plan& plan = launch.plan;
  const auto run = [&](auto kernel) {
    return run_plan(kernel, launch, tiling_of(launch.job, seed), seed, Sink<T>::of(launch));
  };
  const auto direct = [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    return run(
        project_direct_kernel<T, v.pack(sizeof(T)), v.samples, direct_registers(v, sizeof(T))>);
  };
  const auto staged = [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (fits_registers(v, sizeof(T))) {
      return run(project_staged_kernel<T, v.pack(sizeof(T)), v.samples, v.items,
                                       staged_occupancy(v, sizeof(T))>);
    }
    return cudaErrorInvalidConfiguration;
  };
  const cudaError_t error = plan.kernel == Kernel::kDirect
                                ? with_variant<kProjectDirect>(plan.variant, direct)
                                : with_variant<kProjectStaged>(plan.variant, staged);
  return error != cudaSuccess || plan.splits == 1 ? error : finish<T>(launch, plan.splits);
}

}  // namespace

cudaError_t project(const Launch& launch, const Seed& seed) {
  return with_dtype(launch.job.dtype,
                    [&](auto element) { return project_as<decltype(element)>(launch, seed); });
}

}  // namespace sjlt::cuda
