// Plans that sort the tables, and stage the input in shared memory.
#include "cuda/plan/sorting.h"

namespace sjlt::cuda {
namespace {

// Interleaved samples are copied whole if a column has at most so many bytes.
constexpr int kMaxNarrowBytes = 64;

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

}  // namespace

void add_sorted_staged(const Planner& planner, Candidates<ProjectTablesPlan>& all) {
  for (const Variant variant : kSortedStaged) {
    if (!fits_cell(variant, planner.bytes()) || planner.too_many(variant.samples)) continue;
    if (widest_tile(planner) == 0 || (planner.job.in.stride != 1 && !is_narrow(planner))) continue;
    for (const int threads : {kWideThreads / 4, kWideThreads / 2, kWideThreads}) {
      add_staged(planner, variant, threads, all);
    }
  }
}

}  // namespace sjlt::cuda
