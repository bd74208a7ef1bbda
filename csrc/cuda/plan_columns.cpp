// Plans for the kernels in which a thread owns columns: transposes and scatters.
#include <algorithm>

#include "cuda/planner.h"

namespace sjlt::cuda {
namespace {

constexpr int kTableEntryBytes = sizeof(int64_t) + sizeof(int8_t);
constexpr int kWideRegisters = 64;

// One thread for each column of each `variant.samples` samples.
Plan direct_plan(const Job& job, Variant variant) {
  Plan plan{Kernel::kDirect, variant, kDirectThreads};
  const int64_t sample_threads = ceil_div(job.samples, variant.samples);
  if (job.out.stride > 1) {
    plan.lanes = static_cast<int>(std::min<int64_t>(sample_threads, kWarp));
  }
  plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
  plan.blocks = ceil_div(job.groups * plan.sample_blocks * plan.lanes * job.d, kDirectThreads);
  return plan;
}

// Offers a staged plan with each useful split of `size` tiles or columns.
template <class WorkOf>
void offer_splits(Planner& planner, Plan plan, int registers, int64_t size, int64_t grain, bool partial_sums,
                  WorkOf&& work_of) {
  const int resident = planner.resident_blocks(plan, registers);
  if (resident == 0 || plan.variant.samples >= 2 * planner.job.samples) return;
  plan.sample_blocks = ceil_div(planner.job.samples, plan.variant.samples);
  const int64_t blocks = plan.parts * plan.sample_blocks * planner.job.groups;
  int64_t offered = 0;
  for (const int64_t splits : planner.split_choices(blocks, resident, partial_sums)) {
    Planner::split(plan, size, splits, grain);
    if (plan.splits == offered) continue;
    offered = plan.splits;
    plan.blocks = blocks * plan.splits;
    plan.scratch_bytes = partial_sums ? planner.partial_bytes(plan.splits) : 0;
    planner.offer(plan, resident, work_of(plan));
  }
}

// Columns that the threads of a staged plan visit, padding included.
double column_visits(const Job& job, const Plan& plan) {
  return static_cast<double>(plan.parts * plan.sample_blocks * job.groups) *
         static_cast<double>(job.d);
}

bool fits_shared(const Planner& planner, int64_t bytes) {
  return bytes <= planner.device.shared_per_block;
}

}  // namespace

void plan_transpose_direct(Planner& planner, bool tables) {
  const Job& job = planner.job;
  for (const Variant variant : kTransposeDirect) {
    if (variant.samples >= 2 * job.samples) continue;
    const Plan plan = direct_plan(job, variant);
    const double threads = static_cast<double>(plan.blocks) * kDirectThreads;
    Work work;
    work.cache_bytes = planner.long_bytes() * (1 + job.c * (tables ? 4 : 1));
    work.instructions =
        threads * (150 + 5 * variant.samples + job.c * ((tables ? 15 : 60) + 5 * variant.samples));
    work.bytes_in_flight = 4.0 * kDirectThreads * variant.samples * planner.bytes();
    work.serial_cycles = 1000;
    planner.offer(plan, planner.resident_blocks(plan, 40), work);
  }
}

void plan_transpose_staged(Planner& planner) {
  const Job& job = planner.job;
  const int width = planner.tiling.width;
  if (job.out.stride != 1 || !fits_shared(planner, job.k)) return;
  for (const Variant variant : kTransposeStaged) {
    if (variant.items > 1 && width < kWarp * variant.items) continue;
    const int most_threads = transpose_threads(variant, planner.bytes());
    for (const int threads : {most_threads / 4, most_threads / 2, most_threads}) {
      Plan plan{Kernel::kStaged, variant, threads};
      plan.lanes = variant.items == 1 ? width : round_up(ceil_div(width, variant.items), kWarp);
      plan.band_pitch = planner.tiling.height(0) + kWarp * (variant.items - 1);
      plan.staged_rows = variant.items == 1 ? job.k : job.c * plan.band_pitch;
      plan.chunk_words = variant.items == 1 ? ceil_div(threads, job.k) : 1;
      const int64_t bytes = round_up(plan.staged_rows * variant.samples * planner.bytes(), 16) +
                            4 * plan.chunk_words * (plan.staged_rows + kTilesPerSignWord * job.c);
      if (!fits_shared(planner, bytes)) continue;
      plan.shared_bytes = static_cast<int>(bytes);
      planner.cover_tiles(plan, 1);
      offer_splits(planner, plan, 65536 / most_threads, plan.tiles, 1, false, [&](const Plan& split) {
        const double visits = column_visits(job, split) * plan.lanes * variant.items / width;
        Work work;
        work.cache_bytes = planner.long_bytes() + planner.short_bytes() * static_cast<double>(split.splits);
        work.instructions = visits * (30.0 / variant.items + 4 * variant.samples +
                                      job.c * (4 + 12.0 / variant.items + 2 * variant.samples));
        work.shared_cycles = visits * job.c * (4 + std::max(4, variant.samples * planner.bytes())) / 128;
        work.bytes_in_flight = 64.0 * threads;
        work.serial_cycles = 3000;
        return work;
      });
    }
  }
}

void plan_transpose_spread(Planner& planner) {
  const Job& job = planner.job;
  if (job.c > 1 || job.out.stride != 1) return;
  for (const Variant variant : kTransposeSpread) {
    if (variant.samples >= 2 * job.samples || job.k < 2 * kWarp * variant.items) continue;
    Plan plan{Kernel::kSpread, variant, kDirectThreads};
    plan.parts = static_cast<int>(ceil_div(int64_t{job.k}, kWarp * variant.items));
    plan.sample_blocks = ceil_div(job.samples, variant.samples);
    const int64_t threads = plan.parts * plan.sample_blocks * job.groups * kWarp;
    int64_t offered = 0;
    for (const int tiles : {32, 16, 8, 4, 2}) {
      planner.cover_tiles(plan, tiles);
      Planner::split(plan, plan.tiles, ceil_div(plan.tiles, tiles), tiles);
      if (plan.splits == offered) continue;
      offered = plan.splits;
      plan.blocks = ceil_div(threads * plan.splits, kDirectThreads);
      Work work;
      work.cache_bytes = planner.long_bytes();
      work.bytes_in_flight = 256.0 * kDirectThreads;
      planner.offer(plan, planner.resident_blocks(plan, 80), work);
    }
  }
}

void plan_transpose_tables_staged(Planner& planner) {
  const Job& job = planner.job;
  if (job.out.stride != 1) return;
  for (const Variant variant : kTablesStaged) {
    const int64_t bytes = int64_t{job.k} * variant.samples * planner.bytes();
    if (!fits_shared(planner, bytes)) continue;
    const Plan plan{Kernel::kStaged, variant, kWideThreads, static_cast<int>(bytes)};
    offer_splits(planner, plan, kWideRegisters, job.d, kWideThreads, false, [&](const Plan& split) {
      const double visits = column_visits(job, split);
      Work work;
      work.cache_bytes = planner.long_bytes() + visits * job.c * kTableEntryBytes;
      work.instructions = visits * (4 * variant.samples + job.c * (14 + 2 * variant.samples));
      work.bytes_in_flight = 64.0 * kWideThreads;
      work.serial_cycles = 3000;
      return work;
    });
  }
}

void plan_scatter_direct(Planner& planner) {
  const Job& job = planner.job;
  Plan plan = direct_plan(job, Variant{1});
  plan.scratch_bytes = job.projected_elements() * int64_t{sizeof(double)};
  const double additions = planner.long_bytes() / planner.bytes() * job.c;
  Work work;
  work.cache_bytes = additions * 64;
  work.bytes_in_flight = 256.0 * kDirectThreads;
  planner.offer(plan, planner.resident_blocks(plan, 32), work);
}

void plan_scatter_staged(Planner& planner) {
  const Job& job = planner.job;
  for (const Variant variant : kScatterStaged) {
    const int row_bytes = variant.samples * sum_bytes(job.dtype);
    const int capacity = planner.device.shared_per_block / row_bytes;
    Plan plan{Kernel::kStaged, variant, kWideThreads};
    plan.parts = ceil_div(int64_t{job.k}, capacity);
    if (plan.parts > 8) continue;
    const int rows = ceil_div(job.k, plan.parts);
    // More copies than a block has columns to add would cost more to merge than they save.
    while (plan.replicas < 256 && 2 * plan.replicas * rows <= std::min<int64_t>(capacity, job.d / 4)) {
      plan.replicas *= 2;
    }
    plan.shared_bytes = rows * plan.replicas * row_bytes;
    offer_splits(planner, plan, kWideRegisters, job.d, kWideThreads, true, [&](const Plan& split) {
      const double visits = column_visits(job, split);
      Work work;
      work.cache_bytes = planner.long_bytes() * plan.parts + visits * job.c * kTableEntryBytes;
      work.shared_cycles = visits / plan.parts * job.c * variant.samples / 2.5;
      work.bytes_in_flight = 64.0 * kWideThreads;
      work.serial_cycles = 3000;
      return work;
    });
  }
}

}  // namespace sjlt::cuda
