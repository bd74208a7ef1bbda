// Plans for the seeded kernels that take one sample in 16 bits, as pairs.
#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

constexpr int kBytes = 2;
// Keeps all numbers that a kernel divides small enough for its quick division.
constexpr int kMaxHeight = 1 << 15;
constexpr int kCopySlack = 32;  // a copy starts up to 14 bytes early, and ends as late

bool suits_pairs(const Planner& planner) {
  return planner.bytes() == kBytes && planner.pieces == 1 && planner.job.c > 1 &&
         planner.job.c <= kWarp && planner.tallest_band() <= kMaxHeight;
}

// Lanes in different tiles read from banks at random.
double conflicts(double lanes_of_a_tile, double most) {
  return 1 + most * (1 - share(lanes_of_a_tile, kWarp));
}

Work work_of(const Planner& planner, const ProjectPairedPlan& plan) {
  using namespace cost::project_paired;
  const int rows = plan.variant.items;
  const double steps =
      rounds(static_cast<double>(std::min(plan.tiles_per_split, plan.tiles)), plan.step_tiles);
  const double seams = rounds(plan.step_tiles * rows, plan.threads);
  const double hashes =
      rounds(plan.step_tiles * plan.bands, plan.threads) +
      share(plan.step_tiles, kTilesPerSignWord) *
          rounds(rounds(plan.step_tiles, kTilesPerSignWord) * plan.sign_rows, plan.threads);
  const double sign_loads = rows * share(plan.step_tiles, kTilesPerPairWord);
  const double warps = ratio(plan.threads, kWarp);
  Work work;
  work.ops = kSetupOps + kStoreOps * rows +
             steps * (kStepOps + kCopyOps * rounds(plan.buffer_bytes, 16 * plan.threads) +
                      kSeamOps * seams + kHashOps * hashes + kSignOps * sign_loads +
                      plan.run * (kTileOps + kRowOps * rows));
  work.busy = steps * warps *
              (kLoadBusy * plan.run * rows * conflicts(plan.lanes, kConflicts) + kSeamBusy * seams +
               kSignBusy * sign_loads);
  work.wait = kSetupWait + kTeamWait * plan.teams + steps * kStepWait +
              plan.buffer_bytes / kFirstStepBytesPerCycle;
  work.memory_bytes =
      planner.short_bytes() + planner.long_bytes() * (1 + kWaste + kRereadWaste * (plan.parts - 1));
  return work;
}

void lay_out_memory(const Planner& planner, ProjectPairedPlan& plan) {
  const int rows = plan.variant.items;
  const int words = ceil_div(plan.step_tiles, kTilesPerSignWord);
  plan.buffer_bytes = round_up(plan.step_tiles * planner.width() * kBytes + kCopySlack, 16);
  // A thread reads one word past its rows. An odd number of words spreads seams over the banks.
  const int seam_rows =
      planner.tiling.taller > 0 ? 4 * rows + std::min(planner.interleaved, rows) : 2 * rows;
  plan.seam_pitch = 4 * ((ceil_div(seam_rows, 2) + 1) | 1);
  plan.sign_rows = plan.bands * planner.tiling.height(0);
  plan.seams_offset = 2 * plan.buffer_bytes;
  plan.shifts_offset = plan.seams_offset + plan.step_tiles * plan.seam_pitch;
  plan.signs_offset = plan.shifts_offset + 4 * plan.bands * (plan.step_tiles + 1);
  // A band's last thread reads signs for rows past its end. At last, the memory holds all sums.
  plan.shared_bytes =
      std::max(plan.signs_offset + 4 * (words * plan.sign_rows + rows), 4 * plan.threads * rows);
}

void offer_runs(const Planner& planner, ProjectPairedPlan plan, Candidates<ProjectPlan>& all) {
  for (plan.run = 2; plan.run <= kTilesPerPairWord; plan.run *= 2) {
    plan.step_tiles = plan.teams * plan.run;
    lay_out_memory(planner, plan);
    planner.cover_tiles(plan, std::min(plan.step_tiles, kTilesPerSignWord));
    const int resident = planner.resident_blocks(plan, kWideRegisters);
    const int64_t blocks = plan.parts * plan.sample_blocks * planner.job.groups;
    planner.for_each_split(plan, plan.tiles, plan.step_tiles, blocks, resident, true,
                           [&](ProjectPairedPlan split, int64_t size) {
                             split.tiles_per_split = size;
                             planner.offer(all, split, resident, work_of(planner, split));
                           });
    if (plan.step_tiles >= plan.tiles) return;
  }
}

