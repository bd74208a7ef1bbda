// Plans that sort the tables, and gather the input from memory: from many tiles, or one wide one.
#include <optional>

#include "cuda/plan/sorting.h"

namespace sjlt::cuda {
namespace {

// A wide tile is worth its sort for so many rows. Their starts must fit in the slack.
constexpr int kLeastWideRows = 1 << 12, kMostWideRows = 1 << 20;
constexpr int64_t kWideSlack = 5 << 20;
// A tile with so many entries is sorted quickly even if it is the only one.
constexpr int kFewEntries = 8192;
// So many threads fill a GPU even if they all work on one row.
constexpr int64_t kSamplesThatFill = 1 << 14;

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

void add_sorted_gathers(const Planner& planner, Candidates<ProjectTablesPlan>& all) {
  add_direct(planner, all);
  add_wide(planner, all);
}

}  // namespace sjlt::cuda
