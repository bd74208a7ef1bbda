// Plans for tables as they are: the projection is a scatter, and the transpose a gather.
#include <numeric>

#include "cuda/plan/columns.h"
#include "cuda/plan/small.h"

namespace sjlt::cuda {
namespace {

using namespace cost::tables_staged;

constexpr int kEntriesPerCacheLine = 16;
// Each part of a staged scatter reads the whole input. Past this many, global atomics win.
constexpr int kMaxScatterParts = 8;
constexpr int kSumsPerSector = 4;
constexpr int kManyRows = 1 << 14;
constexpr int kMaxReplicas = 256;
// A table may send every column to one row, and a float that has grown large drops small terms.
constexpr int64_t kTermsPerFlush = 1 << 16;

// What differs between the work of the staged gather and the staged scatter.
struct StagedWork {
  double rows;  // in shared memory
  double entry_ops;
  double column_ops;
  double entry_busy;  // beside reading the tables
};

template <class Plan>
Work work_of(const Planner& planner, const Plan& plan, const StagedWork& own) {
  const Job& job = planner.job;
  const int columns = plan.variant.items;
  const double turns =
      rounds(static_cast<double>(std::min(plan.columns_per_split, job.d)), kWideThreads * columns) +
      ratio(planner.pieces - 1, 2.0 * static_cast<double>(plan.splits));
  const double entries = turns * columns * job.c;
  const bool cached = int64_t{columns} * job.c <= kCachedEntries;
  const double table_busy =
      std::min(job.c, kEntriesPerCacheLine) * (cached ? kCachedEntryBusy : kUncachedEntryBusy);
  Work work;
  work.ops = cost::kStagedValueOps * rounds(own.rows, kWideThreads) * plan.variant.samples +
             (entries * own.entry_ops + turns * columns * own.column_ops);
  work.busy = ratio(kWideThreads, kWarp) * entries * (table_busy + own.entry_busy);
  work.wait = kTurnWait * (1 + turns);
  work.memory_bytes = planner.long_bytes() + planner.short_bytes() + planner.table_bytes();
  return work;
}

void add_staged_scatter(const Planner& planner, Variant variant,
                        Candidates<ProjectTablesPlan>& all) {
  const Job& job = planner.job;
  const int row_bytes = variant.samples * sum_bytes(job.dtype);
  const int64_t capacity = planner.device.shared_per_block / row_bytes;
  ScatterStagedPlan plan{variant, kWideThreads};
  plan.parts = static_cast<int>(ceil_div(int64_t{job.k}, capacity));
  if (plan.parts > kMaxScatterParts) return;
  const int rows = ceil_div(job.k, plan.parts);
  // More sums than there are columns to add would cost more to merge than they save.
  const int64_t cells = std::min(capacity, job.d / 4);
  while (plan.replicas < kMaxReplicas && int64_t{2} * plan.replicas * rows <= cells)
    plan.replicas *= 2;
  plan.shared_bytes = rows * plan.replicas * row_bytes;
  // A flush costs about as much as k columns do.
  plan.flush_columns = std::max(kTermsPerFlush * plan.replicas, int64_t{2} * job.k);
  plan.sample_blocks = ceil_div(job.samples, variant.samples);
  const StagedWork own{ratio(job.k, plan.parts) * plan.replicas,
                       kScatterEntryOps + kScatterAddOps * variant.samples, 0,
                       kScatterByteBusy * row_bytes / plan.parts};
  const int resident = planner.resident_blocks(plan, kWideRegisters);
  const auto offer = [&](ScatterStagedPlan split, int64_t size) {
    split.columns_per_split = size;
    if (split.splits == 1 && job.d > split.flush_columns) {
      split.scratch_bytes = job.projected_elements() * sum_bytes(job.dtype);
    }
    Work work = work_of(planner, split, own);
    // Strided input is read a sector for each element.
    if (job.in.stride > 1) {
      const double sector = std::min(32.0, static_cast<double>(job.in.stride) * planner.bytes());
      const double reads =
          split.parts * std::max(1.0, sector / (variant.samples * planner.bytes()));
      work.memory_bytes += kStridedWaste * planner.long_bytes() * (reads - 1);
      work.busy += kStridedByteBusy * sector * static_cast<double>(size) * variant.samples;
    }
    work.memory_bytes += kTableRereadWaste * planner.table_bytes() *
                         static_cast<double>(split.parts * split.sample_blocks - 1);
    planner.offer(all, split, resident, work);
  };
  const int64_t blocks = plan.parts * plan.sample_blocks * job.groups;
  planner.for_each_split(plan, job.d, kWideThreads, blocks, resident, true, offer);
}

void add_staged_gather(const Planner& planner, Variant variant,
                       Candidates<TransposeTablesPlan>& all) {
  const Job& job = planner.job;
  const int row_bytes = variant.samples * planner.bytes();
  if (job.out.stride != 1 || job.k > planner.device.shared_per_block / row_bytes) return;
  GatherStagedPlan plan{variant, kWideThreads, job.k * row_bytes};
  plan.sample_blocks = ceil_div(job.samples, variant.samples);
  const StagedWork own{1.0 * job.k, kGatherEntryOps + kGatherAddOps * variant.samples,
                       kGatherStoreOps * variant.samples,
                       kGatherWordBusy * std::max(1, row_bytes / 4)};
  const int resident = planner.resident_blocks(plan, kWideRegisters);
  const auto offer = [&](GatherStagedPlan split, int64_t size) {
    split.columns_per_split = size;
    Work work = work_of(planner, split, own);
    if (job.d * planner.bytes() % 32 != 0)
      work.memory_bytes +=
          planner.long_bytes() * kLostBytesPerRaggedStore / (variant.items * planner.bytes());
    // Blocks that read the same tables drift apart.
    const double drift = kDriftWaste * share(static_cast<double>(size * job.c), kDriftEntries);
    work.memory_bytes += (kTableRereadWaste + drift) * planner.table_bytes() *
                         static_cast<double>(split.sample_blocks - 1);
    planner.offer(all, split, resident, work);
  };
  const int64_t blocks = plan.sample_blocks * job.groups;
  planner.for_each_split(plan, job.d, kWideThreads, blocks, resident, false, offer);
}

}  // namespace

void add_candidates(const Planner& planner, Candidates<ProjectTablesPlan>& all) {
  using namespace cost::scatter_direct;
  const Job& job = planner.job;
  if (planner.sorts != Sorts::kNever) {
    add_sorted_staged(planner, all);
    add_sorted_gathers(planner, all);
    add_small(planner, true, false, all);
    add_dense(planner, true, false, all);
  }
  if (planner.sorts == Sorts::kAlways) return;
  // With few contiguous samples and many rows, the sums are interleaved too.
  const bool interleaves = job.out.stride > 1 || (job.samples <= kWarp && job.k > kManyRows);
  ColumnPlan plan = column_plan(job, Variant{1}, interleaves);
  plan.scratch_bytes = job.projected_elements() * int64_t{sizeof(double)};
  // A column's sums start anywhere in a sector, unless there is a multiple of a sector's.
  const double sectors =
      ratio(plan.lanes + kSumsPerSector - std::gcd(plan.lanes, kSumsPerSector), kSumsPerSector);
  const double load_busy = plan.lanes > 1 && job.in.stride == 1 ? kScatteredLoadBusy : 0;
  const double atomic_busy =
      kAtomicBusy * job.c * (1 + kContendedRows / job.k) * sectors / plan.lanes;
  const Work work{kOps, kDirectThreads * (load_busy + atomic_busy), kWait,
                  planner.long_bytes() + planner.table_bytes() +
                      kUncachedWaste * job.c * planner.long_bytes() *
                          share(static_cast<double>(plan.scratch_bytes), kUncachedBytes)};
  if (planner.pieces == 1 && plan.blocks <= INT32_MAX) {
    // Clearing the sums is one more launch.
    all.push_back(
        {plan, planner.cycles(plan, planner.resident_blocks(plan, kColumnRegisters), work) +
                   cost::kSecondLaunchCycles});
  }
  for (const Variant variant : kScatterStaged) {
    if (!planner.too_many(variant.samples)) add_staged_scatter(planner, variant, all);
  }
}

void add_candidates(const Planner& planner, Candidates<TransposeTablesPlan>& all) {
  add_direct_transposes(planner, true, all);
  add_packed_transposes(planner, true, all);
  add_small(planner, true, true, all);
  add_dense(planner, true, true, all);
  for (const Variant variant : kGatherStaged) {
    if (!planner.too_many(variant.samples) && fits_gather(variant, planner.bytes()))
      add_staged_gather(planner, variant, all);
  }
}

}  // namespace sjlt::cuda
