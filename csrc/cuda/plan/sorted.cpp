// Plans for the projections that sort the tables.
#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

constexpr int64_t kMaxRoundBytes = 64 << 20;  // of records and runs' sums
constexpr int kMaxRoundEntries = 1 << 30;
constexpr int kMaxWideEntries = 1 << 21;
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
  Work work;
  work.ops =
      kSetupOps + kTileOps * tiles +
      steps * plan.variant.items * (kEntryOps + loads * (kLoadOps + pack * planner.add_ops()));
  work.busy = ratio(kDirectThreads, kWarp) *
              (kLoadBusy * tiles * mean * lines * loads +
               (job.out.stride == 1 ? kScatteredStoreBusy * pack * loads * plan.lanes : 0));
  work.wait = kSetupWait + kTileWait * tiles + kStepWait * steps;
  work.memory_bytes =
      planner.short_bytes() + planner.long_bytes() / static_cast<double>(count) * sectors *
                                  (1 + kWaste + kLostBytesPerRead / (read * sectors)) *
                                  (1 + kRereadWaste * (job.c - 1));
  return work;
}

void add_direct(const Planner& planner, SortedDirectPlan plan, Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  const int held = plan.variant.samples * plan.variant.pack(planner.bytes());
  const int64_t sample_threads = ceil_div(job.samples, held);
  plan.lanes = static_cast<int>(ceil_div(sample_threads, ceil_div(sample_threads, kWarp)));
  plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
  const int64_t record_bytes = plan.is_wide ? 0 : plan.sorting.record_bytes();
  const int64_t runs = job.groups * job.samples < kSamplesThatFill
                           ? ceil_div(int64_t{plan.sorting.columns} * job.c, SortedDirectPlan::kRun)
                           : 0;
  const int64_t run_bytes =
      2 * runs * job.groups * plan.sample_blocks * plan.lanes * held * sum_bytes(job.dtype);
  const int64_t count =
      lay_out_rounds(planner, plan.is_wide ? kMaxRoundBytes : record_bytes, run_bytes, plan);
  const int64_t tiles = plan.columns_per_round / plan.sorting.columns;
  const int64_t threads = job.groups * plan.sample_blocks * plan.lanes * job.k;
  const int resident =
      planner.resident_blocks(plan, sorted_direct_registers(held, planner.bytes()));
  // A wide plan is offered only where no other sorts.
  const double sorting =
      plan.is_wide ? 0 : sort_cycles(planner, plan, count) + cost::sorted_direct::kRunsCycles;
  const auto offer = [&](SortedDirectPlan split, int64_t size) {
    split.blocks = ceil_div(threads * split.splits, kDirectThreads);
    reserve_partial_sums(planner, count, split);
    const int64_t runs_offset = split.partial_bytes + round_up(tiles * record_bytes + 1, 128);
    split.runs_offset = runs > 0 ? runs_offset : 0;
    const Work work = work_of(planner, split, static_cast<double>(size), count);
    offer_rounds(split, count, runs_offset - split.partial_bytes + tiles * run_bytes,
                 sorting + planner.cycles(split, resident, work), all);
  };
  planner.for_each_split(plan, tiles, 1, threads, resident * kDirectThreads, true, offer);
}

void add_direct(const Planner& planner, Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  const int64_t widest = widest_tile(planner);
  for (const Variant variant : kSortedDirect) {
    if (variant.packed ? !planner.has_packs() : planner.too_many(variant.samples)) continue;
    SortedDirectPlan plan{variant, kDirectThreads};
    plan.is_wide = widest == 0;
    if (plan.is_wide) {
      // The runs' sums must fit too.
      const int64_t entries = std::min<int64_t>(
          kMaxWideEntries, kMaxRoundBytes / (int64_t{8} * sum_bytes(job.dtype)) *
                               SortedDirectPlan::kRun /
                               std::min(job.groups * job.samples, kSamplesThatFill));
      plan.sorting.columns = static_cast<int>(clamp(entries / job.c, 1, job.d));
      if (planner.sorts == Sorts::kAlways) add_direct(planner, plan, all);
      continue;
    }
    for (const int64_t most : {widest, std::min<int64_t>(widest, kFewEntries / job.c)}) {
      if (most == 0) continue;
      // Tiles that fill the GPU a whole number of times are sorted soonest.
      int64_t tiles = ceil_div(job.d, most);
      if (tiles > planner.device.num_sms) tiles = round_up(tiles, planner.device.num_sms);
      plan.sorting = sorting_of(planner, ceil_div(job.d, tiles));
      add_direct(planner, plan, all);
      if (plan.sorting.columns * job.c <= kFewEntries) break;
    }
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
  if (planner.pieces == 1) add_direct(planner, all);
}

}  // namespace sjlt::cuda
