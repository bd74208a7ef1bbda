// Plans for the projections that sort the tables.
#include <optional>

#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

constexpr int64_t kMaxRoundBytes = 64 << 20;  // of records and runs' sums
constexpr int kMaxRoundEntries = 1 << 30;
// A wide tile is worth its sort for so many rows. Their starts must fit in the slack.
constexpr int kLeastWideRows = 1 << 12, kMostWideRows = 1 << 20;
constexpr int64_t kWideSlack = 5 << 20;
constexpr int kCountsPerEntry = 3;
constexpr int kLeastStretches = 4;
// A tile with so many entries is sorted quickly even if it is the only one.
constexpr int kFewEntries = 8192;
// Interleaved samples are copied whole if a column has at most so many bytes.
constexpr int kMaxNarrowBytes = 64;
// So many threads fill a GPU even if they all work on one row.
constexpr int64_t kSamplesThatFill = 1 << 14;

Sorting sorting_of(const Planner& planner, int64_t columns) {
  const Job& job = planner.job;
  // A pair of words may be read past the last.
  Sorting sorting{static_cast<int>(columns),
                  round_up(2 * (job.k + 1), 16),
                  static_cast<int>(round_up(2 * columns * job.c + 8, 16)),
                  SortedDirectPlan::kRun - 1,
                  SortedDirectPlan::kRun,
                  true};
  // If two blocks share an SM, one reads while the other places its entries.
  const int half = planner.device.shared_per_sm / 2 - kReservedSharedBytes;
  const bool shares = sorting.shared_bytes() + (kLeastStretches - 1) * sorting.start_bytes <= half;
  sorting.threads = shares ? kWideThreads / 2 : kWideThreads;
  // Each stretch's counts have to be cleared and added.
  while (sorting.stretches < sorting.threads / kWarp &&
         int64_t{sorting.stretches} * job.k <= kCountsPerEntry * columns * job.c &&
         sorting.shared_bytes() + sorting.stretches * sorting.start_bytes <=
             (shares ? half : planner.device.shared_per_block)) {
    sorting.stretches *= 2;
  }
  return sorting;
}

// The most columns that a tile can have, or 0.
int64_t widest_tile(const Planner& planner) {
  const Job& job = planner.job;
  if (job.k > Sorting::kMaxRows) return 0;
  const int room = planner.device.shared_per_block - sorting_of(planner, 0).shared_bytes();
  // An entry takes four bytes and a bit.
  return clamp((room - 64) * 8 / 33, 0, Sorting::kMaxEntries) / job.c;
}

// Cuts the columns into even rounds, and returns their number. Each tile takes so many bytes for
// its sorted form, which stays smaller than the tables, and so many for sums.
int64_t lay_out_rounds(const Planner& planner, int64_t sorted_bytes, int64_t run_bytes,
                       SortedGrid& plan) {
  const int columns = plan.sorting.columns;
  const int64_t tiles = ceil_div(planner.job.d, columns);
  const int64_t most = clamp(std::min(kMaxRoundBytes / (sorted_bytes + run_bytes),
                                      static_cast<int64_t>(planner.table_bytes()) / sorted_bytes),
                             1, std::max(1, kMaxRoundEntries / columns / planner.job.c));
  const int64_t count = ceil_div(tiles, most);
  plan.columns_per_round = ceil_div(tiles, count) * columns;
  return std::max<int64_t>(count, ceil_div(planner.pieces, kMaxPiecesPerRound));
}

