// The seeded transpose. The staged kernel keeps y in shared memory, beside the signs and shifts of
// the tiles at hand, so that a column costs no hashing and global memory sees only the stores.
#include "cuda/transpose_direct.cuh"

namespace sjlt::cuda {
namespace {

// A thread takes kColumns columns of one tile at a time, plan.lanes apart.
template <class T, int kSamples, int kColumns>
__global__ void __launch_bounds__(kWideThreads)
    transpose_staged_kernel(Job job, Plan plan, Tiling tiling, Seed seed, Sum<T> scale) {
  const Slice slice(blockIdx.x, job, plan, kSamples);
  const SeededMatrix matrix(tiling, seed);
  const Pack<T, kSamples>* rows = stage_rows<T, kSamples>(job, slice);
  auto* signs = reinterpret_cast<uint32_t*>(shared_memory() + round_up(job.k * sizeof(*rows), 16));
  auto* shifts = signs + plan.chunk_words * job.k;
  const int samples = min(job.samples - slice.sample, int64_t{kSamples});

  int first_place = threadIdx.x;
  const int first_lane = peel(first_place, plan.lanes);
  int place_step = blockDim.x;
  const int lane_step = peel(place_step, plan.lanes);

  const int64_t done = slice.split * plan.split_size;
  const uint64_t end = plan.first_tile + min(done + plan.split_size, plan.tiles);
  for (uint64_t tile = plan.first_tile + done; tile < end;) {
    const int skipped = tile % kTilesPerSignWord;
    const int tiles = min(end - tile, uint64_t(plan.chunk_words * kTilesPerSignWord - skipped));
    __syncthreads();
    for (int i = threadIdx.x; i < ceil_div(skipped + tiles, kTilesPerSignWord) * job.k;
         i += blockDim.x) {
      const int word = plan.chunk_words > 1 ? i / job.k : 0;
      signs[i] = matrix.sign_word(tile + word * kTilesPerSignWord, i - word * job.k);
    }
    for (int i = threadIdx.x; i < tiles * job.c; i += blockDim.x) {
      shifts[i] = matrix.shift(tile + i / job.c, i % job.c);
    }
    __syncthreads();

    // Columns count from the chunk's first, which keeps them in 32 bits.
    const int64_t origin = matrix.first_column(tile);
    const int low = clamp(-origin, 0, matrix.width);
    const int high = min(job.d - origin, int64_t{tiles} * matrix.width);
    T* out = job.out.at<T>(slice.group, slice.sample) + origin;
    for (int place = first_place, lane = first_lane; place < tiles;) {
      const uint32_t* tile_signs = signs + (skipped + place) / kTilesPerSignWord * job.k;
      const uint32_t sign_shift = matrix.sign_shift(skipped + place);
      Pack<Sum<T>, kSamples> sums[kColumns] = {};
#pragma unroll 1
      for (int band = 0, first_row = 0; band < job.c; first_row += matrix.height(band++)) {
        const uint32_t shift = shifts[place * job.c + band];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const int position = min(lane + i * plan.lanes, matrix.width - 1);
          const int row = first_row + matrix.rotate(position, shift, matrix.height(band));
          const Pack<T, kSamples> values = rows[row];
          sums[i].add(values, unit_from_top_bit<Sum<T>>(tile_signs[row] << sign_shift));
        }
      }
      const int tile_end = min(high, (place + 1) * matrix.width);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const int column = place * matrix.width + lane + i * plan.lanes;
        if (column >= low && column < tile_end) {
          store_column(out + column, job.out.sample_stride, samples, sums[i], scale);
        }
      }
      lane += lane_step;
      place += place_step + (lane >= plan.lanes ? 1 : 0);
      lane -= lane >= plan.lanes ? plan.lanes : 0;
    }
    tile += tiles;
  }
}

__global__ void write_tables_kernel(Tiling tiling, Seed seed, int64_t* indices, int8_t* signs) {
  const int64_t index = global_thread();
  if (index >= tiling.d * tiling.c) return;
  const Entry entry = SeededMatrix(tiling, seed).entry(index / tiling.c, index % tiling.c);
  indices[index] = entry.row;
  signs[index] = entry.sign;
}

}  // namespace

cudaError_t transpose(const Launch& launch, const Seed& seed) {
  const Tiling tiling = tiling_of(launch.job, seed);
  return with_dtype(launch.job.dtype, [&](auto element) {
    using T = decltype(element);
    if (launch.plan.kernel == Kernel::kDirect) {
      return transpose_direct<T>(launch, SeededSource{tiling, seed});
    }
    return with_variant<kTransposeStaged>(launch.plan.variant, [&](auto constant) {
      constexpr Variant v = decltype(constant)::value;
      return run_plan(transpose_staged_kernel<T, v.samples, v.items>, launch, tiling, seed,
                      static_cast<Sum<T>>(launch.job.scale()));
    });
  });
}

cudaError_t write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                         cudaStream_t stream) {
  return enqueue(write_tables_kernel, ceil_div(tiling.d * tiling.c, kDirectThreads), kDirectThreads,
                 0, stream, tiling, seed, indices, signs);
}

}  // namespace sjlt::cuda
