// Plans for the kernel that takes a small matrix and many samples.
#pragma once

#include "cuda/plan/planner.h"

namespace sjlt::cuda {

inline Work work_of(const Planner& planner, const SmallPlan& plan, bool tables) {
  using namespace cost::small;
  const Job& job = planner.job;
  const int pack = 16 / planner.bytes();
  const auto inputs = static_cast<double>(plan.transposed ? job.k : job.d);
  const double outputs = plan.outputs_per_split;
  const double mean = plan.transposed ? job.c : inputs * job.c / job.k;
  const double terms = mean + (tables && !plan.transposed ? std::sqrt(mean) : 0);
  const double loads = rounds(terms, plan.kTermsPerLoad);
  const double cells = rounds(8 * inputs, plan.threads);
  const double turns = rounds(8 * outputs, plan.threads);
  const double active = share(8 * outputs, turns * plan.threads);
  Work work;
  work.ops = kSetupOps + round_up(static_cast<int>(cells), 4) * (kCellOps + pack * kLoadOps) +
             turns * (kTurnOps + pack * kStoreOps +
                      active * (loads * kListOps + terms * (kTermOps + pack * planner.add_ops())));
  work.busy = (inputs + outputs) * (kLineBusy + pack * kElementBusy) + outputs * mean * kTermBusy;
  work.wait = kSetupWait + kLoadWait * rounds(cells, 4) + turns * (kTurnWait + kListWait * loads);
  const bool ragged = job.out.sample_stride * planner.bytes() % 32 != 0;
  const double stored = plan.transposed ? planner.long_bytes() : planner.short_bytes();
  // Sectors that are stored in parts cost more, the more blocks share an SM.
  work.memory_bytes = (planner.long_bytes() + planner.short_bytes()) * (1 + kWaste) +
                      (ragged ? kRaggedWaste * stored * kWideThreads / plan.threads : 0);
  return work;
}

template <class Plan>
void add_small(const Planner& planner, bool tables, bool transposed, Candidates<Plan>& all) {
  using namespace cost::small;
  constexpr int kMaxInputs = 2048;
  const Job& job = planner.job;
  const int64_t inputs = transposed ? job.k : job.d;
  const int64_t outputs = transposed ? job.d : job.k;
  const int samples = SmallPlan::kLineBytes / planner.bytes();
  if (planner.pieces > 1 || job.in.stride != 1 || job.out.stride != 1 || job.widens() ||
      inputs > kMaxInputs || planner.too_many(samples))
    return;
  if (!transposed && SmallPlan::kEntryBytes * job.d * job.c > planner.device.shared_per_block)
    return;

  // Tables may send every entry to one row. A seed sends it one of each tile.
  const int64_t most =
      transposed ? job.c : (tables ? job.d * job.c : planner.tiling.cover(1).count);
  const int64_t pitch = round_up(most, SmallPlan::kTermsPerLoad);
  if (outputs > kMaxPartialBytes / 4 / (pitch + 1)) return;
  const double listing =
      kListingCycles + kEntryCycles * static_cast<double>(job.d * job.c) *
                           (transposed ? 1.0 / planner.device.num_sms
                                       : rounds(job.k, kWarp * planner.device.num_sms));
  for (const int threads : {kWideThreads / 4, kWideThreads / 2, kWideThreads}) {
    SmallPlan plan{Variant{1, 1, true}, threads,
                   static_cast<int>(SmallPlan::kLineBytes * inputs) + 2 * 16 * threads};
    plan.transposed = transposed;
    plan.pitch = static_cast<int>(pitch);
    plan.sample_blocks = ceil_div(job.samples, samples);
    const int resident = planner.resident_blocks(plan, kWideRegisters);
    const auto offer = [&](SmallPlan split, int64_t size) {
      split.outputs_per_split = static_cast<int>(std::min(size, outputs));
      const double cycles =
          listing + planner.cycles(split, resident, work_of(planner, split, tables));
      split.scratch_bytes = 4 * outputs * (pitch + 1);
      if (split.blocks <= INT32_MAX) all.push_back({split, cycles});
    };
    planner.for_each_split(plan, outputs, threads / 8, plan.sample_blocks * job.groups, resident,
                           false, offer);
    if (int64_t{4} * threads > 8 * std::max(inputs, outputs)) break;
  }
}

// cuBLAS keeps float32 sums. It may round the parts of a product that it splits, but does not split
// one with so many outputs. Older GPUs have too few tensor cores.
template <class Plan>
void add_dense(const Planner& planner, bool transposed, Candidates<Plan>& all) {
  using namespace cost::dense;
  constexpr int kHopperSharedBytes = 227 << 10;
  const Job& job = planner.job;
  const Device& device = planner.device;
  const int64_t outputs = transposed ? job.d : job.k;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(job.in.data) / 2);
  if (planner.bytes() != 2 || job.widens() || planner.pieces > 1 || job.groups > 1 ||
      job.in.stride != 1 || job.out.stride != 1 || planner.sorts == Sorts::kAlways ||
      (address | job.in.sample_stride | job.d | job.k) % 8 != 0 ||
      job.in.sample_stride < (transposed ? job.k : job.d) || job.in.sample_stride > INT32_MAX ||
      job.samples * ceil_div(outputs, 256) < int64_t{128} * device.num_sms ||
      job.samples > INT32_MAX || job.d > kMaxPartialBytes / 2 / job.k ||
      device.shared_per_block < kHopperSharedBytes)
    return;
  DensePlan plan{Variant{1}, kDirectThreads};
  plan.blocks = ceil_div(job.samples, kDirectThreads);
  plan.scratch_bytes = 2 * job.d * job.k;
  plan.transposed = transposed;
  const double memory = (planner.long_bytes() + planner.short_bytes()) * (1 + kWaste) /
                        planner.memory_bytes_per_cycle();
  const double products = planner.long_bytes() / 2 * job.k / kProductsPerCycle;
  const double writing = kEntryCycles * static_cast<double>(job.d * job.k);
  all.push_back({plan, kLaunchesCycles + (writing + std::max(memory, products)) / device.num_sms});
}

}  // namespace sjlt::cuda