double sort_cycles(const Planner& planner, const SortedGrid& plan, int64_t count) {
  using namespace cost::sort;
  const Job& job = planner.job;
  const double entries = 1.0 * plan.sorting.columns * job.c;
  // Bits are compared where two lanes of a warp have one row.
  const double key_bits = std::log2(job.k) * share(ratio(kWarp * kWarp, 2), job.k);
  const double stretches = plan.sorting.stretches;
  Grid grid{{}, plan.sorting.threads, plan.sorting.shared_bytes()};
  grid.blocks = ceil_div(job.d, plan.sorting.columns * count);
  const Work work{kTileOps + (entries * (kEntryOps + kKeyBitOps * key_bits) +
                              job.k * (kRowOps + kCountOps * stretches)) /
                                 grid.threads,
                  kEntryBusy * entries,
                  kSetupWait + (kEntryWait + kKeyBitWait * key_bits) * entries / stretches,
                  planner.table_bytes() / static_cast<double>(count) +
                      static_cast<double>(grid.blocks * plan.sorting.record_bytes())};
  return planner.cycles(grid, planner.resident_blocks(grid, kWideRegisters), work) -
         cost::kLaunchCycles + kRoundCycles;
}

template <class Plan>
void offer_rounds(Plan plan, int64_t count, int64_t round_bytes, double cycles,
                  Candidates<ProjectTablesPlan>& all) {
  if (plan.blocks > INT32_MAX) return;
  plan.scratch_bytes = plan.partial_bytes + round_bytes;
  all.push_back({plan, static_cast<double>(count) * cycles});
}

void reserve_partial_sums(const Planner& planner, int64_t count, SortedGrid& plan) {
  const Job& job = planner.job;
  // A list's gaps may add rounds.
  if (plan.splits > 1 || count > 1 || planner.pieces > 1) {
    plan.scratch_bytes = plan.splits * job.projected_elements() * sum_bytes(job.dtype);
  }
  plan.partial_bytes = round_up(plan.scratch_bytes, 128);
}

// The expected largest of a warp's counts.
double longest_row(double mean) { return mean + 2.07 * std::sqrt(mean) + 0.5; }

bool is_narrow(const Planner& planner) {
  const View& in = planner.job.in;
  return in.stride > 1 && (in.sample_stride == 1 || planner.job.samples == 1) &&
         in.stride * planner.bytes() <= kMaxNarrowBytes;
}

Work work_of(const Planner& planner, const SortedStagedPlan& plan, double visits, int64_t count) {
  using namespace cost::sorted_staged;
  const Job& job = planner.job;
  const int samples = plan.variant.samples;
  const double columns = plan.sorting.columns;
  const double mean = columns * job.c / job.k;
  const double groups = rounds(plan.part_rows, plan.lanes);
  const double own_rows = rounds(groups, ratio(plan.threads, kWarp));
  // Where few lanes own rows, whole warps add them.
  const double steps = std::min(longest_row(mean), plan.lanes * (mean / kWarp + kWarpSumSteps));
  const double loads = std::max(1, samples * planner.bytes() / 4);
  const double cell_busy = loads * (kCellBusy + kConflictBusy * share(mean, steps));
  const double record = plan.sorting.word_bytes + 2.0 * plan.part_rows;
  const double copied = plan.cells_offset;
  const double reads = plan.parts * copied / (columns * samples * planner.bytes());
  Work work;
  work.ops = kSetupOps + kStoreOps * own_rows * samples +
             visits * (kTileOps + rounds(columns, plan.threads) * (kColumnOps + 2 * samples) +
                       groups * kWarp / plan.threads *
                           (kRowOps + steps * (kEntryOps + kAddOps * samples * planner.add_ops())));
  work.busy = visits * (groups * (kRowBusy + steps * (kWordBusy + cell_busy)) +
                        kInterleaveBusy * columns / kWarp * (samples + loads) +
                        (record + copied) / kCopiedBytesPerCycle);
  work.wait = kSetupWait + copied / kFirstTileBytesPerCycle +
              visits * (kTileWait + kEntryWait * own_rows * steps);
  work.memory_bytes = planner.short_bytes() +
                      planner.long_bytes() / static_cast<double>(count) *
                          (1 + kWaste + kRereadWaste * (reads - 1)) +
                      kRecordWaste * record * visits * static_cast<double>(plan.blocks);
  return work;
}

