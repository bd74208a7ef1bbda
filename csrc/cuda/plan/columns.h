// Plans for the direct kernels in which a thread owns one column of `variant.samples` samples.
#pragma once

#include "cuda/plan/planner.h"

namespace sjlt::cuda {

inline ColumnPlan column_plan(const Job& job, Variant variant) {
  ColumnPlan plan{variant, kDirectThreads};
  const int64_t sample_threads = ceil_div(job.samples, variant.samples);
  if (job.out.stride > 1) plan.lanes = static_cast<int>(std::min<int64_t>(sample_threads, kWarp));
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
    const ColumnPlan plan = column_plan(planner.job, variant);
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

}  // namespace sjlt::cuda
