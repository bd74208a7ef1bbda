// Plans for the seeded transpose.
#include <numeric>

#include "cuda/plan/columns.h"
#include "cuda/plan/small.h"

namespace sjlt::cuda {
namespace {

Work work_of(const Planner& planner, const TransposeStagedPlan& plan) {
  using namespace cost::transpose_staged;
  const Job& job = planner.job;
  const int samples = plan.variant.samples;
  const int columns = plan.variant.items;
  const int row_bytes = samples * planner.bytes();
  const auto tiles = static_cast<double>(plan.tiles_per_split);
  const double chunks = rounds(tiles, kTilesPerSignWord * plan.chunk_words);
  const double turns = chunks * rounds(tiles / chunks * plan.lanes, plan.threads);
  const double rows =
      columns > 1 ? job.c * rounds(plan.band_pitch, plan.threads) : rounds(job.k, plan.threads);
  const double loads = 1 + std::max(1, row_bytes / 4) * (row_bytes > 16 ? kWideRowConflicts : 1);
  const bool ragged = (job.d | planner.width()) * planner.bytes() % kSectorBytes != 0;
  const double waste = ragged ? kLostBytesPerRaggedStore / (columns * planner.bytes()) : 0;
  const double band_ops = kBandOps + columns * (kEntryOps + samples * planner.add_ops());
  Work work;
  work.ops = kSetupOps + kShiftOps * tiles * job.c / plan.threads +
             rows * (kSignWordOps * chunks * plan.chunk_words + cost::kStagedValueOps * samples) +
             turns * (kTurnOps + samples * (kSampleOps + kStoreOps * columns) + job.c * band_ops);
  work.busy = turns * columns * ratio(plan.threads, kWarp) *
              (kLoadBusy * job.c * loads + samples * (cost::kStoredByteBusy * planner.bytes()));
  work.wait = kSetupWait + kRowWait * rows + kChunkWait * chunks;
  work.memory_bytes = planner.short_bytes() + planner.long_bytes() * (1 + waste);
  return work;
}

void add_staged(const Planner& planner, Candidates<TransposePlan>& all) {
  const Job& job = planner.job;
  const int width = planner.width();
  if (job.k > planner.device.shared_per_block) return;
  for (const Variant variant : kTransposeStaged) {
    const bool repeats = variant.items > 1;
    if (planner.too_many(variant.samples) || (repeats && width < kWarp * variant.items)) continue;
    const int most_threads = transpose_threads(variant, planner.bytes());
    for (const int threads : {most_threads / 4, most_threads / 2, most_threads}) {
      TransposeStagedPlan plan{variant, threads};
      plan.lanes = repeats ? round_up(ceil_div(width, variant.items), kWarp) : width;
      plan.band_pitch = planner.tallest_band() + kWarp * (variant.items - 1);
      plan.staged_rows = repeats ? job.c * plan.band_pitch : job.k;
      plan.chunk_words = repeats ? 1 : ceil_div(threads, job.k);
      plan.shared_bytes = round_up(plan.staged_rows * variant.samples * planner.bytes(), 16) +
                          4 * plan.chunk_words * (plan.staged_rows + kTilesPerSignWord * job.c);
      plan.sample_blocks = ceil_div(job.samples, variant.samples);
      planner.cover_tiles(plan, 1);
      const int resident = planner.resident_blocks(plan, kRegistersPerSm / most_threads);
      planner.for_each_split(plan, plan.tiles, 1, plan.sample_blocks * job.groups, resident, false,
                             [&](TransposeStagedPlan split, int64_t size) {
                               split.tiles_per_split = size;
                               planner.offer(all, split, resident, work_of(planner, split));
                             });
    }
  }
}

Work work_of(const Planner& planner, const TransposeNarrowPlan& plan, int resident) {
  using namespace cost::transpose_narrow;
  constexpr int kBankedBytes = 4 * kWarp;
  const int c = planner.job.c;
  const int words = plan.variant.items;
  // The last blocks end at different times, which costs more the fewer waves there are.
  const double last_wave =
      share(resident * planner.device.num_sms, static_cast<double>(plan.blocks));
  const double turns = ratio(static_cast<double>(plan.tiles_per_split), words * plan.threads) *
                       (1 + kUnevenEnds * last_wave);
  const double rows = rounds(planner.job.k, kWarp);
  const double steps = rounds(planner.width(), plan.kColumns);
  // The cells of a narrow band lie in different banks. Results lie a tile apart.
  const int cell_bytes = 2 * sum_bytes(planner.job.dtype);
  const double loads =
      cell_bytes * (planner.tallest_band() * cell_bytes > kBankedBytes ? kConflicts : 1);
  const double stores =
      std::max(kLeastStores, ratio(std::gcd(planner.width() * planner.bytes(), kBankedBytes), 4));
  Work work;
  work.ops = kSetupOps + kRowOps * rows +
             turns * (kTurnOps + words * (kHashOps * rows + steps * (kStepOps + kBandOps * c)));
  work.busy = turns * words * steps * (kStoreBusy * stores + kLoadBusy * c * loads);
  work.wait = kSetupWait + kRowWait * rows;
  work.memory_bytes = planner.short_bytes() + planner.long_bytes() * (1 + kWaste);
  return work;
}

void add_narrow(const Planner& planner, Candidates<TransposePlan>& all) {
  constexpr int kMostColumns = 1 << 30;  // of a block, which counts them in 32 bits
  const Job& job = planner.job;
  if (job.out.stride != 1 || planner.width() > 4 * kWarp || job.c > kWarp) return;
  for (const Variant variant : kTransposeNarrow) {
    if (!fits_narrow(variant, planner.bytes())) continue;
    TransposeNarrowPlan plan{variant, kDirectThreads};
    const int words = variant.items;
    const int cells = words * 2 * job.k + plan.kColumns;  // a thread reads past its last column
    plan.cells_offset = words * kWarp * planner.width() * planner.bytes() + 16;
    plan.rows_offset = plan.cells_offset + 2 * sum_bytes(job.dtype) * cells;
    plan.warp_bytes = round_up(plan.rows_offset + 8 * job.k, 16);
    plan.shared_bytes = plan.warp_bytes * plan.threads / kWarp;
    plan.sample_blocks = job.samples;
    planner.cover_tiles(plan, kTilesPerSignWord);
    const int resident = planner.resident_blocks(plan, kNarrowRegisters);
    // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): a turn has few tiles
    planner.for_each_split(plan, plan.tiles, words * plan.threads, job.groups * job.samples,
                           resident, false, [&](TransposeNarrowPlan split, int64_t size) {
                             if (size > kMostColumns / planner.width()) return;
                             split.tiles_per_split = size;
                             planner.offer(all, split, resident, work_of(planner, split, resident));
                           });
  }
}

Work work_of(const Planner& planner, const TransposeSpreadPlan& plan) {
  using namespace cost::transpose_spread;
  const int rows = plan.variant.items;
  const int values = plan.variant.samples * rows;
  const auto tiles = static_cast<double>(std::min(plan.tiles_per_split, plan.tiles));
  const double store_ops = kStoreOps + kWrappedStoreOps * share(kWarp * rows, planner.job.k);
  const double traffic = 1 + kLostBytesPerStore / (rows * planner.bytes()) + kTileWaste * tiles;
  return {kSetupOps + kRowOps * rows + kLoadOps * values + tiles * (kTileOps + values * store_ops),
          ratio(kDirectThreads, kWarp) * tiles * values * (cost::kStoredByteBusy * planner.bytes()),
          kSetupWait, planner.short_bytes() + planner.long_bytes() * traffic};
}

void add_spread(const Planner& planner, Candidates<TransposePlan>& all) {
  const Job& job = planner.job;
  if (job.c > 1) return;
  for (const Variant variant : kTransposeSpread) {
    if (planner.too_many(variant.samples) || job.k < 2 * kWarp * variant.items) continue;
    TransposeSpreadPlan plan{variant, kDirectThreads};
    plan.parts = static_cast<int>(ceil_div(int64_t{job.k}, int64_t{kWarp} * variant.items));
    plan.sample_blocks = ceil_div(job.samples, variant.samples);
    const int64_t threads = plan.parts * plan.sample_blocks * job.groups * kWarp;
    const int resident = planner.resident_blocks(plan, kSpreadRegisters);
    for (int tiles = 2; tiles <= kTilesPerSignWord; tiles *= 2) {
      planner.cover_tiles(plan, tiles);
      plan.tiles_per_split = tiles;
      plan.splits = ceil_div(plan.tiles, tiles);
      plan.blocks = ceil_div(threads * plan.splits, kDirectThreads);
      planner.offer(all, plan, resident, work_of(planner, plan));
      if (plan.splits == 1) break;
    }
  }
}

Work work_of(const Planner& planner, const TransposeStreamedPlan& plan, double count) {
  using namespace cost::transpose_streamed;
  const int c = planner.job.c;
  const double wrapping = share(kWarp * plan.kColumns, planner.width());
  return {
      kSetupOps + plan.turns * (kTurnOps + c * (kBandOps + kWrappedOps * wrapping)),
      ratio(kDirectThreads, kWarp) * plan.turns * plan.kColumns * (c + 1) * kLoadBusy,
      kSetupWait + kBandWait * plan.turns * c,
      planner.short_bytes() +
          planner.long_bytes() / count *
              (kWaste + std::max(1.0, c * (int64_t{planner.job.k} * planner.bytes() > kCachedBytes
                                               ? 1
                                               : kRereadWaste)))};
}

void add_streamed(const Planner& planner, Candidates<TransposePlan>& all) {
  using namespace cost::transpose_streamed;
  constexpr int kStretch = kWarp * TransposeStreamedPlan::kColumns;
  const Job& job = planner.job;
  if (job.in.stride != 1 || job.c == 1 || job.c > kWarp || planner.width() < kStretch) return;
  TransposeStreamedPlan plan{Variant{1, TransposeStreamedPlan::kColumns}, kDirectThreads};
  plan.chunks = (planner.tallest_band() - 1) / plan.kChunkRows + 2;
  plan.sample_blocks = job.samples;
  planner.cover_tiles(plan, 1);
  const int64_t tile_bytes = 4 * plan.words_per_tile(job.c);
  plan.tiles_per_split =
      std::max<int64_t>(1, kCachedBytes / tile_bytes / kTilesPerSignWord) * kTilesPerSignWord;
  const int64_t tiles = std::min(plan.tiles, plan.tiles_per_split);
  plan.scratch_bytes = tiles * tile_bytes;
  if (plan.scratch_bytes > kMaxPartialBytes) return;
  const double count = ratio(static_cast<double>(plan.tiles), static_cast<double>(tiles));
  const double hashing =
      kRoundCycles + kSignCycles * rounds(static_cast<double>(tiles), kTilesPerSignWord) * 8 *
                         static_cast<double>(tile_bytes) / planner.device.num_sms;
  for (const int most_turns : {1, 4, 16}) {
    plan.parts = ceil_div(planner.width(), most_turns * kStretch);
    plan.turns = ceil_div(planner.width(), plan.parts * kStretch);
    plan.blocks = ceil_div(job.groups * job.samples * tiles * plan.parts * kWarp, kDirectThreads);
    Grid round = plan;
    round.scratch_bytes = 0;
    const double cycles =
        planner.cycles(round, planner.resident_blocks(plan, streamed_registers(planner.bytes())),
                       work_of(planner, plan, count));
    if (plan.blocks <= INT32_MAX / 4) all.push_back({plan, count * (hashing + cycles)});
    if (plan.parts == 1) break;
  }
}

void add_tiled(const Planner& planner, Candidates<TransposePlan>& all) {
  add_staged(planner, all);
  add_spread(planner, all);
  add_streamed(planner, all);
  add_paired(planner, all);
}

}  // namespace

void add_candidates(const Planner& planner, Candidates<TransposePlan>& all) {
  add_direct_transposes(planner, false, all);
  add_packed_transposes(planner, false, all);
  add_small(planner, false, true, all);
  add_dense(planner, false, true, all);
  add_narrow(planner, all);
  if (planner.job.out.stride == 1) return add_tiled(planner, all);
  planner.as_interleaved([&](const Planner& joined) { add_tiled(joined, all); });
}

}  // namespace sjlt::cuda