// Sizes the tile for so much shared memory. Returns false if none fits.
bool lay_out_stage(const Planner& planner, int shared_bytes, SortedStagedPlan& plan) {
  const Job& job = planner.job;
  const int samples = plan.variant.samples;
  const int cell = samples * planner.bytes();
  const bool narrow = job.in.stride > 1;
  const int copied = narrow ? static_cast<int>(job.in.stride) * planner.bytes() : cell;
  // A copy starts up to 15 bytes early, ends up to 15 late, and keeps its address modulo 16.
  constexpr int kCopySlack = 32;
  const int start_bytes = 2 * plan.part_rows + 16;
  const int run_bytes = samples * sum_bytes(job.dtype);
  const int fixed = samples * (kCopySlack + 32) + 128 + start_bytes + 160;
  const double column_bytes = copied + cell + job.c * (2 + ratio(run_bytes, plan.kRun));
  int64_t columns =
      std::min(widest_tile(planner), static_cast<int64_t>((shared_bytes - fixed) / column_bytes));
  if (columns < 1) return false;
  columns = ceil_div(job.d, ceil_div(job.d, columns));
  plan.sorting = sorting_of(planner, columns);
  const double mean = static_cast<double>(columns) * job.c / job.k;
  plan.sorting.numbers_entries = false;
  plan.sorting.even_limit =
      plan.lanes < kWarp
          ? 16
          : static_cast<int>(std::min(3 * mean + 12, mean + 5 * std::sqrt(mean) + 12));
  plan.sorting.long_row =
      std::max({plan.kRun, static_cast<int>(4 * mean), plan.sorting.even_limit + 1});
  plan.sample_pitch =
      narrow ? 0 : round_up(plan.sorting.columns * planner.bytes(), 16) + kCopySlack;
  plan.cells_offset = round_up(narrow ? plan.sorting.columns * copied + cell + kCopySlack
                                      : samples * (plan.sample_pitch + 16),
                               128);
  plan.runs_offset = plan.cells_offset + round_up(plan.sorting.columns * cell, 16);
  plan.record_offset =
      plan.runs_offset + round_up(plan.sorting.columns * job.c / plan.kRun * run_bytes, 16);
  plan.shared_bytes = plan.record_offset + Sorting::kHeaderBytes + plan.sorting.word_bytes +
                      start_bytes + 2 * kBarrierBytes;
  return true;
}

void add_staged(const Planner& planner, Variant variant, int threads,
                Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  SortedStagedPlan plan{variant, threads};
  plan.parts = ceil_div(job.k, threads * sorted_rows(variant, planner.bytes()));
  if (plan.parts > (threads == kWideThreads ? 8 : 1)) return;
  plan.part_rows = round_up(ceil_div(job.k, plan.parts), 8);
  // With few rows, every warp gets some.
  if (job.k < threads / 4) plan.lanes = ceil_div(job.k, threads / kWarp);
  const Device& device = planner.device;
  const int shared_bytes = device.shared_per_sm / (kWideThreads / threads) - kReservedSharedBytes;
  if (!lay_out_stage(planner, std::min(shared_bytes, device.shared_per_block), plan)) return;
  plan.sample_blocks = ceil_div(job.samples, variant.samples);
  const int64_t count = lay_out_rounds(planner, plan.sorting.record_bytes(), 0, plan);
  const int64_t record_bytes =
      plan.columns_per_round / plan.sorting.columns * plan.sorting.record_bytes();
  const int64_t visits =
      ceil_div(ceil_div(job.d, plan.sorting.columns) + planner.pieces - 1, count);
  const int resident = planner.resident_blocks(plan, kWideRegisters);
  const double sorting = sort_cycles(planner, plan, count);
  const auto offer = [&](SortedStagedPlan split, int64_t size) {
    reserve_partial_sums(planner, count, split);
    const Work work = work_of(planner, split, static_cast<double>(size), count);
    offer_rounds(split, count, record_bytes, sorting + planner.cycles(split, resident, work), all);
  };
  planner.for_each_split(plan, visits, 1, plan.parts * plan.sample_blocks * job.groups, resident,
                         true, offer);
}

