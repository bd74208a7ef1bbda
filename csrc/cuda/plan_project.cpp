// Plans for the seeded projection.
#include <algorithm>

#include "cuda/planner.h"

namespace sjlt::cuda {
namespace {

// Gives each thread its rows. Returns false if the variant cannot serve this k and c.
bool lay_out_rows(const Planner& planner, int max_threads, Plan& plan) {
  const int c = planner.job.c;
  const int band_lanes = ceil_div(int64_t{planner.tiling.height(0)}, plan.variant.items);
  Staging& layout = plan.staging;
  layout.windows = ceil_div(band_lanes, max_threads);
  if (layout.windows > 1) {
    plan.lanes = round_up(ceil_div(band_lanes, layout.windows), kWarp);
    layout.windows = ceil_div(band_lanes, plan.lanes);
    layout.bands = 1;
  } else {
    // Whole warps take a quicker path, which is worth some idle lanes.
    const int whole_warps = round_up(band_lanes, kWarp);
    plan.lanes = 4 * whole_warps <= 5 * band_lanes ? whole_warps : band_lanes;
    layout.bands = ceil_div(c, ceil_div(c, max_threads / plan.lanes));
  }
  layout.row_step = plan.lanes % kWarp == 0 ? kWarp : plan.lanes;
  plan.parts = ceil_div(c, layout.bands) * layout.windows;
  layout.teams = max_threads / (plan.lanes * layout.bands);
  if (layout.windows > 1) layout.teams = 1;
  plan.threads = round_up(layout.teams * layout.bands * plan.lanes, kWarp);
  return planner.tiling.height(0) >= plan.variant.items || plan.variant.items <= 4;
}

void lay_out_buffer(const Planner& planner, Plan& plan) {
  Staging& layout = plan.staging;
  const int element = planner.bytes() * plan.variant.pack(planner.bytes());
  layout.tile_pitch = layout.windows > 1
                          ? plan.lanes * plan.variant.items * element + 32 + kWindowSlack
                          : planner.tiling.width * element;
  // Rows past the band's end read as far past the tile, and copies write up to 15 bytes on either
  // side.
  const int spare_rows = std::max(0, plan.lanes * plan.variant.items - planner.tiling.width);
  const int bytes = layout.tiles() * layout.tile_pitch + spare_rows * element + 48;
  // Packs of neighbouring samples go to different banks. Otherwise the pitch keeps each sample's
  // address modulo 16.
  layout.sample_pitch =
      plan.variant.packed
          ? round_up(bytes, 128) + std::max(16, 128 / plan.variant.samples)
          : round_up(bytes, 16) + static_cast<int>(planner.job.in.sample_stride * element % 16);
  for (int s = 0; s < plan.variant.samples; ++s) layout.sample_offsets[s] = s * layout.sample_pitch;
  layout.round = 1;
  while (2 * layout.round * layout.run <= std::min(plan.lanes, kWarp)) layout.round *= 2;
  layout.buffer_bytes = round_up(plan.variant.samples * layout.sample_pitch + 16, 128);
}

Work staged_work(const Planner& planner, const Plan& plan) {
  const Staging& layout = plan.staging;
  const int pack = plan.variant.pack(planner.bytes());
  const double steps = static_cast<double>(plan.blocks / plan.splits) *
                       static_cast<double>(ceil_div(plan.tiles, layout.tiles()));
  const double visits = steps * plan.threads * layout.run * plan.variant.items;
  const double per_value = planner.bytes() == 2 ? 2 : 1;
  const double rehash = std::min(1.0, static_cast<double>(layout.tiles()) / kTilesPerSignWord);
  Work work;
  work.cache_bytes = planner.long_bytes() * plan.parts / layout.windows;
  const double wrapping = std::min(1.0, 1.0 * kWarp * plan.variant.items / planner.tiling.width);
  work.instructions = visits * (2 + 4 * wrapping + plan.variant.samples * (1 + pack * per_value)) +
                      steps * plan.threads * (70 + 16 * layout.run + 20 * rehash * plan.variant.items) +
                      steps * layout.routes() * 70;
  work.shared_cycles = visits * plan.variant.samples * std::max(4, pack * planner.bytes()) / 128;
  work.bytes_in_flight = work.cache_bytes / steps * (layout.stages - 1);
  work.serial_cycles = 3000;
  return work;
}

void offer_staged(Planner& planner, Plan plan) {
  Staging& layout = plan.staging;
  const int bytes = planner.bytes();
  const int merge_bytes =
      layout.teams / 2 * layout.bands * plan.lanes * sum_registers(plan.variant, bytes) * 4;
  const int registers = 128 / staged_occupancy(plan.variant, bytes);
  const auto set_buffers = [&](int64_t steps) {
    layout.buffers = static_cast<int>(std::min<int64_t>(layout.stages, steps));
    plan.shared_bytes = std::max(layout.ring_bytes(), merge_bytes) + layout.barrier_bytes();
    return planner.resident_blocks(plan, registers);
  };
  planner.cover_tiles(plan, layout.run);
  const int resident = set_buffers(ceil_div(plan.tiles, layout.tiles()));
  if (resident == 0) return;
  const int64_t blocks = plan.parts * plan.sample_blocks * planner.job.groups;
  int64_t offered = 0;
  for (const int64_t splits : planner.split_choices(blocks, resident, true)) {
    Planner::split(plan, plan.tiles, splits, layout.tiles());
    if (plan.splits == offered) continue;
    offered = plan.splits;
    plan.blocks = blocks * plan.splits;
    plan.scratch_bytes = planner.partial_bytes(plan.splits);
    const int resident_now = set_buffers(plan.split_size / layout.tiles());
    planner.offer(plan, resident_now, staged_work(planner, plan));
  }
}

void offer_direct(Planner& planner, Variant variant, int max_lanes) {
  const Job& job = planner.job;
  const int pack = variant.pack(planner.bytes());
  const int64_t sample_threads = ceil_div(job.samples, variant.samples * pack);
  Plan plan{Kernel::kDirect, variant, kDirectThreads};
  plan.lanes = static_cast<int>(std::min<int64_t>(sample_threads, max_lanes));
  plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
  planner.cover_tiles(plan, kDirectTilesInFlight);
  const int64_t threads = job.groups * plan.sample_blocks * plan.lanes * job.k;
  const int resident = planner.resident_blocks(plan, direct_registers(variant, planner.bytes()));
  int64_t offered = 0;
  for (const int64_t splits : planner.split_choices(threads, resident * kDirectThreads, true)) {
    Planner::split(plan, plan.tiles, splits, kDirectTilesInFlight);
    if (plan.splits == offered) continue;
    offered = plan.splits;
    plan.blocks = ceil_div(threads * plan.splits, kDirectThreads);
    plan.scratch_bytes = planner.partial_bytes(plan.splits);
    const double visits = static_cast<double>(threads * plan.splits * plan.split_size);
    Work work;
    work.cache_bytes = planner.long_bytes() * job.c;
    work.instructions = visits * (50 + variant.samples * (3 + 2 * pack));
    work.bytes_in_flight =
        1.0 * kDirectThreads * kDirectTilesInFlight * variant.samples * pack * planner.bytes();
    work.serial_cycles = 1000;
    planner.offer(plan, resident, work);
  }
}

// Whether so many samples per thread would mostly be padding.
bool too_many_samples(const Planner& planner, Variant variant) {
  const int samples = variant.samples * variant.pack(planner.bytes());
  return variant.samples > 1 && samples >= 2 * planner.job.samples;
}

}  // namespace

void plan_project_staged(Planner& planner) {
  const Job& job = planner.job;
  for (const Variant variant : kProjectStaged) {
    if (variant.packed ? !planner.packable() : job.in.stride != 1) continue;
    if (!fits_registers(variant, planner.bytes()) || too_many_samples(planner, variant)) continue;
    for (const int max_threads : {kStagedThreads / 4, kStagedThreads / 2, kStagedThreads}) {
      Plan plan{Kernel::kStaged, variant};
      if (!lay_out_rows(planner, max_threads, plan)) continue;
      if (plan.parts > job.c && max_threads < kStagedThreads && job.c > 1) continue;
      plan.sample_blocks = ceil_div(job.samples, variant.samples * variant.pack(planner.bytes()));
      Staging& layout = plan.staging;
      for (layout.run = 1; layout.run <= kTilesPerSignWord; layout.run *= 2) {
        lay_out_buffer(planner, plan);
        const bool last = layout.run == kTilesPerSignWord ||
                          int64_t{layout.tiles()} * planner.tiling.width >= job.d;
        if (layout.buffer_bytes >= 48 * plan.threads || last) {
          for (layout.stages = 2; layout.stages <= 4; ++layout.stages) offer_staged(planner, plan);
        }
        if (last || layout.buffer_bytes > 160 * plan.threads) break;
      }
    }
  }
}

void plan_project_direct(Planner& planner) {
  const Job& job = planner.job;
  const bool across_samples = job.in.sample_stride < job.in.stride && job.samples > 1;
  for (const Variant variant : kProjectDirect) {
    if ((variant.packed && !planner.packable()) || too_many_samples(planner, variant)) continue;
    if (!across_samples) {
      offer_direct(planner, variant, 1);
      continue;
    }
    for (const int max_lanes : {4, 8, 32, 256}) offer_direct(planner, variant, max_lanes);
  }
}

}  // namespace sjlt::cuda