Work work_of(const Planner& planner, const TransposePairedPlan& plan) {
  using namespace cost::transpose_paired;
  const int c = planner.job.c;
  const int columns = plan.variant.items;
  const int tiles = plan.chunk_words * kTilesPerSignWord;
  const double chunks =
      rounds(static_cast<double>(std::min(plan.tiles_per_split, plan.tiles)), tiles);
  const double turns = rounds(tiles * plan.lanes, plan.turn);
  const double passes = ratio(tiles * plan.lanes, plan.threads);
  const double cells = rounds(plan.chunk_words * c * plan.band_cells, plan.threads);
  const double hashes = rounds(plan.chunk_words * planner.tiling.k, plan.threads) +
                        (plan.lanes > 1 ? rounds(tiles * c, plan.threads) : 0);
  const double band_ops = (plan.lanes > 1 ? kBandOps : kHashingBandOps) + kTermOps * columns;
  // All cells of a narrow band lie in different banks.
  const double most_conflicts = kConflicts * share(planner.tallest_band(), kWarp);
  const double setups = rounds(c * plan.band_cells, plan.threads);
  Work work;
  work.ops = kSetupOps + kPairOps * setups +
             chunks * (kChunkOps + kHashOps * hashes + kCellOps * cells + kTurnOps * turns +
                       passes * (kStoreOps * columns + c * band_ops));
  work.busy =
      chunks * ratio(plan.threads, kWarp) *
      (kCellBusy * cells +
       passes * columns * (kStoreBusy + kLoadBusy * c * conflicts(plan.lanes, most_conflicts)));
  work.wait = kSetupWait + kPairWait * setups + chunks * (kChunkWait + kTurnWait * turns);
  work.memory_bytes = planner.short_bytes() + planner.long_bytes() * (1 + kWaste);
  return work;
}

void lay_out_memory(const Planner& planner, TransposePairedPlan& plan) {
  const int c = planner.job.c;
  const int cells = c * plan.band_cells;
  // Large blocks leave the room to their cells.
  constexpr int kTurnColumns = 36;  // of a thread
  const int passes = plan.threads < kWideThreads ? kTurnColumns / plan.variant.items : 1;
  plan.turn = std::min(passes * plan.threads, plan.chunk_words * kTilesPerSignWord * plan.lanes);
  plan.result_bytes = plan.turn * plan.variant.items * kBytes + 16;
  plan.cells_offset = 2 * plan.result_bytes;
  plan.rows_offset = plan.cells_offset + 16 * plan.chunk_words * cells;
  plan.signs_offset = plan.rows_offset + 4 * cells;
  plan.shifts_offset = plan.signs_offset + 4 * plan.chunk_words * planner.tiling.k;
  plan.shared_bytes =
      plan.shifts_offset + (plan.lanes > 1 ? 4 * plan.chunk_words * kTilesPerSignWord * c : 0);
}

void offer_chunks(const Planner& planner, TransposePairedPlan plan,
                  Candidates<TransposePlan>& all) {
  constexpr int kMostPasses = 4;  // of the threads over a chunk, unless it is one word
  planner.cover_tiles(plan, kTilesPerSignWord);
  for (plan.chunk_words = 1;; plan.chunk_words *= 2) {
    const int tiles = plan.chunk_words * kTilesPerSignWord;
    const bool is_last = 2 * tiles * plan.lanes > kMostPasses * plan.threads || tiles >= plan.tiles;
    if (tiles * plan.lanes < plan.threads && !is_last) continue;
    lay_out_memory(planner, plan);
    const int resident = planner.resident_blocks(plan, kWideRegisters);
    planner.for_each_split(plan, plan.tiles, tiles, plan.sample_blocks * planner.job.groups,
                           resident, false, [&](TransposePairedPlan split, int64_t size) {
                             split.tiles_per_split = size;
                             planner.offer(all, split, resident, work_of(planner, split));
                           });
    if (is_last) return;
  }
}

// An even number of pairs would put neighbouring lanes in the same banks.
bool serves(Variant variant, int lanes) { return lanes == 1 || variant.items % 4 != 0; }

}  // namespace

void add_paired(const Planner& planner, Candidates<ProjectPlan>& all) {
  const Job& job = planner.job;
  if (!suits_pairs(planner) || job.in.stride != 1) return;
  for (const Variant variant : kPaired) {
    ProjectPairedPlan plan{variant};
    plan.lanes = ceil_div(planner.tallest_band(), variant.items);
    if (planner.width() < variant.items || plan.lanes > kWideThreads) continue;
    if (!serves(variant, plan.lanes)) continue;
    plan.parts = ceil_div(job.c, kWideThreads / plan.lanes);
    plan.bands = ceil_div(job.c, plan.parts);
    plan.sample_blocks = job.samples;
    const int team_threads = plan.bands * plan.lanes;
    for (plan.teams = 1; plan.teams * team_threads <= kWideThreads; plan.teams *= 2) {
      plan.threads = round_up(plan.teams * team_threads, kWarp);
      if (plan.threads >= kDirectThreads) offer_runs(planner, plan, all);
      if (plan.threads >= kStagedThreads / 2) break;
    }
  }
}

void add_paired(const Planner& planner, Candidates<TransposePlan>& all) {
  if (!suits_pairs(planner)) return;
  for (const Variant variant : kPaired) {
    const int lanes = ceil_div(planner.width(), variant.items);
    if (!serves(variant, lanes)) continue;
    for (const int threads : {kWideThreads / 8, kWideThreads / 4, kWideThreads / 2, kWideThreads}) {
      TransposePairedPlan plan{variant, threads};
      plan.lanes = lanes;
      plan.band_cells = round_up(planner.tallest_band() + variant.items - 2, 2);
      plan.sample_blocks = planner.job.samples;
      offer_chunks(planner, plan, all);
    }
    if (lanes == 1) return;
  }
}

}  // namespace sjlt::cuda
