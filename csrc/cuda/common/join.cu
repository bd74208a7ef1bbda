// Copies pieces with contiguous samples into one matrix. A thread owns a column, so it looks for
// its piece once, and a thin piece costs no more than its bytes.
#include <algorithm>

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPacks = 4;  // of a thread's samples, which take 16 bytes each

template <int kCount>
struct Pieces {
  int count;
  int64_t ends[kCount];
  struct {
    const void* data;
    int64_t sample_stride;
    int64_t begin;
  } all[kCount];
};

// Turns a warp's packs, so that neighbouring lanes store those of one column.
__device__ __forceinline__ void store_packs(const uint4 (&own)[kPacks], uint4* out, int64_t pitch,
                                            int64_t columns, int64_t packs) {
  __shared__ uint4 turned[kThreads / kWarp][kPacks][kWarp + 2];
  auto& lines = turned[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) lines[p][lane] = own[p];
  __syncwarp();
  const int pack = lane % kPacks;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int column = (lane + i * kWarp) / kPacks;
    if (column < columns && pack < packs) out[column * pitch + pack] = lines[pack][column];
  }
}

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ Pieces<kCount> pieces, const __grid_constant__ Join join) {
  constexpr int kPack = 16 / sizeof(T);
  const int64_t width = pieces.ends[pieces.count - 1];
  uint32_t block = blockIdx.x;
  const int64_t column = int64_t{peel(block, ceil_div(width, kThreads))} * kThreads + threadIdx.x;
  const int64_t first = int64_t{block} * kPacks * kPack;
  const auto& piece =
      pieces.all[first_true(0, pieces.count - 1, [&](int i) { return pieces.ends[i] > column; })];
  const int own_samples = min(join.samples - first, int64_t{kPacks * kPack});
  const int loads = column >= piece.begin && column < width ? own_samples : 0;
  const int64_t stride = piece.sample_stride;
  const T* source = static_cast<const T*>(piece.data) + (join.first_sample + first) * stride +
                    (column - piece.begin);
  wait_for_earlier_kernels();

  Pack<T, kPack> values[kPacks];
#pragma unroll
  for (int s = 0; s < kPacks * kPack; ++s, source += stride)
    values[s / kPack][s % kPack] = s < loads ? *source : T{};

  if (join.out.stride == 1) {
    T* target = join.out.at<T>(0, first, column);
#pragma unroll
    for (int s = 0; s < kPacks * kPack; ++s, target += join.out.sample_stride) {
      if (column < width && s < own_samples) *target = values[s / kPack][s % kPack];
    }
    return;
  }
  uint4 packs[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) packs[p] = bit_cast<uint4>(values[p]);
  const int64_t warp_column = column - threadIdx.x % kWarp;
  store_packs(packs, reinterpret_cast<uint4*>(join.out.at<T>(0, first, warp_column)),
              join.out.stride / kPack, width - warp_column, ceil_div(own_samples, kPack));
}

template <int kCount>
cudaError_t launch_join(const std::vector<Piece>& list, const Join& join, const Queue& queue) {
  Pieces<kCount> pieces{static_cast<int>(list.size())};
  for (int i = 0; i < pieces.count; ++i) {
    const auto begin = static_cast<int64_t>(list[i].offset);
    pieces.all[i] = {list[i].in.data, list[i].in.sample_stride, begin};
    pieces.ends[i] = begin + list[i].d;
  }
  const int bytes = element_bytes(join.dtype);
  const auto kernel =
      bytes == 2 ? join_kernel<uint16_t, kCount>
                 : (bytes == 4 ? join_kernel<uint32_t, kCount> : join_kernel<uint64_t, kCount>);
  const int64_t blocks = ceil_div(pieces.ends[pieces.count - 1], kThreads) *
                         ceil_div(join.samples, kPacks * 16 / bytes);
  return enqueue(kernel, blocks, kThreads, 0, queue, pieces, join);
}

}  // namespace

cudaError_t join_pieces(const std::vector<Piece>& pieces, const Join& join, const Queue& queue) {
  // Few parameters make a quicker launch.
  return pieces.size() == 1 ? launch_join<1>(pieces, join, queue)
                            : launch_join<kMaxPieces>(pieces, join, queue);
}

}  // namespace sjlt::cuda
