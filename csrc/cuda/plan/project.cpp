// Plans for the seeded projection.
#include "cuda/plan/small.h"

namespace sjlt::cuda {
namespace {

// Keeps sums of band numbers well inside 32 bits.
constexpr int kMaxStagedBands = 1 << 24;
// A buffer's data starts up to 30 bytes in, and a copy writes up to 15 bytes past its end.
constexpr int kLeadBytes = 32;
constexpr int kOverrunBytes = 16;
constexpr int kBankBytes = 128;  // of all the banks of shared memory, and also of a cache line
// The stages worth offering have so many bytes for each thread, or are as large as they can get.
constexpr int kMinStageBytes = 48;
constexpr int kMaxStageBytes = 320;

// Gives each thread its rows. Returns false if the variant cannot serve this k and c.
bool lay_out_rows(const Planner& planner, int max_threads, ProjectStagedPlan& plan) {
  const int c = planner.job.c;
  const int band_lanes =
      static_cast<int>(ceil_div(int64_t{planner.tallest_band()}, plan.variant.items));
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
  return planner.tallest_band() >= plan.variant.items || plan.variant.items <= 4;
}

void lay_out_buffer(const Planner& planner, ProjectStagedPlan& plan) {
  Staging& layout = plan.staging;
  const int element = planner.bytes() * plan.variant.pack(planner.bytes());
  layout.tile_pitch = layout.windows > 1
                          ? plan.lanes * plan.variant.items * element + kLeadBytes + kWindowSlack
                          : planner.width() * element;
  const int bytes = kZeroBytes + layout.tiles() * layout.tile_pitch + kLeadBytes + kOverrunBytes;
  // Packs of neighbouring samples go to different banks. Otherwise the pitch keeps each sample's
  // address modulo 16.
  layout.sample_pitch =
      plan.variant.packed
          ? round_up(bytes, kBankBytes) + std::max(16, kBankBytes / plan.variant.samples)
          : round_up(bytes, 16) + static_cast<int>(planner.job.in.sample_stride * element % 16);
  for (int s = 0; s < plan.variant.samples; ++s) layout.sample_offsets[s] = s * layout.sample_pitch;
  layout.round = 1;
  while (2 * layout.round * layout.run <= std::min(plan.lanes, kWarp)) layout.round *= 2;
  layout.buffer_bytes = round_up(plan.variant.samples * layout.sample_pitch + 16, kBankBytes);
}

// How many of a warp's teams read the same banks. Each starts a run and a tile after the one
// before.
double teams_in_one_bank(const ProjectStagedPlan& plan) {
  const Staging& layout = plan.staging;
  const double teams = std::min<double>(layout.teams, ratio(kWarp, plan.lanes * layout.bands));
  const int stride = (layout.run + 1) * layout.tile_pitch % kBankBytes;
  const int distance = std::max(1, std::min(stride, kBankBytes - stride));
  if (layout.tile_pitch > kBankBytes / 4 || teams < 1) return 1;
  return std::clamp(ratio(layout.tile_pitch, distance), 1.0, teams);
}

Work work_of(const Planner& planner, const ProjectStagedPlan& plan, int resident) {
  using namespace cost::project_staged;
  const Staging& layout = plan.staging;
  const Variant variant = plan.variant;
  const int pack = variant.pack(planner.bytes());
  const double element = planner.bytes() * pack;
  const double width = planner.width();
  const auto blocks = static_cast<double>(plan.blocks);
  const double steps =
      rounds(static_cast<double>(std::min(plan.tiles_per_split, plan.tiles)), layout.tiles());
  const double tiles = steps * layout.run;
  const double reads = ratio(plan.parts, layout.windows);
  const double bytes = planner.long_bytes() * reads / blocks;
  const double copies = steps * variant.samples * layout.spans();
  const bool whole_warps = layout.row_step == kWarp;

  const double wrapping = whole_warps ? share(kWarp * variant.items, width) : 1;
  const double row_ops =
      kRowOps + kWrappedRowOps * wrapping + variant.samples * (1 + pack * planner.add_ops());
  const double hashes = 1 + steps * share(layout.tiles(), sign_bits(variant.items));
  const double conflicts = kConflictsPerByte * std::min(element, 4.0) *
                           share(kConflictLanes, plan.lanes) * share(width * element, kBankBytes);
  const double loads = variant.items * variant.samples * std::max(1.0, element / 4);
  const double tile_busy = kLoadBusy * loads * (whole_warps ? 1 : 1 + conflicts) +
                           kSharedBankBusy * loads * (teams_in_one_bank(plan) - 1) +
                           kRouteBusy / std::min(plan.lanes, 8);
  // Packs are copied in pieces, unless the block takes all samples.
  const bool shares_lines = plan.sample_blocks > 1;
  const double pieces = bytes / (shares_lines ? element * variant.samples : kBankBytes);
  const double copying = bytes / kCopiedBytesPerCycle +
                         (variant.packed ? kPackedPieceBusy * pieces : kCopyBusy * copies);
  const double flight = std::min<double>(resident, rounds(blocks, planner.device.num_sms)) * bytes /
                        steps * layout.buffers / kFlightBytes;
  const double drift = (layout.stages - 2) * kDriftWaste * share(planner.long_bytes(), kDriftBytes);
  // With many parts, few blocks of samples run at a time, and they use little of each line.
  const double used_bytes = element * variant.samples * rounds(planner.device.num_sms, plan.parts);
  const double unused = kUnusedLineWaste * (1 - share(used_bytes, 2 * kBankBytes));
  const double waste = variant.packed && shares_lines
                           ? (layout.teams > 1 ? kPackedTeamsWaste : kPackedWaste) + drift + unused
                           : kFlightWaste * flight + kLostBytesPerCopy * copies / bytes;
  // Parts that do not run at the same time share nothing.
  const double apart = 1 - share(1.0 * resident * planner.device.num_sms, plan.parts);
  const double rereads =
      (reads - 1) * (kRereadWaste + kFlightRereadWaste * flight + kApartWaste * apart);
  const bool is_interleaved = planner.interleaved > 1;
  const double division_ops = is_interleaved ? kDivisionOps : 0;

  Work work;
  work.ops = kSetupOps + kStepOps * steps +
             tiles * (kTileOps + kRouteOps / plan.lanes + variant.items * row_ops) +
             variant.items * ((kHashOps + division_ops) * hashes + division_ops +
                              kStoreOps * variant.samples * pack);
  work.busy = copying + tiles * ratio(plan.threads, kWarp) * tile_busy;
  if (is_interleaved && planner.job.out.stride == 1)
    work.busy += kScatteredStoreBusy * plan.threads * variant.items;
  work.wait = kSetupWait + steps * (kStepWait + kBufferWait / (layout.stages - 1)) +
              bytes / steps / kFirstStepBytesPerCycle +
              (variant.packed && layout.stages == 2 ? kPackedWaitPerBusy * copying : 0);
  work.memory_bytes = planner.short_bytes() + planner.long_bytes() * (1 + rereads) * (1 + waste);
  return work;
}

void offer_splits(const Planner& planner, ProjectStagedPlan plan, Candidates<ProjectPlan>& all) {
  const int bytes = planner.bytes();
  const int tiles = plan.staging.tiles();
  const int merge_bytes = plan.staging.teams / 2 * plan.staging.bands * plan.lanes *
                          sum_registers(plan.variant, bytes) * 4;
  // Sizes the shared memory for blocks of so many tiles, and returns how many fit side by side.
  const auto fit = [&](ProjectStagedPlan& sized, int64_t block_tiles) {
    Staging& layout = sized.staging;
    layout.buffers =
        static_cast<int>(std::min<int64_t>(layout.stages, ceil_div(block_tiles, tiles)));
    sized.shared_bytes = std::max(layout.ring_bytes(), merge_bytes) + layout.barrier_bytes();
    if (sized.variant.packed) {
      // Blocks share the input's cache lines, so they must keep pace. Two on one SM do not.
      sized.shared_bytes = std::max(sized.shared_bytes, planner.device.shared_per_sm / 2 + 16);
    }
    const int threads = kStagedThreads * staged_occupancy(sized.variant, bytes);
    return planner.resident_blocks(sized, kRegistersPerSm / threads);
  };
  planner.cover_tiles(plan, plan.tile_alignment(), plan.tiles_per_step());
  const int resident = fit(plan, plan.tiles);
  const int64_t blocks = plan.parts * plan.sample_blocks * planner.job.groups;
  const auto offer = [&](ProjectStagedPlan split, int64_t size) {
    split.tiles_per_split = size;
    const int together = fit(split, size);
    planner.offer(all, split, together, work_of(planner, split, together));
  };
  planner.for_each_split(plan, plan.tiles, tiles, blocks, resident, true, offer);
}

void offer_stage_sizes(const Planner& planner, ProjectStagedPlan plan,
                       Candidates<ProjectPlan>& all) {
  Staging& layout = plan.staging;
  for (layout.run = 1;; layout.run *= 2) {
    lay_out_buffer(planner, plan);
    const bool last = layout.run == sign_bits(plan.variant.items) ||
                      int64_t{layout.tiles()} * planner.width() >= planner.job.d;
    if (layout.buffer_bytes >= kMinStageBytes * plan.threads || last) {
      for (layout.stages = 2; layout.stages <= 3; ++layout.stages) offer_splits(planner, plan, all);
    }
    if (last || layout.buffer_bytes > kMaxStageBytes / 2 * plan.threads) return;
  }
}

Work work_of(const Planner& planner, const ProjectDirectPlan& plan, int resident, bool across) {
  using namespace cost::project_direct;
  const Job& job = planner.job;
  const int samples = plan.variant.samples;
  const int pack = plan.variant.pack(planner.bytes());
  const auto tiles = static_cast<double>(plan.tiles_per_split);
  const double element = pack * planner.bytes();
  const double stretch = element * (across ? plan.lanes : kWarp);
  const double running = 1.0 * resident * planner.device.num_sms * kDirectThreads;
  const double passes = std::clamp<double>(kPassesPerWave * job.k * plan.lanes / running, 1, job.c);
  const double reads =
      passes + (job.c - passes) * (kRereadWaste + kDriftWaste * tiles / (tiles + kDriftTiles));
  const bool scattered = across && job.out.stride == 1;
  const double waste = across ? kAcrossSamplesWaste + kLostBytesPerRead / (stretch * samples) +
                                    (scattered ? kScatteredLaneWaste * plan.lanes : 0)
                              : kAlongRowsWaste + kLostBytesPerRead / stretch;
  const double lines = std::max(1.0, kWarp * element / std::min<double>(stretch, kBankBytes));
  Work work;
  work.ops = kSetupOps + tiles * (kTileOps + samples * (kLoadOps + pack * planner.add_ops()));
  work.busy = kLoadBusy * tiles * samples * lines;
  if (scattered) {
    work.busy += kScatteredStoreBusy * kDirectThreads * samples * pack * share(plan.lanes, kWarp);
  }
  work.wait = kSetupWait + kStepWait * tiles / kDirectTilesInFlight;
  work.memory_bytes = planner.short_bytes() + planner.long_bytes() * reads * (1 + waste);
  return work;
}

bool serves(const Planner& planner, Variant variant) {
  const int pack = variant.pack(planner.bytes());
  if (variant.samples > 1 && planner.too_many(variant.samples * pack)) return false;
  return !variant.packed || planner.has_packs();
}

void add_staged(const Planner& planner, Candidates<ProjectPlan>& all) {
  const Job& job = planner.job;
  if (job.c > kMaxStagedBands) return;
  for (const Variant variant : kProjectStaged) {
    if (!serves(planner, variant) || !fits_registers(variant, planner.bytes())) continue;
    if (!variant.packed && job.in.stride != 1) continue;
    for (const int max_threads : {kStagedThreads / 4, kStagedThreads / 2, kStagedThreads}) {
      ProjectStagedPlan plan{variant};
      if (!lay_out_rows(planner, max_threads, plan)) continue;
      plan.sample_blocks = ceil_div(job.samples, variant.samples * variant.pack(planner.bytes()));
      // Small blocks would only add to the re-reading that windows cause where c > 1.
      if (job.c == 1 || plan.staging.windows == 1 || max_threads == kStagedThreads) {
        offer_stage_sizes(planner, plan, all);
      }
    }
  }
}

void add_direct(const Planner& planner, Candidates<ProjectPlan>& all) {
  const Job& job = planner.job;
  // Neighbouring threads take neighbouring samples if those are closer in memory than columns.
  const bool across = job.in.sample_stride < job.in.stride && job.samples > 1;
  for (const Variant variant : kProjectDirect) {
    if (!serves(planner, variant)) continue;
    const int64_t sample_threads =
        ceil_div(job.samples, variant.samples * variant.pack(planner.bytes()));
    for (const int max_lanes : {4, 8, 32}) {
      ProjectDirectPlan plan{variant, kDirectThreads};
      if (across) plan.lanes = static_cast<int>(std::min<int64_t>(sample_threads, max_lanes));
      plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
      planner.cover_tiles(plan, plan.tile_alignment(), plan.tiles_per_step());
      const int64_t threads = job.groups * plan.sample_blocks * plan.lanes * job.k;
      const int resident =
          planner.resident_blocks(plan, direct_registers(variant, planner.bytes()));
      const auto offer = [&](ProjectDirectPlan split, int64_t size) {
        split.tiles_per_split = size;
        split.blocks = ceil_div(threads * split.splits, kDirectThreads);
        planner.offer(all, split, resident, work_of(planner, split, resident, across));
      };
      planner.for_each_split(plan, plan.tiles, kDirectTilesInFlight, threads,
                             resident * kDirectThreads, true, offer);
      if (!across || sample_threads <= max_lanes) break;
    }
  }
}

void add_resident(const Planner& planner, Candidates<ProjectPlan>& all) {
  using namespace cost::resident;
  const Job& job = planner.job;
  if (!planner.has_packs() || job.groups > 1 || job.c == 1 || job.samples > INT32_MAX / 2 ||
      job.in.stride > INT32_MAX / planner.tallest_band())
    return;
  ResidentPlan plan{Variant{1, ResidentPlan::rows(planner.bytes()), true}, ResidentPlan::kThreads};
  constexpr int kSectorLanes = 2;
  const int pack = plan.variant.pack(planner.bytes());
  const int64_t rows = ceil_div(planner.tallest_band(), plan.variant.items);
  const int64_t capacity = int64_t{planner.device.num_sms} * plan.kBlocksPerSm;
  const int64_t most_lanes = capacity / job.c * plan.threads / rows / kSectorLanes * kSectorLanes;
  planner.cover_tiles(plan, kTilesPerSignWord);
  if (most_lanes == 0 || plan.tiles > INT32_MAX / 2) return;
  plan.sample_blocks = ceil_div(job.samples / pack, most_lanes);
  plan.lanes =
      static_cast<int>(round_up(ceil_div(job.samples / pack, plan.sample_blocks), kSectorLanes));
  plan.blocks_per_band = static_cast<int>(ceil_div(rows * plan.lanes, plan.threads));
  const int64_t blocks = int64_t{plan.blocks_per_band} * job.c;
  const int64_t split_bytes = job.projected_elements() * sum_bytes(job.dtype);
  const int64_t wanted = clamp(kMaxPartialBytes / split_bytes, 1, capacity / blocks);
  plan.tiles_per_split = round_up(ceil_div(plan.tiles, wanted), kTilesPerSignWord);
  plan.splits = ceil_div(plan.tiles, plan.tiles_per_split);
  plan.blocks = blocks * plan.splits;
  plan.scratch_bytes = (plan.splits > 1 ? plan.splits * split_bytes : 0) + 16;
  const double steps = static_cast<double>(plan.sample_blocks * plan.tiles_per_split) *
                       rounds(static_cast<double>(plan.blocks), planner.device.num_sms);
  const double memory = (planner.long_bytes() * (1 + kWaste) + planner.short_bytes() +
                         2.0 * static_cast<double>(plan.scratch_bytes)) /
                        planner.device.num_sms / planner.memory_bytes_per_cycle();
  const double cycles =
      cost::kSecondLaunchCycles + kSlabCycles * static_cast<double>(plan.sample_blocks) +
      std::max(memory, steps * (planner.bytes() == 2 ? kHalfTileCycles : kTileCycles));
  all.push_back({plan, cycles});
}

}  // namespace

void add_candidates(const Planner& planner, Candidates<ProjectPlan>& all) {
  add_direct(planner, all);
  add_small(planner, false, false, all);
  add_dense(planner, false, false, all);
  add_resident(planner, all);
  add_staged(planner, all);
  planner.as_interleaved([&](const Planner& joined) { add_staged(joined, all); });
  add_paired(planner, all);
  planner.as_interleaved([&](const Planner& joined) { add_paired(joined, all); });
}

}  // namespace sjlt::cuda
