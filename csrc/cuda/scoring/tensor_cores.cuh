// Products of unsigned bytes in registers with signed bytes in shared memory, on each generation of
// tensor cores.
//
// A tile is 16 rows or 8 vectors, of 64 bytes. An instruction takes half of those bytes. Lane l has
// rows l / 4 and l / 4 + 8, and in each it has word l % 4 of every 16 bytes.
#pragma once

#include "core/scoring.h"
#include "cuda/common/intrinsics.cuh"

namespace sjlt::cuda {

constexpr int kTileRows = 16;
constexpr int kTileVectors = 8;
// On sm_90a, a group of warps multiplies this many tiles of vectors with one instruction, which is
// quicker. All its warps must then call multiply_tiles together.
constexpr int kGroupWarps = 4;
constexpr int kGroupVectorTiles = 8;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasGroupProducts = true;
#else
constexpr bool kHasGroupProducts = false;
#endif

// Where a unit of a vector lies, from a multiple of 512 bytes on. This is the tensor cores' 64-byte
// swizzle, with which the same unit of eight vectors meets every bank once.
__device__ __forceinline__ uint32_t swizzled_offset(unsigned vector, unsigned unit) {
  return vector * kStepBytes + (unit ^ vector / 2 % 4) * kUnitBytes;
}

// Each thread that wrote vectors calls this before the barrier.
__device__ __forceinline__ void show_writes_to_tensor_cores() {
  if constexpr (kHasGroupProducts) fence_before_bulk_copies();
}

// Loads this lane's word of each of a tile's four units.
__device__ __forceinline__ void load_vectors(uint32_t (&words)[4], uint32_t tile) {
  const unsigned lane = threadIdx.x % kWarp;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(tile + swizzled_offset(lane % kTileVectors, lane / kTileVectors))
               : "memory");
}

__device__ __forceinline__ void multiply_in_warp(int (&sums)[4], const uint32_t (&rows)[4],
                                                 uint32_t first_word, uint32_t last_word) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(first_word), "r"(last_word));
#else
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int half = quarter % 2;
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[2 * half]), "+r"(sums[2 * half + 1])
        : "r"(rows[quarter]), "r"(quarter < 2 ? first_word : last_word));
  }
#endif
}

#define SJLT_SUMS_OF(tile) \
  "+r"(sums[tile][0]), "+r"(sums[tile][1]), "+r"(sums[tile][2]), "+r"(sums[tile][3])
#define SJLT_GROUP_SUMS                                                                \
  SJLT_SUMS_OF(0), SJLT_SUMS_OF(1), SJLT_SUMS_OF(2), SJLT_SUMS_OF(3), SJLT_SUMS_OF(4), \
      SJLT_SUMS_OF(5), SJLT_SUMS_OF(6), SJLT_SUMS_OF(7)

__device__ __forceinline__ void start_product_in_group(int (&sums)[kGroupVectorTiles][4],
                                                       const uint32_t (&rows)[4],
                                                       uint32_t vectors) {
  // Its fields are the address, the distance between tiles, both in units, and the swizzle.
  constexpr uint64_t kTileUnits = kTileVectors * kStepBytes / kUnitBytes;
  const uint64_t descriptor = vectors % (1 << 18) / kUnitBytes | kTileUnits << 32 | 2ULL << 62;
  asm volatile(
      "{ .reg .pred adds; setp.eq.u32 adds, 0, 0; "
      "wgmma.mma_async.sync.aligned.m64n64k32.s32.u8.s8 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
      "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, adds; }"
      : SJLT_GROUP_SUMS
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(descriptor)
      : "memory");
}

// Keeps the compiler from moving a use of these registers across an asynchronous product.
__device__ __forceinline__ void pin(int (&sums)[kGroupVectorTiles][4]) {
  asm volatile("" : SJLT_GROUP_SUMS::"memory");
}
__device__ __forceinline__ void pin(uint32_t (&rows)[4]) {
  asm volatile("" : "+r"(rows[0]), "+r"(rows[1]), "+r"(rows[2]), "+r"(rows[3])::"memory");
}

// Adds the products of some tiles of rows with the tiles of vectors at this shared address.
template <int kRowTiles, int kVectorTiles>
__device__ __forceinline__ void multiply_tiles(int (&sums)[kRowTiles][kVectorTiles][4],
                                               uint32_t (&rows)[kRowTiles][2][4],
                                               uint32_t vectors) {
  if constexpr (kHasGroupProducts && kVectorTiles == kGroupVectorTiles) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) pin(rows[i / 2][i % 2]);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int half = i / kRowTiles;
      start_product_in_group(sums[i % kRowTiles], rows[i % kRowTiles][half],
                             vectors + half * kStepBytes / 2);
    }
    // While this group waits and unpacks, the block's other group keeps the tensor cores busy.
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) pin(sums[tile]);
  } else {
#pragma unroll
    for (int vector_tile = 0; vector_tile < kVectorTiles; ++vector_tile) {
      uint32_t words[4];
      load_vectors(words, vectors + vector_tile * kTileVectors * kStepBytes);
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int half = i / kRowTiles;
        multiply_in_warp(sums[i % kRowTiles][vector_tile], rows[i % kRowTiles][half],
                         words[2 * half], words[2 * half + 1]);
      }
    }
  }
}

}  // namespace sjlt::cuda
