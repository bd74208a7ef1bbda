// Plans for the kernels in which a thread owns columns: transposes and scatters.
#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

constexpr int kTableEntryBytes = sizeof(int64_t) + sizeof(int8_t);
constexpr int kDirectRegisters = 40;
constexpr int kSpreadRegisters = 80;
// Each part of a staged scatter reads the whole input. Past this many, global atomics win.
constexpr int kMaxScatterParts = 8;
constexpr int kMaxReplicas = 256;
// A table may send every column to one row, and a float that has grown large drops small terms.
constexpr int64_t kTermsPerFlush = 1 << 16;

double table_bytes(const Job& job) { return static_cast<double>(job.d) * job.c * kTableEntryBytes; }
double store_cycles(const Planner& planner) { return 1.4 * planner.bytes(); }

// One thread for each column of each `variant.samples` samples.
Plan direct_plan(const Job& job, Variant variant) {
  Plan plan{Kernel::kDirect, variant, kDirectThreads};
  const int64_t sample_threads = ceil_div(job.samples, variant.samples);
  if (job.out.stride > 1) plan.lanes = static_cast<int>(std::min<int64_t>(sample_threads, kWarp));
  plan.sample_blocks = ceil_div(sample_threads, plan.lanes);
  plan.blocks = ceil_div(job.groups * plan.sample_blocks * plan.lanes * job.d, kDirectThreads);
  return plan;
}

// Offers a staged plan with each worthwhile split of `size` tiles or columns.
void offer_staged(Planner& planner, Plan plan, int registers, int64_t size, int64_t grain,
                  bool partial_sums, Work (*work_of)(const Planner&, const Plan&)) {
  const int resident = planner.resident_blocks(plan, registers);
  if (resident == 0 || planner.too_many(plan.variant.samples)) return;
  plan.sample_blocks = ceil_div(planner.job.samples, plan.variant.samples);
  const int64_t blocks = plan.parts * plan.sample_blocks * planner.job.groups;
  planner.for_each_split(plan, size, grain, blocks, resident, partial_sums, [&](Plan split) {
    split.blocks = blocks * split.splits;
    if (partial_sums && split.splits == 1 && size > split.flush_columns) {
      split.scratch_bytes = planner.job.projected_elements() * sum_bytes(planner.job.dtype);
    }
    planner.offer(split, resident, work_of(planner, split));
  });
}

Work transpose_staged_work(const Planner& planner, const Plan& plan) {
  const Job& job = planner.job;
  const int samples = plan.variant.samples;
  const int columns = plan.variant.items;
  const int row_bytes = samples * planner.bytes();
  const auto tiles = static_cast<double>(plan.split_size);
  const double chunks = rounds(tiles, kTilesPerSignWord * plan.chunk_words);
  const double items = chunks * rounds(tiles / chunks * plan.lanes, plan.threads);
  const double rows =
      columns > 1 ? job.c * rounds(plan.band_pitch, plan.threads) : rounds(job.k, plan.threads);
  const double row_cycles = 1 + std::max(1, row_bytes / 4) * (row_bytes > 16 ? 1.9 : 1);
  const bool ragged = (job.d | planner.tiling.width) * planner.bytes() % 32 != 0;
  Work work;
  work.instructions = 130 + rows * (11 * chunks * plan.chunk_words + 39 * samples) +
                      items * (48 + samples * (3 + 6.4 * columns) +
                               job.c * (22 + columns * (5.6 + samples * planner.add_cost())));
  work.load_cycles = items * columns * ratio(plan.threads, kWarp) *
                     (0.67 * job.c * row_cycles + samples * store_cycles(planner));
  work.wait_cycles = 1200 + 820 * rows + 320 * chunks;
  work.memory_bytes =
      planner.short_bytes() +
      planner.long_bytes() * (1 + (ragged ? ratio(2.6, columns * planner.bytes()) : 0));
  return work;
}

Work spread_work(const Planner& planner, const Plan& plan) {
  const int rows = plan.variant.items;
  const int values = plan.variant.samples * rows;
  const auto tiles = static_cast<double>(std::min(plan.split_size, plan.tiles));
  const double wrapping = share(kWarp * rows, planner.job.k);
  Work work;
  work.instructions = 410 + 25 * rows + 6.4 * values + tiles * (26 + values * (3 + 12 * wrapping));
  work.load_cycles = ratio(kDirectThreads, kWarp) * tiles * values * store_cycles(planner);
  work.wait_cycles = 750;
  work.memory_bytes = planner.short_bytes() +
                      planner.long_bytes() * (1 + ratio(5, rows * planner.bytes()) + 0.003 * tiles);
  return work;
}

template <bool kTransposed>
Work tables_staged_work(const Planner& planner, const Plan& plan) {
  const Job& job = planner.job;
  const int samples = plan.variant.samples;
  const int columns = plan.variant.items;
  const double turns =
      rounds(static_cast<double>(std::min(plan.split_size, job.d)), kWideThreads * columns);
  const double entries = turns * columns * job.c;
  const double rows = rounds(ratio(job.k, plan.parts) * plan.replicas, kWideThreads);
  // A thread reads a column's entries one by one, and with too many columns they leave the cache.
  const double table_cycles = std::min(job.c, 16) * (int64_t{columns} * job.c > 8 ? 3.8 : 1.5);
  const double row_cycles = kTransposed ? 4.2 * std::max(1, samples * planner.bytes() / 4)
                                        : 2.7 * samples * sum_bytes(job.dtype) / plan.parts;
  Work work;
  work.instructions = 39 * rows * samples +
                      (kTransposed ? entries * (20 + 2 * samples) + 22 * turns * columns * samples
                                   : entries * (68 + 25 * samples));
  work.load_cycles = ratio(kWideThreads, kWarp) * entries * (table_cycles + row_cycles);
  work.wait_cycles = 1200 * (1 + turns);
  work.memory_bytes = planner.long_bytes() + planner.short_bytes() + table_bytes(job);
  return work;
}

}  // namespace