int held_samples(const Planner& planner, const SortedGather& plan) {
  return plan.variant.samples * plan.variant.pack(planner.bytes());
}

Work work_of(const Planner& planner, const SortedDirectPlan& plan, double tiles, int64_t count) {
  using namespace cost::sorted_direct;
  const Job& job = planner.job;
  const int pack = plan.variant.pack(planner.bytes());
  const int loads = plan.variant.samples;
  const double element = pack * planner.bytes();
  const double stretch = element * (job.in.sample_stride == 1 ? plan.lanes : 1);
  const double mean = 1.0 * plan.sorting.columns * job.c / job.k;
  const double entries = plan.lanes == kWarp ? mean : longest_row(mean);
  const double steps = tiles * (entries / plan.variant.items + 0.5);
  const double lines = kWarp * element / std::min(stretch, 128.0);
  const double read = job.in.sample_stride == 1 ? stretch * loads : stretch;
  const double sectors = std::max(1.0, kSectorBytes / read);
  const double entry_ops = kEntryOps + (plan.is_ragged ? kRaggedOps : 0);
  const double load_busy = kLoadBusy + (plan.is_ragged ? kRaggedBusy : 0);
  Work work;
  work.ops =
      kSetupOps + kTileOps * tiles +
      steps * plan.variant.items * (entry_ops + loads * (kLoadOps + pack * planner.add_ops()));
  work.busy = ratio(kDirectThreads, kWarp) *
              (load_busy * tiles * mean * lines * loads +
               (job.out.stride == 1 ? kScatteredStoreBusy * pack * loads * plan.lanes : 0));
  work.wait = kSetupWait + kTileWait * tiles + kStepWait * steps;
  work.memory_bytes =
      planner.short_bytes() + planner.long_bytes() / static_cast<double>(count) * sectors *
                                  (1 + kWaste + kLostBytesPerRead / (read * sectors)) *
                                  (1 + kRereadWaste * (job.c - 1));
  return work;
}

template <class Plan>
Plan gather_plan(const Planner& planner, Variant variant) {
  Plan plan{variant, kDirectThreads};
  plan.shared_bytes =
      plan.kHeldThreads * held_samples(planner, plan) * sum_bytes(planner.job.dtype);
  return plan;
}

// Shares the samples out to at most so many lanes.
void lay_out_lanes(const Planner& planner, int most, SortedGather& plan) {
  const int64_t sample_threads = ceil_div(planner.job.samples, held_samples(planner, plan));
  plan.lanes = static_cast<int>(ceil_div(sample_threads, ceil_div(sample_threads, most)));
  plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
}

// For the head and the tail of one run, or 0 if rows are not summed in runs.
int64_t run_bytes(const Planner& planner, const SortedGather& plan) {
  const Job& job = planner.job;
  const int64_t samples =
      job.groups * plan.sample_blocks * plan.lanes * held_samples(planner, plan);
  return samples < kSamplesThatFill ? 2 * samples * sum_bytes(job.dtype) : 0;
}

int64_t tile_run_bytes(const Planner& planner, const SortedGather& plan, int64_t columns) {
  return ceil_div(columns * planner.job.c, plan.kRun) * run_bytes(planner, plan);
}

// Whether the variant can read the input where it lies.
bool reads_in_place(const Planner& planner, SortedGather& plan) {
  if (planner.pieces > 1) return false;
  if (!plan.variant.packed || planner.has_packs()) return true;
  plan.is_ragged = true;
  return may_be_ragged(plan.variant) && planner.job.in.sample_stride == 1;
}

