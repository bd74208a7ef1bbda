// Plans for the direct kernels in which a thread owns one column of `variant.samples` samples.
#pragma once

#include "cuda/plan/planner.h"

namespace sjlt::cuda {

inline ColumnPlan column_plan(const Job& job, Variant variant, bool across_samples) {
  ColumnPlan plan{variant, kDirectThreads};
  const int64_t sample_threads = ceil_div(job.samples, variant.samples);
  if (across_samples) plan.lanes = static_cast<int>(std::min<int64_t>(sample_threads, kWarp));
  plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
  plan.blocks = ceil_div(job.groups * plan.sample_blocks * plan.lanes * job.d, kDirectThreads);
  return plan;
}

template <class Plan>
void add_direct_transposes(const Planner& planner, bool tables, Candidates<Plan>& all) {
  using namespace cost::transpose_direct;
  const int c = planner.job.c;
  for (const Variant variant : kTransposeDirect) {
    if (planner.too_many(variant.samples)) continue;
    const ColumnPlan plan = column_plan(planner.job, variant, planner.job.out.stride > 1);
    const double table_reads =
        tables ? static_cast<double>(plan.sample_blocks) * kTableMissShare : 0;
    Work work;
    work.ops = kSetupOps + kStoreOps * variant.samples +
               c * ((tables ? kTableEntryOps : kSeededEntryOps) + kAddOps * variant.samples);
    work.busy = (tables ? kTableLoadBusy : kSeededLoadBusy) * variant.samples * c;
    work.wait = kEntryWait * c;
    work.memory_bytes = planner.long_bytes() + planner.table_bytes() * table_reads;
    planner.offer(all, plan, planner.resident_blocks(plan, kColumnRegisters), work);
  }
}

inline Work work_of(const Planner& planner, const TransposePackedPlan& plan, bool tables,
                    double count) {
  using namespace cost::transpose_packed;
  const Job& job = planner.job;
  const int pack = 16 / planner.bytes();
  const int warp_columns = kWarp / plan.lanes;
  const double warps = ratio(plan.kThreads, kWarp);
  const double packs = rounds(static_cast<double>(plan.samples_per_round), pack);
  const double turns = rounds(plan.columns, warps * warp_columns) *
                       rounds(packs, 1.0 * plan.lanes * static_cast<double>(plan.sample_blocks));
  const bool along_rows = job.out.stride == 1;
  const double store_ops =
      along_rows ? kStoreOps : (job.samples % pack == 0 ? 1 : kUnalignedStoreOps);
  const double read_bytes = std::max(32, 16 * plan.lanes);
  const double stored_bytes = along_rows ? warp_columns * planner.bytes() : 16.0 * plan.lanes;
  const double lines =
      job.c * warp_columns * rounds(plan.lanes, 8) + (along_rows ? pack * plan.lanes : 4);
  const auto blocks = static_cast<double>(plan.blocks);
  Work work;
  work.ops = kSetupOps +
             rounds(1.0 * plan.columns * job.c, plan.kThreads) *
                 (tables ? kTableEntryOps : kSeededEntryOps) +
             turns * (kTurnOps + pack * store_ops + job.c * (kEntryOps + pack * planner.add_ops()));
  work.busy = kLineBusy * warps * turns * lines;
  work.wait = kSetupWait + kTurnWait * turns * rounds(job.c, 4);
  const double streamed =
      planner.long_bytes() / count * (1 + kWaste + kLostBytesPerStore / stored_bytes) +
      (tables ? planner.table_bytes() : 0);
  // A small y stays in each SM's own cache.
  const double missed = share(planner.short_bytes() / count, planner.device.shared_per_sm);
  const double reread =
      kRereadWaste * missed * blocks * warps * turns * job.c * warp_columns * read_bytes;
  work.memory_bytes = std::hypot(streamed, reread) +
                      planner.short_bytes() / count * (plan.scratch_bytes > 0 ? kCopyWaste : 1);
  return work;
}

template <class Plan>
void add_packed_transposes(const Planner& planner, bool tables, Candidates<Plan>& all) {
  using namespace cost::transpose_packed;
  constexpr int kMaxEntries = 2048;  // of a block
  const Job& job = planner.job;
  const int pack = 16 / planner.bytes();
  const int64_t pack_bytes = 16 * job.groups * job.k;  // of one in each row
  if (job.samples == 1 || job.c > kMaxEntries / 8 || pack_bytes > kMaxPartialBytes) return;
  const int64_t most = clamp(kMaxPartialBytes / pack_bytes, 1,
                             std::max<int64_t>(2, kCachedBytes / pack_bytes / 2 * 2));
  const int64_t count = ceil_div(job.samples, most * pack);
  const int64_t packs =
      std::min(most, round_up(ceil_div(job.samples, count * pack), count > 1 ? 2 : 1));
  TransposePackedPlan plan{Variant{1, 1, true}, TransposePackedPlan::kThreads};
  plan.samples_per_round = packs * pack;
  if (!planner.has_packs() || job.in.stride / pack > UINT32_MAX / job.k)
    plan.scratch_bytes = packs * pack_bytes;
  const auto side_by_side = static_cast<int>(ceil_div(packs, ceil_div(packs, kWarp)));
  const std::vector<int> lane_counts =
      job.out.stride == 1 ? std::vector{1, 2, 4}
                          : std::vector{8, round_up(side_by_side, packs > kWarp ? 2 : 1)};
  for (const int lanes : lane_counts) {
    if (lanes > packs && lanes != lane_counts.back()) continue;
    plan.lanes = static_cast<int>(std::min<int64_t>(lanes, packs));
    const int64_t across = ceil_div(packs, plan.lanes);
    for (const int turns : {2, 16}) {
      const int step = plan.kThreads / kWarp * (kWarp / plan.lanes);
      plan.columns =
          static_cast<int>(clamp(step * ceil_div(turns, across), 1, kMaxEntries / job.c));
      plan.shared_bytes = 16 * plan.kThreads + plan.kEntryBytes * plan.columns * job.c;
      plan.splits = ceil_div(job.d, plan.columns);
      plan.sample_blocks = ceil_div(across, turns);
      plan.blocks = job.groups * plan.splits * plan.sample_blocks;
      Grid round = plan;
      round.scratch_bytes = 0;
      const auto times = static_cast<double>(count);
      const double cycles = planner.cycles(round, planner.resident_blocks(plan, kPackedRegisters),
                                           work_of(planner, plan, tables, times));
      if (plan.blocks <= INT32_MAX)
        all.push_back({plan, times * (cycles + (plan.scratch_bytes > 0 ? kRoundCycles : 0))});
    }
  }
}

}  // namespace sjlt::cuda