void plan_transpose_direct(Planner& planner, bool tables) {
  const Job& job = planner.job;
  for (const Variant variant : kTransposeDirect) {
    if (planner.too_many(variant.samples)) continue;
    const Plan plan = direct_plan(job, variant);
    Work work;
    work.instructions =
        140 + 38 * variant.samples + job.c * ((tables ? 15.0 : 112.0) + 14 * variant.samples);
    work.load_cycles = (tables ? 160.0 : 8.0) * variant.samples * job.c;
    work.wait_cycles = 900.0 * job.c;
    work.memory_bytes = planner.long_bytes();
    if (tables) work.memory_bytes += table_bytes(job) * static_cast<double>(plan.sample_blocks) / 2;
    planner.offer(plan, planner.resident_blocks(plan, kDirectRegisters), work);
  }
}

void plan_transpose_staged(Planner& planner) {
  const Job& job = planner.job;
  const int width = planner.tiling.width;
  if (job.out.stride != 1 || job.k > planner.device.shared_per_block) return;
  for (const Variant variant : kTransposeStaged) {
    const bool repeats = variant.items > 1;
    if (repeats && width < kWarp * variant.items) continue;
    const int most_threads = transpose_threads(variant, planner.bytes());
    for (const int threads : {most_threads / 4, most_threads / 2, most_threads}) {
      Plan plan{Kernel::kStaged, variant, threads};
      plan.lanes = repeats ? round_up(ceil_div(width, variant.items), kWarp) : width;
      plan.band_pitch = planner.tiling.height(0) + kWarp * (variant.items - 1);
      plan.staged_rows = repeats ? job.c * plan.band_pitch : job.k;
      plan.chunk_words = repeats ? 1 : ceil_div(threads, job.k);
      plan.shared_bytes = round_up(plan.staged_rows * variant.samples * planner.bytes(), 16) +
                          4 * plan.chunk_words * (plan.staged_rows + kTilesPerSignWord * job.c);
      planner.cover_tiles(plan, 1);
      offer_staged(planner, plan, 65536 / most_threads, plan.tiles, 1, false,
                   transpose_staged_work);
    }
  }
}

void plan_transpose_spread(Planner& planner) {
  const Job& job = planner.job;
  if (job.c > 1 || job.out.stride != 1) return;
  for (const Variant variant : kTransposeSpread) {
    if (planner.too_many(variant.samples) || job.k < 2 * kWarp * variant.items) continue;
    Plan plan{Kernel::kSpread, variant, kDirectThreads};
    plan.parts = static_cast<int>(ceil_div(int64_t{job.k}, int64_t{kWarp} * variant.items));
    plan.sample_blocks = ceil_div(job.samples, variant.samples);
    const int64_t threads = plan.parts * plan.sample_blocks * job.groups * kWarp;
    for (int tiles = 2; tiles <= kTilesPerSignWord; tiles *= 2) {
      planner.cover_tiles(plan, tiles);
      plan.split_size = tiles;
      plan.splits = ceil_div(plan.tiles, tiles);
      plan.blocks = ceil_div(threads * plan.splits, kDirectThreads);
      planner.offer(plan, planner.resident_blocks(plan, kSpreadRegisters),
                    spread_work(planner, plan));
      if (plan.splits == 1) break;
    }
  }
}

void plan_scatter_direct(Planner& planner) {
  const Job& job = planner.job;
  Plan plan = direct_plan(job, Variant{1});
  plan.scratch_bytes = job.projected_elements() * int64_t{sizeof(double)};
  // Atomics on few addresses queue up.
  const double contention = 1 + ratio(1024, job.k);
  const Work work{200, 3.3 * kDirectThreads * job.c * contention, 900,
                  planner.long_bytes() + table_bytes(job)};
  planner.offer(plan, planner.resident_blocks(plan, kDirectRegisters), work);
}

void plan_tables_staged(Planner& planner, bool transposed) {
  const Job& job = planner.job;
  if (transposed && job.out.stride != 1) return;
  for (const Variant variant : kTablesStaged) {
    const int row_bytes = variant.samples * (transposed ? planner.bytes() : sum_bytes(job.dtype));
    const int64_t capacity = planner.device.shared_per_block / row_bytes;
    Plan plan{Kernel::kStaged, variant, kWideThreads};
    plan.parts = static_cast<int>(ceil_div(int64_t{job.k}, capacity));
    if (plan.parts > (transposed ? 1 : kMaxScatterParts)) continue;
    const int rows = ceil_div(job.k, plan.parts);
    // More sums than there are columns to add would cost more to merge than they save.
    const int64_t cells = transposed ? 0 : std::min(capacity, job.d / 4);
    while (plan.replicas < kMaxReplicas && int64_t{2} * plan.replicas * rows <= cells)
      plan.replicas *= 2;
    plan.shared_bytes = rows * plan.replicas * row_bytes;
    // A flush costs about as much as k columns do.
    plan.flush_columns = std::max(kTermsPerFlush * plan.replicas, int64_t{2} * job.k);
    offer_staged(planner, plan, 65536 / kWideThreads, job.d, kWideThreads, !transposed,
                 transposed ? tables_staged_work<true> : tables_staged_work<false>);
  }
}

}  // namespace sjlt::cuda
