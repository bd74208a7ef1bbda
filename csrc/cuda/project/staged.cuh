// The staged gather: a block streams tiles through shared memory, and each thread sums kRows rows
// of kSamples samples in registers. A block that owns all k rows reads the input once for any c.
#pragma once

#include "cuda/common/sink.cuh"
#include "cuda/project/stage_ring.cuh"

namespace sjlt::cuda {

// The signs of a thread's rows in the kBits tiles at hand.
template <int kRows>
class RowSigns {
 public:
  static constexpr int kBits = sign_bits(kRows);

  template <class Seeded>
  __device__ void load(const Seeded& matrix, uint64_t tile, uint32_t row, uint32_t step) {
    matrix.template sign_words<kRows>(tile, row, step, [&](int r, uint32_t word) {
      if (kBits == 32 || r % 2 == 0) {
        words_[r * kBits / 32] = word;
      } else {
        words_[r / 2] = __byte_perm(word, words_[r / 2], (tile & 16) == 0 ? 0x5410 : 0x7632);
      }
    });
  }

  template <class S>
  __device__ S unit(int r, uint64_t tile) const {
    const uint32_t shift = SeededMatrix::sign_shift(tile) % kBits + r * kBits % 32;
    return unit_from_top_bit<S>(words_[r * kBits / 32] << shift);
  }

 private:
  uint32_t words_[kRows * kBits / 32];
};

// Leaves the sums of all teams with team 0, added pairwise in a fixed order.
template <class Sums, int kRows, int kSamples>
__device__ void merge_teams(Sums (&sums)[kRows][kSamples], const ProjectStagedPlan& plan,
                            int team) {
  const int team_threads = plan.lanes * plan.staging.bands;
  for (int teams = plan.staging.teams; teams > 1; teams -= teams / 2) {
    const int movers = teams / 2;
    const int stayers = teams - movers;
    const auto cell = [&](int thread, int r, int s) -> Sums& {
      return reinterpret_cast<Sums*>(
          shared_memory())[(r * kSamples + s) * movers * team_threads + thread];
    };
    __syncthreads();
    if (team >= stayers && team < teams) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int s = 0; s < kSamples; ++s) {
          cell(threadIdx.x - stayers * team_threads, r, s) = sums[r][s];
        }
      }
    }
    __syncthreads();
    if (team < movers) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int s = 0; s < kSamples; ++s) sums[r][s].add(cell(threadIdx.x, r, s), 1);
      }
    }
  }
}

template <class T, int kPack, int kSamples, int kRows, int kOccupancy, class Input>
__global__ void __launch_bounds__(kStagedThreads, kOccupancy)
    project_staged_kernel(const Job job, const ProjectStagedPlan plan,
                          const __grid_constant__ Input input, Seed seed, Sink<T> sink) {
  wait_for_earlier_kernels();
  using Element = Pack<T, kPack>;
  constexpr int kBytes = sizeof(Element);
  const Staging& layout = plan.staging;
  uint32_t block = blockIdx.x;
  const Owner owner(job, plan, peel(block, plan.parts), kRows);
  const Slice slice(block, job, plan, kSamples * kPack);
  const uint32_t first_row = input.tiling.first_row(owner.band) + owner.first + owner.row;

  Pack<Sum<T>, kPack> sums[kRows][kSamples] = {};
  RingPosition position;
  input.read(job, plan, slice.split, [&](const Job& piece, const auto& tiling, TileRange tiles) {
    using Seeded = MatrixOver<decltype(Input::tiling)>;
    const Seeded matrix(tiling, seed);
    StageRing<T, kPack, kSamples, Seeded> ring(piece, plan, matrix, slice, owner, tiles, position);
    RowSigns<kRows> signs;
    for (int step = 0; step < ring.steps(); ++step) {
      const uint64_t tile = ring.tile(step) + owner.team * layout.run;
      if (step == 0 || tile % signs.kBits < static_cast<uint32_t>(layout.tiles())) {
        signs.load(matrix, tile, first_row, layout.row_step);
      }
      ring.enter(step);

#pragma unroll 1
      for (int i = 0; i < layout.run; ++i) {
        // Teams that share a warp start at different tiles, and so in different banks.
        const int place = (i + owner.team) & (layout.run - 1);
        const Route route = ring.route(place);
        const auto add_row = [&](int r, uint32_t address) {
          const auto sign = signs.template unit<Sum<T>>(r, tile + place);
#pragma unroll
          for (int s = 0; s < kSamples; ++s) {
            sums[r][s].add_from(shared_at<Element>(address + layout.sample_offsets[s]), sign);
          }
        };
        // Most warps meet neither the wrap nor the tile's end, and need no arithmetic per row.
        uint32_t unwrapped = owner.row * kBytes - route.cut;
        const uint32_t first = add_then_min(unwrapped, ring.wrap(), unwrapped);
        if (layout.row_step == kWarp &&
            __all_sync(~0U, first + (kRows - 1) * kWarp * kBytes < route.end)) {
#pragma unroll
          for (int r = 0; r < kRows; ++r) add_row(r, route.base + first + r * kWarp * kBytes);
        } else {
#pragma unroll
          for (int r = 0; r < kRows; ++r, unwrapped += layout.row_step * kBytes) {
            const uint32_t at = add_then_min(unwrapped, ring.wrap(), unwrapped);
            add_row(r, at < route.end ? route.base + at : ring.zero());
          }
        }
      }
      ring.leave(step);
    }
    if constexpr (Input::kIsList) position = ring.close();
  });

  merge_teams(sums, plan, owner.team);
  if (!owner.active || owner.team > 0) return;
  const int rows_left = input.tiling.height(owner.band) - owner.first - owner.row;
  if constexpr (Input::kIsInterleaved) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r * layout.row_step >= rows_left) break;
      uint32_t row = first_row + r * layout.row_step;
      const int sample = peel(row, input.tiling.samples);
      sink.store(slice.split, job.out.index(slice.group, sample, row), sums[r][0]);
    }
    return;
  }
  sink.open(slice.split, [&](auto* out, auto store) {
    out += job.out.index(slice.group, slice.sample, first_row);
#pragma unroll
    for (int s = 0; s < kSamples; ++s, out += kPack * job.out.sample_stride) {
      if (slice.sample + s * kPack >= job.samples) break;
      auto* target = out;
#pragma unroll
      for (int r = 0; r < kRows; ++r, target += layout.row_step * job.out.stride) {
        store(r * layout.row_step < rows_left, target, sums[r][s]);
      }
    }
  });
}

template <class T, class Input>
cudaError_t project(const Launch& launch, const ProjectStagedPlan& plan, const Input& input,
                    const Seed& seed) {
  return with_variant<kProjectStaged>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    if constexpr (fits_registers(v, sizeof(T)) && !(v.packed && Input::kIsList) &&
                  !(Input::kIsInterleaved && !v.has_one_sample())) {
      constexpr int kOccupancy = staged_occupancy(v, sizeof(T));
      return run_projection<T>(
          project_staged_kernel<T, v.pack(sizeof(T)), v.samples, v.items, kOccupancy, Input>,
          launch, plan, input, seed);
    }
    return cudaErrorInvalidConfiguration;
  });
}

}  // namespace sjlt::cuda