void add_tiled(const Planner& planner, SortedDirectPlan plan, Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  lay_out_lanes(planner, kWarp, plan);
  const int64_t record_bytes = plan.sorting.record_bytes();
  const int64_t run_bytes = tile_run_bytes(planner, plan, plan.sorting.columns);
  const int64_t count = lay_out_rounds(planner, record_bytes, run_bytes, plan);
  const int64_t tiles = plan.columns_per_round / plan.sorting.columns;
  const int64_t threads = job.groups * plan.sample_blocks * plan.lanes * job.k;
  const int resident = planner.resident_blocks(
      plan, sorted_direct_registers(held_samples(planner, plan), planner.bytes(), plan.is_ragged));
  const double sorting = sort_cycles(planner, plan, count) + cost::sorted_direct::kRunsCycles;
  const auto offer = [&](SortedDirectPlan split, int64_t size) {
    split.blocks = ceil_div(threads * split.splits, kDirectThreads);
    reserve_partial_sums(planner, count, split);
    const int64_t runs_offset = split.partial_bytes + round_up(tiles * record_bytes + 1, 128);
    split.runs_offset = run_bytes > 0 ? runs_offset : 0;
    const Work work = work_of(planner, split, static_cast<double>(size), count);
    offer_rounds(split, count, runs_offset - split.partial_bytes + tiles * run_bytes,
                 sorting + planner.cycles(split, resident, work), all);
  };
  planner.for_each_split(plan, tiles, 1, threads, resident * kDirectThreads, true, offer);
}

// The columns of a tile. Tiles that fill the GPU a whole number of times are sorted soonest.
int64_t even_tile(const Planner& planner, int64_t columns, int64_t most) {
  int64_t tiles = ceil_div(columns, most);
  if (tiles > planner.device.num_sms) tiles = round_up(tiles, planner.device.num_sms);
  return ceil_div(columns, tiles);
}

void add_tiles(const Planner& planner, SortedDirectPlan plan, Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  const int64_t widest = widest_tile(planner);
  for (const int64_t most : {widest, std::min<int64_t>(widest, kFewEntries / job.c)}) {
    if (most == 0) continue;
    plan.sorting = sorting_of(planner, even_tile(planner, job.d, most));
    add_tiled(planner, plan, all);
    if (plan.sorting.columns * job.c <= kFewEntries) break;
  }
}

// Of one launch that gathers so many samples from a wide tile.
Work work_of(const Planner& planner, const SortedWidePlan& plan, double samples, bool adds) {
  using namespace cost::sorted_wide;
  const Job& job = planner.job;
  const int held = held_samples(planner, plan);
  const auto columns = static_cast<double>(plan.columns_per_round);
  const double mean = columns * job.c / job.k;
  const double spread = std::sqrt(mean) * (1 - ratio(plan.lanes, kWarp));
  const double steps = (mean + kSpread * spread) / plan.variant.items + 0.5;
  const double read = 1.0 * plan.lanes * held * planner.bytes();
  const double bytes = samples * columns * planner.bytes();
  const double reused = plan.copied_samples > 0 ? bytes : read * columns;
  const double missed = reused * reused / (reused * reused + kHalfMissedBytes * kHalfMissedBytes);
  const double lost = plan.is_ragged ? kLostBytesPerRaggedRead : kLostBytesPerRead;
  const double reads = plan.copied_samples > 0 ? job.c : job.c - 1;
  const double stored =
      samples * job.k *
      (adds ? kAddedWaste * sum_bytes(job.dtype) : kStoredWaste * planner.bytes());
  const double scattered = job.out.stride == 1 ? kScatteredLaneWaste * plan.lanes : 0;
  Work work;
  work.ops = kSetupOps + kStoreOps * held +
             steps * plan.variant.items *
                 ((plan.is_ragged ? kRaggedEntryOps : kEntryOps) + held * planner.add_ops());
  work.wait = kSetupWait + kStepWait * steps;
  work.memory_bytes =
      bytes * (1 + lost / read) *
          (reads * (kCachedWaste + kMissedWaste * missed) + (plan.copied_samples > 0 ? 0 : 1)) +
      stored * (1 + scattered);
  return work;
}

