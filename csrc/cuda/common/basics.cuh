// Pieces that several kernels and launchers share.
#pragma once

#include <utility>

#include "core/interleaved.h"
#include "cuda/common/intrinsics.cuh"
#include "cuda/kernels.h"

namespace sjlt::cuda {

// Values that move with one instruction, or as few as their size allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }

  // The fma is explicit because the compiler would merge the additions of two branches, and spill
  // all their products.
  template <class Term>
  __device__ void add(const Pack<Term, kCount>& terms, T factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = fma(factor, widen(terms[i]), values[i]);
  }

  // The same for terms in memory. Read as words, each bfloat16 widens in one instruction, not two.
  template <class Term>
  __device__ void add_from(const Pack<Term, kCount>* terms, T factor) {
    if constexpr (std::is_same_v<Term, BFloat16> && kCount > 1) {
      const auto pairs = *reinterpret_cast<const Pack<uint32_t, kCount / 2>*>(terms);
      Pack widened;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        widened[i] = bit_cast<float>(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000);
      }
      add(widened, factor);
    } else {
      add(Pack<Term, kCount>{*terms}, factor);
    }
  }
};

// Holds 16 bytes that may be loaded or stay zero. As 16-bit values, each would take a register and
// two more instructions.
template <class Element>
using Held = std::conditional_t<sizeof(Element) == 16, Pack<uint32_t, 4>, Element>;

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Takes the fastest-moving coordinate off a flat index.
template <class Index, class Size>
__device__ __forceinline__ Size peel(Index& index, Size size) {
  const Index rest = index / static_cast<Index>(size);
  const auto coordinate = static_cast<Size>(index - rest * static_cast<Index>(size));
  index = rest;
  return coordinate;
}

// Divides with one product. It is exact if the dividend times the divisor is below 2³¹.
class SmallDivisor {
 public:
  __host__ __device__ explicit SmallDivisor(uint32_t divisor)
      : reciprocal_(ceil_div(1U << 31, divisor)) {}
  __device__ int divide(uint32_t number) const { return __umulhi(2 * number, reciprocal_); }

 private:
  uint32_t reciprocal_;
};

// The samples and columns that a block, or a thread of a direct kernel, works on.
struct Slice {
  int64_t group;
  int64_t sample;
  int64_t split;

  template <class Index>
  __device__ Slice(Index index, const Job& job, const Grid& plan, int samples_per_block) {
    sample = peel(index, plan.sample_blocks) * samples_per_block;
    group = peel(index, job.groups);
    split = index;
  }
};

inline Tiling tiling_of(const Job& job, const Seed& seed) {
  return {job.d, job.k, job.c, seed.offset};
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// Launches a kernel in the shape that the plan gives. Its first parameters are the job and plan.
// Kernels declare a small plan __grid_constant__. Otherwise the compiler loads all its fields at
// the start, and registers spill.
template <class... Parameters, class Plan, class... Arguments>
cudaError_t run_plan(void (*kernel)(Parameters...), const Launch& launch, const Plan& plan,
                     const Arguments&... arguments) {
  return enqueue(kernel, plan.blocks, plan.threads, plan.shared_bytes, launch.queue, launch.job,
                 plan, arguments...);
}

// Calls body(element, plan) with the job's element type, and the plan as its own type.
template <class Chosen, class Body>
cudaError_t with_plan(const Launch& launch, const Chosen& chosen, const Matrix& matrix,
                      const Body& body) {
  const auto run_own = [&](const auto& plan) {
    if constexpr (std::is_same_v<decltype(plan), const SmallPlan&>) {
      return run(launch, plan, matrix);  // compiled once for all operations
    } else if constexpr (std::is_same_v<decltype(plan), const ProjectPairedPlan&> ||
                         std::is_same_v<decltype(plan), const TransposePairedPlan&>) {
      return run(launch, plan, std::get<Seed>(matrix));  // for 16 bits only
    } else if constexpr (std::is_same_v<decltype(plan), const DensePlan&>) {
      return cudaErrorInvalidConfiguration;  // the bindings run it, with cuBLAS
    } else {
      return with_dtype(launch.job.dtype, [&](auto element) { return body(element, plan); });
    }
  };
  return std::visit(run_own, chosen);
}

// Calls `body` with an object whose type has the wanted variant as the constant `value`.
template <const auto& kVariants, size_t kIndex>
struct VariantConstant {
  static constexpr Variant value = kVariants[kIndex];
};

template <const auto& kVariants, size_t kIndex = 0, class Body>
cudaError_t with_variant(Variant wanted, Body&& body) {
  if constexpr (kIndex == kVariants.size()) {
    return cudaErrorInvalidConfiguration;
  } else {
    if (wanted == kVariants[kIndex]) return body(VariantConstant<kVariants, kIndex>{});
    return with_variant<kVariants, kIndex + 1>(wanted, body);
  }
}

}  // namespace sjlt::cuda
