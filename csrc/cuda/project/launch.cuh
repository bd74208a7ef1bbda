// Launches the seeded projection of either kind of input. Each kind compiles in a file of its own.
#pragma once

#include "cuda/project/direct.cuh"
#include "cuda/project/inputs.cuh"
#include "cuda/project/staged.cuh"

namespace sjlt::cuda {

template <class T, class Input>
cudaError_t project_as(const Launch& launch, const Input& input, const Seed& seed) {
  const Plan& plan = launch.plan;
  const auto run = [&](auto kernel) {
    return run_plan(kernel, launch, input, seed, Sink<T>::of(launch));
  };
  const auto direct = [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (!(v.packed && Input::kIsList)) {
      return run(project_direct_kernel<T, v.pack(sizeof(T)), v.samples,
                                       direct_registers(v, sizeof(T)), Input>);
    }
    return cudaErrorInvalidConfiguration;
  };
  const auto staged = [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (fits_registers(v, sizeof(T)) && !(v.packed && Input::kIsList)) {
      return run(project_staged_kernel<T, v.pack(sizeof(T)), v.samples, v.items,
                                       staged_occupancy(v, sizeof(T)), Input>);
    }
    return cudaErrorInvalidConfiguration;
  };
  const cudaError_t error = plan.kernel == Kernel::kDirect
                                ? with_variant<kProjectDirect>(plan.variant, direct)
                                : with_variant<kProjectStaged>(plan.variant, staged);
  return error != cudaSuccess || plan.splits == 1 ? error : finish<T>(launch, plan.splits);
}

template <class Input>
cudaError_t project_input(const Launch& launch, const Input& input, const Seed& seed) {
  return with_dtype(launch.job.dtype, [&](auto element) {
    return project_as<decltype(element)>(launch, input, seed);
  });
}

}  // namespace sjlt::cuda