// Of one round's sort.
double wide_sort_cycles(const Planner& planner, const SortedWidePlan& plan, int64_t count) {
  using namespace cost::sorted_wide;
  const Job& job = planner.job;
  const double num_sms = planner.device.num_sms;
  const double entries = static_cast<double>(plan.columns_per_round * job.c) / num_sms;
  if (plan.merges) {
    const double tiles = rounds(static_cast<double>(plan.columns_per_round), plan.sorting.columns);
    return kTileSortShare * sort_cycles(planner, plan, count) + kMergeCycles +
           kMergedEntryCycles * entries + kMergedRowCycles * tiles * job.k / num_sms;
  }
  const int digits = ceil_div(WideSorting(plan.columns_per_round, job.c, job.k).row_bits, 8);
  return kSortCycles + kEntryCycles * entries +
         digits * (kDigitCycles + kEntryDigitCycles * entries);
}

double wide_cycles(const Planner& planner, const SortedWidePlan& plan, int64_t count) {
  using namespace cost::sorted_wide;
  const Job& job = planner.job;
  const double num_sms = planner.device.num_sms;
  const double sort = wide_sort_cycles(planner, plan, count);
  const auto samples = static_cast<double>(job.groups * job.samples);
  const bool copies = plan.copied_samples > 0;
  const double turns = copies ? rounds(samples, static_cast<double>(plan.copied_samples)) : 1;
  const bool adds = count > 1;
  const int resident =
      planner.resident_blocks(plan, sorted_wide_registers(plan.variant.items, plan.is_ragged));
  const double pass = planner.cycles(plan, resident, work_of(planner, plan, samples / turns, adds));
  const double turn = (copies ? kCopyCycles : kRunsCycles) + pass;

  const double other_bytes = (copies ? kCopyWaste * planner.long_bytes() : 0) +
                             (adds ? kFinishWaste * samples * job.k * sum_bytes(job.dtype) : 0);
  return static_cast<double>(count) * (sort + turns * turn) +
         other_bytes / num_sms / planner.memory_bytes_per_cycle();
}

// Cuts the columns into even rounds of at most so many. The plan has its lanes.
void lay_out_wide_rounds(const Planner& planner, int64_t most_columns, SortedWidePlan& plan) {
  const Job& job = planner.job;
  const int64_t bytes_per_run = WideSorting::kBytesPerEntry * plan.kRun + run_bytes(planner, plan);
  // Random tables should have no long rows.
  const int64_t runs = std::min<int64_t>((kMaxRoundBytes - kWideSlack) / bytes_per_run, job.k / 2);
  const int64_t count = ceil_div(job.d, clamp(runs * plan.kRun / job.c, 1, most_columns));
  plan.columns_per_round = ceil_div(job.d, count);
  plan.block_rows = plan.threads / plan.lanes;
  plan.row_blocks = static_cast<int>(ceil_div(int64_t{job.k}, plan.block_rows));
  plan.blocks = job.groups * plan.sample_blocks * plan.row_blocks;
}

void offer_wide(const Planner& planner, SortedWidePlan plan, Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  const int64_t columns = plan.columns_per_round;
  const int64_t count = ceil_div(job.d, columns);
  const double cycles = wide_cycles(planner, plan, count);
  reserve_partial_sums(planner, count, plan);
  const int64_t runs_offset = plan.partial_bytes + WideSorting(columns, job.c, job.k).bytes();
  plan.runs_offset = run_bytes(planner, plan) > 0 ? runs_offset : 0;
  plan.copy_offset = round_up(runs_offset + tile_run_bytes(planner, plan, columns), 128);
  plan.scratch_bytes = plan.copy_offset + columns * plan.copied_samples * planner.bytes();
  if (plan.blocks <= INT32_MAX) all.push_back({plan, cycles});
}

