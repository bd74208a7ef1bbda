// Plans for the kernel that takes a small matrix and many samples.
#pragma once

#include "cuda/plan/planner.h"

namespace sjlt::cuda {

constexpr int kMaxSmallInputs = 2048;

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
  const Job& job = planner.job;
  const int64_t inputs = transposed ? job.k : job.d;
  const int64_t outputs = transposed ? job.d : job.k;
  const int samples = SmallPlan::kLineBytes / planner.bytes();
  if (planner.pieces > 1 || job.in.stride != 1 || job.out.stride != 1 || job.widens() ||
      inputs > kMaxSmallInputs || planner.too_many(samples))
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
    if (resident == 1 && !transposed) plan.blocks_ahead = planner.device.num_sms;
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

// cuBLAS may round float32 input. Older GPUs have too few tensor cores. Tables must be small, as
// they are searched for a NaN's outputs.
inline bool suits_cublas(const Planner& planner, bool tables, bool transposed) {
  constexpr int kHopperSharedBytes = 227 << 10, kMaxEntries = 1 << 15;
  const Job& job = planner.job;
  if (!planner.may_use_cublas || planner.sorts == Sorts::kAlways) return false;
  if (planner.device.shared_per_block < kHopperSharedBytes) return false;
  if (job.dtype == DType::kFloat32 || job.widens()) return false;
  if (job.dtype == DType::kFloat16 && planner.cublas_may_round) return false;
  if (planner.pieces * job.groups > 1 || (tables && job.d * job.c > kMaxEntries)) return false;
  const bool are_rows = job.out.stride == 1;
  const int64_t pitch = are_rows ? job.in.sample_stride : job.in.stride;
  const int64_t length = are_rows ? (transposed ? job.k : job.d) : job.samples;
  return (are_rows ? job.in.stride : job.in.sample_stride) == 1 && pitch >= length &&
         std::max(pitch, job.samples) <= INT32_MAX;
}

// The bytes, up to 16, to which all lines of the product's three matrices are aligned.
inline int64_t alignment_of_product(const Planner& planner) {
  const Job& job = planner.job;
  const int64_t counts =
      job.k | (job.out.stride == 1 ? job.in.sample_stride | job.d : job.in.stride | job.samples);
  const int64_t bits = counts * planner.bytes() | reinterpret_cast<intptr_t>(job.in.data) | 16;
  return bits & -bits;
}

// Beside the other kernels, of which the small one serves short rows well.
inline bool is_slow_in_cublas(const Planner& planner, bool transposed) {
  const Job& job = planner.job;
  const bool are_rows = job.out.stride == 1;
  if (job.dtype == DType::kFloat64 && are_rows && transposed) return true;
  const int64_t alignment = alignment_of_product(planner);
  return alignment == 2 || (alignment < 16 && are_rows && (transposed || job.d <= kMaxSmallInputs));
}

inline double dense_cycles(const Planner& planner, const DensePlan& plan, bool is_split) {
  using namespace cost::dense;
  const Job& job = planner.job;
  const int bytes = planner.bytes();
  const bool is_aligned = alignment_of_product(planner) == 16;
  const int64_t line = job.out.stride == 1 ? job.d : job.samples;
  double waste = is_aligned ? kWaste : kUnalignedWaste;
  if (plan.transposed && line * bytes % kSectorBytes != 0)
    waste = is_aligned ? kRaggedWaste : kUnalignedStoreWaste;
  if (bytes == 8 && plan.transposed) waste = kDoubleTransposeWaste;
  if (is_split) waste += kSplitWaste;
  const double memory = (planner.long_bytes() + planner.short_bytes()) * (1 + waste) /
                        planner.memory_bytes_per_cycle();
  const double rate =
      bytes == 8 ? kDoubleProductsPerCycle * ratio(kHopperFloat64Slowdown, planner.float64_slowdown)
                 : (is_aligned ? kProductsPerCycle : kUnalignedProductsPerCycle);
  const double products = planner.long_bytes() / bytes * round_up(job.k, 32) / rate;
  const double others = kEntryCycles * static_cast<double>(job.d) * job.k +
                        kSampleCycles * static_cast<double>(job.samples);
  return kLaunchesCycles + (is_split ? kSplitCycles : 0) +
         (others + std::max(memory, products)) / planner.device.num_sms;
}

template <class Plan>
void add_dense(const Planner& planner, bool tables, bool transposed, Candidates<Plan>& all) {
  constexpr int kLeastSamples = 64;
  const Job& job = planner.job;
  const int bytes = planner.bytes();
  if (!suits_cublas(planner, tables, transposed) || is_slow_in_cublas(planner, transposed)) return;
  if (job.samples < kLeastSamples || job.d > kMaxPartialBytes / bytes / job.k) return;
  // cuBLAS may split a product that has few outputs, and round its parts to the output's type.
  const int64_t enough = int64_t{kDirectThreads} * planner.device.num_sms;
  const bool is_split = job.samples * ceil_div(transposed ? job.d : job.k, 256) < enough;
  DensePlan plan{{Variant{1}, kDirectThreads}, transposed};
  plan.has_sums = is_split && bytes == 2;
  if (is_split && transposed) return;
  if (plan.has_sums && !planner.cublas_keeps_sums) return;
  plan.samples_per_warp = is_split ? 1 : kWarp;
  plan.blocks = ceil_div(job.samples, plan.samples_per_warp * kDirectThreads / kWarp);
  plan.copies_signs = bytes == 8 && transposed && alignment_of_product(planner) < 16;
  plan.scratch_bytes = bytes * job.d * job.k * (plan.copies_signs ? 2 : 1);
  if (plan.has_sums) plan.scratch_bytes += job.projected_elements() * sum_bytes(job.dtype);
  if (plan.scratch_bytes > kMaxPartialBytes) return;
  all.push_back({plan, dense_cycles(planner, plan, is_split)});
}

}  // namespace sjlt::cuda
