// Everything that depends on the GPU's generation or on CUDA's own syntax.
#pragma once

#include <cuda_runtime.h>

#include <initializer_list>

#include "cuda/kernels.h"

namespace sjlt::cuda {

#if __CUDA_ARCH__ >= 900
constexpr bool kIsHopperOrLater = true;
#else
constexpr bool kIsHopperOrLater = false;
#endif

// As in 1208 for nvcc 12.8.
#define SJLT_NVCC_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

// Whether atomicCAS is known to take 16 bytes. In nvcc 12.1 and 12.2 it does not.
constexpr bool kHasWideSwap = kIsHopperOrLater && SJLT_NVCC_VERSION >= 1204;

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ __forceinline__ uint32_t shared_address() {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory()));
}

template <class T>
__device__ __forceinline__ T* shared_at(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Every kernel calls this before it touches global memory. It lets sm_90 set a kernel up while the
// one before it is still finishing.
__device__ __forceinline__ void wait_for_earlier_kernels() {
  if constexpr (kIsHopperOrLater) asm volatile("griddepcontrol.wait;" ::: "memory");
}

constexpr bool built_for_hopper() {
  for (const int arch : {__CUDA_ARCH_LIST__}) {
    if (arch == 900) return true;
  }
  return false;
}

template <class... Parameters, class... Arguments>
cudaError_t enqueue(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
                    const Queue& queue, const Arguments&... arguments) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (shared_bytes > 48 * 1024) {
    // Always the same limit, so that threads with different plans cannot undercut each other.
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, queue.shared_per_block);
    if (error != cudaSuccess) return cudaGetLastError();
  }
  cudaLaunchAttribute early_start{cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  // Code built for an older GPU would run here too, and would not wait.
  const bool waits = built_for_hopper() && queue.is_hopper;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), static_cast<size_t>(shared_bytes),
                                  queue.stream, &early_start,  waits ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);
  return cudaGetLastError();
}

// Starts a copy of 16 bytes between aligned addresses.
__device__ __forceinline__ void start_copy(uint32_t target, const char* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(global)
               : "memory");
#else
  *shared_at<int4>(target) = *reinterpret_cast<const int4*>(global);
#endif
}

__device__ __forceinline__ void end_copy_batch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, except those of its last `pending` (0 or 1) batches.
__device__ __forceinline__ void wait_for_copies(int pending) {
#if __CUDA_ARCH__ >= 800
  if (pending == 1) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
#endif
}

// The copy engine of sm_90 moves a whole stretch for one instruction, and reports to a barrier in
// shared memory. Call the next four functions only if kIsHopperOrLater.

// Orders this thread's writes to shared memory before those of later copies.
__device__ __forceinline__ void fence_before_bulk_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Each phase of the barrier waits for `copies` calls of start_bulk_copy.
__device__ __forceinline__ void init_copy_barrier(uint32_t barrier, int copies) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(copies) : "memory");
  fence_before_bulk_copies();
}

// For sm_120, a copy to the cluster's memory compiles to a call into the driver. Older assemblers
// know no other target.
#if SJLT_NVCC_VERSION >= 1208
#define SJLT_BULK_COPY "cp.async.bulk.shared::cta.global"
#else
#define SJLT_BULK_COPY "cp.async.bulk.shared::cluster.global"
#endif

// Addresses and `bytes` are multiples of 16.
__device__ __forceinline__ void start_bulk_copy(uint32_t target, const char* global, int bytes,
                                                uint32_t barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
  if (bytes == 0) return;
  asm volatile(SJLT_BULK_COPY ".mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(global), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void wait_for_bulk_copies(uint32_t barrier, uint32_t phase) {
  for (uint32_t done = 0; done == 0;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier), "r"(phase)
        : "memory");
  }
}

// Asks for the aligned part of these bytes to be brought to the L2 cache. Only a hint.
__device__ __forceinline__ void prefetch(const void* global, int bytes) {
  if constexpr (kIsHopperOrLater) {
    const int skipped = -reinterpret_cast<uintptr_t>(global) % 16;
    if (bytes < skipped + 16) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     static_cast<const char*>(global) + skipped),
                 "r"((bytes - skipped) / 16 * 16));
  }
}

// min(a + b, c), which sm_90 does in one instruction if it is asked by name.
__device__ __forceinline__ uint32_t add_then_min(uint32_t a, uint32_t b, uint32_t c) {
#if __CUDA_ARCH__ >= 900
  return __viaddmin_u32(a, b, c);
#else
  return min(a + b, c);
#endif
}

}  // namespace sjlt::cuda