// Offers the radix sort, and the quickest merge of sorted tiles.
void offer_sorts(const Planner& planner, SortedWidePlan plan, Candidates<ProjectTablesPlan>& all) {
  offer_wide(planner, plan, all);
  const Job& job = planner.job;
  const int64_t columns = plan.columns_per_round;
  const int64_t count = ceil_div(job.d, columns);
  std::optional<SortedWidePlan> best;
  plan.merges = true;
  for (const int quarters : {4, 3, 2, 1}) {
    const int64_t most = widest_tile(planner) * quarters / 4;
    if (most == 0) break;
    plan.sorting = sorting_of(planner, even_tile(planner, columns, most));
    const int64_t bytes = ceil_div(columns, plan.sorting.columns) * plan.sorting.record_bytes();
    if (bytes > WideSorting(columns, job.c, job.k).words_offset()) continue;
    if (!best || wide_sort_cycles(planner, plan, count) < wide_sort_cycles(planner, *best, count))
      best = plan;
  }
  if (best) offer_wide(planner, *best, all);
}

void add_copied(const Planner& planner, SortedWidePlan plan, Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  const int pack = held_samples(planner, plan);
  for (const int lanes : {2, 4, 8}) {
    if (lanes > 2 && planner.too_many(lanes * pack)) return;
    const int64_t blocks = ceil_div(job.samples, lanes * pack);
    const int64_t column_bytes = int64_t{16} * lanes;
    for (const int64_t bytes : {kMaxPartialBytes / 2, kMaxPartialBytes}) {
      const int64_t columns = std::min(job.d, bytes / column_bytes);
      plan.lanes = lanes;
      plan.sample_blocks = ceil_div(blocks, ceil_div(blocks, bytes / (column_bytes * columns)));
      plan.copied_samples = plan.sample_blocks * lanes * pack;
      lay_out_wide_rounds(planner, columns, plan);
      offer_sorts(planner, plan, all);
      if (columns == job.d && plan.sample_blocks == blocks) break;
    }
  }
}

void add_in_place(const Planner& planner, SortedWidePlan plan, Candidates<ProjectTablesPlan>& all) {
  for (const int lanes : {kWarp, kWarp / 4}) {
    lay_out_lanes(planner, lanes, plan);
    lay_out_wide_rounds(planner, planner.job.d, plan);
    offer_sorts(planner, plan, all);
    if (plan.lanes <= kWarp / 4) return;
  }
}

void add_wide(const Planner& planner, Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  // Deterministic mode must find a plan for any k.
  const bool is_needed = planner.sorts == Sorts::kAlways && widest_tile(planner) == 0;
  if (!is_needed && (job.k < kLeastWideRows || job.k > kMostWideRows)) return;
  for (const Variant variant : kSortedWide) {
    auto plan = gather_plan<SortedWidePlan>(planner, variant);
    if (planner.too_many(held_samples(planner, plan)) || !(variant.packed || is_needed)) continue;
    if (variant.packed && job.in.stride == 1 && job.groups == 1) add_copied(planner, plan, all);
    if (reads_in_place(planner, plan)) add_in_place(planner, plan, all);
  }
}

void add_direct(const Planner& planner, Candidates<ProjectTablesPlan>& all) {
  for (const Variant variant : kSortedDirect) {
    auto plan = gather_plan<SortedDirectPlan>(planner, variant);
    if (!planner.too_many(held_samples(planner, plan)) && reads_in_place(planner, plan))
      add_tiles(planner, plan, all);
  }
}

}  // namespace

void add_sorted(const Planner& planner, Candidates<ProjectTablesPlan>& all) {
  for (const Variant variant : kSortedStaged) {
    if (!fits_cell(variant, planner.bytes()) || planner.too_many(variant.samples)) continue;
    if (widest_tile(planner) == 0 || (planner.job.in.stride != 1 && !is_narrow(planner))) continue;
    for (const int threads : {kWideThreads / 4, kWideThreads / 2, kWideThreads}) {
      add_staged(planner, variant, threads, all);
    }
  }
  add_direct(planner, all);
  add_wide(planner, all);
}

}  // namespace sjlt::cuda
