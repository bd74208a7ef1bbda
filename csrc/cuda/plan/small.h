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
// one with so many outputs. It may round float32 input, and is slow at float64 transposes. Older
// GPUs have too few tensor cores. Tables must be small, as they are searched for a NaN's outputs.
template <class Plan>
void add_dense(const Planner& planner, bool tables, bool transposed, Candidates<Plan>& all) {
  using namespace cost::dense;
  constexpr int kHopperSharedBytes = 227 << 10, kMaxEntries = 1 << 15;
  const Job& job = planner.job;
  const Device& device = planner.device;
  const int bytes = planner.bytes();
  const bool are_rows = job.out.stride == 1;
  const int64_t pitch = are_rows ? job.in.sample_stride : job.in.stride;
  const int64_t length = are_rows ? (transposed ? job.k : job.d) : job.samples;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(job.in.data) / bytes);
  if (bytes == 4 || (bytes == 8 && transposed) || job.widens() || planner.pieces * job.groups > 1 ||
      (are_rows ? job.in.stride : job.in.sample_stride) != 1 || planner.sorts == Sorts::kAlways ||
      (address | pitch | length | job.d | job.k) % (16 / bytes) != 0 || pitch < length ||
      job.samples * ceil_div(transposed ? job.d : job.k, 256) < int64_t{128} * device.num_sms ||
      std::max(pitch, job.samples) > INT32_MAX || job.d > kMaxPartialBytes / bytes / job.k ||
      (tables && job.d * job.c > kMaxEntries) || device.shared_per_block < kHopperSharedBytes ||
      (job.dtype == DType::kFloat16 && planner.cublas_may_round) || !planner.may_use_cublas)
    return;
  const int64_t blocks = ceil_div(job.samples, kDirectThreads), scratch = bytes * job.d * job.k;
  const DensePlan plan{{Variant{1}, kDirectThreads, 0, blocks, 1, 1, scratch}, transposed};
  const bool ragged = transposed && (are_rows ? job.d : job.samples) * bytes % kSectorBytes != 0;
  const double memory = (planner.long_bytes() + planner.short_bytes()) *
                        (1 + (ragged ? kRaggedWaste : kWaste)) / planner.memory_bytes_per_cycle();
  const double double_products_per_cycle =
      kDoubleProductsPerCycle * ratio(kHopperFloat64Slowdown, planner.float64_slowdown);
  const double products = planner.long_bytes() / bytes * round_up(job.k, 32) /
                          (bytes == 2 ? kProductsPerCycle : double_products_per_cycle);
  const double others = kEntryCycles * static_cast<double>(job.d) * job.k +
                        kSampleCycles * static_cast<double>(job.samples);
  all.push_back({plan, kLaunchesCycles + (others + std::max(memory, products)) / device.num_sms});
}

}  // namespace sjlt::cuda
