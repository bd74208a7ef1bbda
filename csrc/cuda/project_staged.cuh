// The staged gather: a block streams tiles through shared memory, and each thread sums kRows rows
// of kSamples samples in registers. A block that owns all k rows reads the input once for any c.
#pragma once

#include "cuda/sink.cuh"
#include "cuda/stage_ring.cuh"

namespace sjlt::cuda {

// Leaves the sums of all teams with team 0, added pairwise in a fixed order.
template <class Sums, int kRows, int kSamples>
__device__ void merge_teams(Sums (&sums)[kRows][kSamples], const Plan& plan, int team) {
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

template <class T, int kPack, int kSamples, int kRows, int kOccupancy>
__global__ void __launch_bounds__(kStagedThreads, kOccupancy)
    project_staged_kernel(const Job job, const Plan plan, Tiling tiling, Seed seed, Sink<T> sink) {
  using Element = Pack<T, kPack>;
  const Staging& layout = plan.staging;
  uint32_t block = blockIdx.x;
  const Owner owner(job, plan, peel(block, plan.parts), kRows);
  const Slice slice(block, job, plan, kSamples * kPack);
  const SeededMatrix matrix(tiling, seed);
  const StageRing<T, kPack, kSamples> ring(job, plan, matrix, slice, owner);

  const uint64_t first_tile = plan.first_tile + slice.split * plan.split_size;
  const int steps = ceil_div(min(plan.split_size, plan.tiles - slice.split * plan.split_size),
                             layout.tiles());
  const auto tile_at = [&](int step) { return first_tile + int64_t{step} * layout.tiles(); };
  const uint32_t first_row = matrix.first_row(owner.band) + owner.first + owner.lane;

  for (int step = 0; step < min(layout.stages, steps); ++step) {
    ring.prepare(tile_at(step), step, step);
  }
  __syncthreads();
  const int lookahead = layout.stages - 1;
  for (int step = 0; step < lookahead; ++step) {
    if (step < steps) ring.start_copies(step);
    end_copy_batch();
  }

  Pack<Sum<T>, kPack> sums[kRows][kSamples] = {};
  uint32_t signs[kRows];
  // Step n uses buffer n mod stages, and table n mod (stages + 1).
  int buffer = 0;
  int table = 0;
  for (int step = 0; step < steps; ++step) {
    const uint64_t tile = tile_at(step) + owner.team * layout.run;
    if (step == 0 || tile % kTilesPerSignWord < static_cast<uint32_t>(layout.tiles())) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) signs[r] = matrix.sign_word(tile, first_row + r * plan.lanes);
    }

    wait_for_copies(lookahead - 1);
    __syncthreads();
    const int free_table = table == 0 ? layout.stages : table - 1;
    if (step + lookahead < steps) ring.start_copies(free_table == 0 ? layout.stages : free_table - 1);
    end_copy_batch();
    if (step + layout.stages < steps) ring.prepare(tile_at(step + layout.stages), free_table, buffer);

    const Route* routes = ring.own_routes(table);
#pragma unroll 1
    for (int i = 0; i < layout.run; ++i) {
      // Teams that share a warp start at different tiles, and so in different banks.
      const int place = (i + owner.team) & (layout.run - 1);
      const Route route = routes[place * layout.bands];
      const uint32_t sign_shift = matrix.sign_shift(tile + place);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        uint32_t at = (owner.lane + r * plan.lanes) * int{sizeof(Element)} - route.cut;
        at = add_then_min(at, ring.wrap(), at);
        const auto sign = unit_from_top_bit<Sum<T>>(signs[r] << sign_shift);
        const uint32_t element = route.base + at;
#pragma unroll
        for (int s = 0; s < kSamples; ++s) {
          // Loading even where the row takes nothing keeps the loop free of branches.
          const auto value = *shared_at<Element>(element + layout.sample_offsets[s]);
          sums[r][s].add_if(at < route.end, value, sign);
        }
      }
    }
    buffer = buffer + 1 == layout.stages ? 0 : buffer + 1;
    table = table == layout.stages ? 0 : table + 1;
  }

  merge_teams(sums, plan, owner.team);
  if (!owner.active || owner.team > 0) return;
  const int rows_left = matrix.height(owner.band) - owner.first - owner.lane;
  sink.open(slice.split, [&](auto* out, auto store) {
    out += job.out.index(slice.group, slice.sample, first_row);
#pragma unroll
    for (int s = 0; s < kSamples; ++s, out += kPack * job.out.sample_stride) {
      if (slice.sample + s * kPack >= job.samples) break;
      auto* target = out;
#pragma unroll
      for (int r = 0; r < kRows; ++r, target += plan.lanes * job.out.stride) {
        store(r * plan.lanes < rows_left, target, sums[r][s]);
      }
    }
  });
}

}  // namespace sjlt::cuda
