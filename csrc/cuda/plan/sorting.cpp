#include "cuda/plan/sorting.h"

namespace sjlt::cuda {
namespace {

constexpr int kMaxRoundEntries = 1 << 30;
constexpr int kCountsPerEntry = 3;
constexpr int kLeastStretches = 4;

}  // namespace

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

int64_t widest_tile(const Planner& planner) {
  const Job& job = planner.job;
  if (job.k > Sorting::kMaxRows) return 0;
  const int room = planner.device.shared_per_block - sorting_of(planner, 0).shared_bytes();
  // An entry takes four bytes and a bit.
  return clamp((room - 64) * 8 / 33, 0, Sorting::kMaxEntries) / job.c;
}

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

void reserve_partial_sums(const Planner& planner, int64_t count, SortedGrid& plan) {
  const Job& job = planner.job;
  // A list's gaps may add rounds.
  if (plan.splits > 1 || count > 1 || planner.pieces > 1) {
    plan.scratch_bytes = plan.splits * job.projected_elements() * sum_bytes(job.dtype);
  }
  plan.partial_bytes = round_up(plan.scratch_bytes, 128);
}

}  // namespace sjlt::cuda
