// Plans for the seeded projection.
#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

// Keeps sums of band numbers well inside 32 bits.
constexpr int kMaxStagedBands = 1 << 24;

// Gives each thread its rows. Returns false if the variant cannot serve this k and c.
bool lay_out_rows(const Planner& planner, int max_threads, Plan& plan) {
  const int c = planner.job.c;
  const int band_lanes =
      static_cast<int>(ceil_div(int64_t{planner.tiling.height(0)}, plan.variant.items));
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
  // The data starts up to 30 bytes in, and a copy writes up to 15 bytes past its end.
  const int bytes = kZeroBytes + layout.tiles() * layout.tile_pitch + 48;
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

Work staged_work(const Planner& planner, const Plan& plan, int resident) {
  const Staging& layout = plan.staging;
  const Variant variant = plan.variant;
  const int pack = variant.pack(planner.bytes());
  const double element = planner.bytes() * pack;
  const double width = planner.tiling.width;
  const auto blocks = static_cast<double>(plan.blocks);
  const double steps =
      rounds(static_cast<double>(std::min(plan.split_size, plan.tiles)), layout.tiles());
  const double tiles = steps * layout.run;
  const double reads = ratio(plan.parts, layout.windows);
  const double bytes = planner.long_bytes() * reads / blocks;
  const double copies = steps * variant.samples * layout.spans();
  const bool whole_warps = layout.row_step == kWarp;

  const double wrapping = whole_warps ? share(kWarp * variant.items, width) : 1;
  const double per_row = 1.4 + 6.2 * wrapping + variant.samples * (1 + pack * planner.add_cost());
  const double hashes = 1 + steps * share(layout.tiles(), sign_bits(variant.items));
  const double conflicts = whole_warps ? 0
                                       : 1.3 * std::min(element, 4.0) * share(24, plan.lanes) *
                                             share(width * element, 128);
  const double loads = variant.items * variant.samples * std::max(1.0, element / 4);
  const double copying = variant.packed ? bytes / 9.4 : bytes / 32 + 14 * copies;
  // Memory serves many requests at once less well, and blocks that read the same data drift apart.
  const double in_flight =
      std::min<double>(resident, rounds(blocks, planner.device.multiprocessors)) * bytes / steps *
      layout.buffers / (128 << 10);
  const double drift = (layout.stages - 2) * 0.4 * share(planner.long_bytes(), 4e9);
  const double packed_waste = (layout.teams > 1 ? 0.3 : 0.28) + drift;
  const double waste = variant.packed ? packed_waste : 0.076 * in_flight + 24 * copies / bytes;

  Work work;
  work.instructions = 450 + 145 * steps +
                      tiles * (19 + ratio(128, plan.lanes) + variant.items * per_row) +
                      variant.items * (30 * hashes + 19 * variant.samples * pack);
  work.load_cycles =
      copying + tiles * ratio(plan.threads, kWarp) *
                    (0.24 * loads * (1 + conflicts) + ratio(4, std::min(plan.lanes, 8)));
  work.wait_cycles = 1400 + steps * (430 + ratio(275, layout.stages - 1)) + bytes / steps / 18 +
                     (variant.packed && layout.stages == 2 ? 0.45 * copying : 0);
  work.memory_bytes = planner.short_bytes() + planner.long_bytes() *
                                                  (1 + (reads - 1) * (0.18 + 0.045 * in_flight)) *
                                                  (1 + waste);
  return work;
}

void offer_staged(Planner& planner, Plan plan) {
  const int bytes = planner.bytes();
  const int tiles = plan.staging.tiles();
  const int merge_bytes = plan.staging.teams / 2 * plan.staging.bands * plan.lanes *
                          sum_registers(plan.variant, bytes) * 4;
  // Sizes the shared memory for blocks of so many tiles, and returns how many fit side by side.
  const auto fit = [&](Plan& sized, int64_t block_tiles) {
    Staging& layout = sized.staging;
    layout.buffers =
        static_cast<int>(std::min<int64_t>(layout.stages, ceil_div(block_tiles, tiles)));
    sized.shared_bytes = std::max(layout.ring_bytes(), merge_bytes) + layout.barrier_bytes();
    if (sized.variant.packed) {
      // Blocks share the input's cache lines, so they must keep pace. Two on a multiprocessor do
      // not.
      sized.shared_bytes =
          std::max(sized.shared_bytes, planner.device.shared_per_multiprocessor / 2 + 16);
    }
    return planner.resident_blocks(sized, 128 / staged_occupancy(sized.variant, bytes));
  };
  planner.cover_tiles(plan, plan.tile_alignment());
  const int resident = fit(plan, plan.tiles);
  if (resident == 0) return;
  const int64_t blocks = plan.parts * plan.sample_blocks * planner.job.groups;
  planner.for_each_split(plan, plan.tiles, tiles, blocks, resident, true, [&](Plan split) {
    split.blocks = blocks * split.splits;
    const int together = fit(split, split.split_size);
    planner.offer(split, together, staged_work(planner, split, together));
  });
}

// Offers stages of 48 to 320 bytes per thread, or as large as they can get.
void offer_stage_sizes(Planner& planner, Plan plan) {
  Staging& layout = plan.staging;
  for (layout.run = 1;; layout.run *= 2) {
    lay_out_buffer(planner, plan);
    const bool last = layout.run == sign_bits(plan.variant.items) ||
                      int64_t{layout.tiles()} * planner.tiling.width >= planner.job.d;
    if (layout.buffer_bytes >= 48 * plan.threads || last) {
      for (layout.stages = 2; layout.stages <= 3; ++layout.stages) offer_staged(planner, plan);
    }
    if (last || layout.buffer_bytes > 160 * plan.threads) return;
  }
}

Work direct_work(const Planner& planner, const Plan& plan, int resident, bool across_samples) {
  const Job& job = planner.job;
  const int samples = plan.variant.samples;
  const int pack = plan.variant.pack(planner.bytes());
  const auto tiles = static_cast<double>(plan.split_size);
  const double element = pack * planner.bytes();
  const double stretch = element * (across_samples ? plan.lanes : kWarp);
  // Bands find each other's data in the cache only if they run together, and keep in step.
  const double running = 1.0 * resident * planner.device.multiprocessors * kDirectThreads;
  const double passes = std::clamp<double>(1.85 * job.k * plan.lanes / running, 1, job.c);
  const double reads = passes + (job.c - passes) * (0.1 + 0.15 * tiles / (tiles + 256));
  const bool scattered = across_samples && job.out.stride == 1;
  const double waste =
      across_samples ? 0.02 + 6.5 / (stretch * samples) + (scattered ? 0.0005 * plan.lanes : 0)
                     : 0.1 + 6.5 / stretch;
  Work work;
  work.instructions = 240 + tiles * (69 + samples * (8 + pack * planner.add_cost()));
  work.load_cycles =
      2.4 * tiles * samples * std::max(1.0, kWarp * element / std::min(stretch, 128.0)) +
      (scattered ? 5.5 * kDirectThreads * samples * pack * share(plan.lanes, kWarp) : 0);
  work.wait_cycles = 900 + 850 * tiles / kDirectTilesInFlight;
  work.memory_bytes = planner.short_bytes() + planner.long_bytes() * reads * (1 + waste);
  return work;
}

bool serves(const Planner& planner, Variant variant) {
  const Job& job = planner.job;
  const int pack = variant.pack(planner.bytes());
  if (variant.samples > 1 && planner.too_many(variant.samples * pack)) return false;
  return !variant.packed ||
         (planner.pieces == 1 && job.in.sample_stride == 1 && job.samples % pack == 0 &&
          job.in.stride % pack == 0 && job.in.group_stride % pack == 0 &&
          reinterpret_cast<uintptr_t>(job.in.data) % 16 == 0);
}

}  // namespace

void plan_project_staged(Planner& planner) {
  const Job& job = planner.job;
  if (job.c > kMaxStagedBands) return;
  for (const Variant variant : kProjectStaged) {
    if (!serves(planner, variant) || !fits_registers(variant, planner.bytes())) continue;
    if (!variant.packed && job.in.stride != 1) continue;
    for (const int max_threads : {kStagedThreads / 4, kStagedThreads / 2, kStagedThreads}) {
      Plan plan{Kernel::kStaged, variant};
      if (!lay_out_rows(planner, max_threads, plan)) continue;
      plan.sample_blocks = ceil_div(job.samples, variant.samples * variant.pack(planner.bytes()));
      // Small blocks would only add to the re-reading that windows cause where c > 1.
      if (job.c == 1 || plan.staging.windows == 1 || max_threads == kStagedThreads) {
        offer_stage_sizes(planner, plan);
      }
    }
  }
}

void plan_project_direct(Planner& planner) {
  const Job& job = planner.job;
  const bool across_samples = job.in.sample_stride < job.in.stride && job.samples > 1;
  for (const Variant variant : kProjectDirect) {
    if (!serves(planner, variant)) continue;
    const int64_t sample_threads =
        ceil_div(job.samples, variant.samples * variant.pack(planner.bytes()));
    for (const int max_lanes : {4, 8, 32}) {
      Plan plan{Kernel::kDirect, variant, kDirectThreads};
      if (across_samples)
        plan.lanes = static_cast<int>(std::min<int64_t>(sample_threads, max_lanes));
      plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
      planner.cover_tiles(plan, plan.tile_alignment());
      const int64_t threads = job.groups * plan.sample_blocks * plan.lanes * job.k;
      const int resident =
          planner.resident_blocks(plan, direct_registers(variant, planner.bytes()));
      planner.for_each_split(plan, plan.tiles, kDirectTilesInFlight, threads,
                             resident * kDirectThreads, true, [&](Plan split) {
                               split.blocks = ceil_div(threads * split.splits, kDirectThreads);
                               planner.offer(split, resident,
                                             direct_work(planner, split, resident, across_samples));
                             });
      if (!across_samples || sample_threads <= max_lanes) break;
    }
  }
}

}  // namespace sjlt::cuda
