#include "cuda/plan/sparse.h"

#include <algorithm>

#include "cuda/plan/costs.h"

namespace sjlt::cuda {

bool lines_beat_scatter(const SparseSizes& sizes) {
  const int64_t passes = sizes.k / cost::sparse::kRowsPerPass - cost::sparse::kFreePasses;
  return sizes.terms() * static_cast<double>(passes) <= sizes.sums();
}

LinePlan plan_lines(const SparseJob& job, const Device& device) {
  // The first lets six blocks share an SM. The second needs no opting in.
  constexpr int kUsualBytes = 32 << 10;
  constexpr int kMaxBytes = 44 << 10;
  constexpr int64_t kEntriesPerThread = 4;
  constexpr int64_t kMinBlocksPerSm = 8;
  const Pattern& pattern = job.pattern;
  const int bytes = sum_bytes(job.dtype);
  LinePlan plan{};
  const int64_t k = job.k;
  const int64_t parts = ceil_div(k * bytes, kMaxBytes);
  plan.part_rows = static_cast<int>(round_up(ceil_div(k, parts), parts > 1 ? kSegmentRows : 4));
  plan.parts = static_cast<int>(ceil_div(k, plan.part_rows));
  const int64_t lines =
      std::min({int64_t{kUsualBytes / (plan.part_rows * bytes)},
                kEntriesPerThread * kLineThreads / ceil_div(pattern.entries, pattern.lines),
                pattern.lines / (kMinBlocksPerSm * device.num_sms)});
  plan.lines = static_cast<int>(clamp(lines, 1, kMaxLinesPerBlock));
  plan.chunk_size = job.chunk_size();
  plan.chunks = pattern.entries / plan.chunk_size;
  plan.scratch_bytes = plan.chunks * (int64_t{plan.parts} * plan.part_rows * bytes + 8);
  return plan;
}

std::optional<PanelPlan> plan_panels(const SampledJob& job, const Device& device) {
  const Pattern& pattern = job.pattern;
  const int64_t widest =
      device.shared_per_block / round_up(job.inner * element_bytes(job.dtype), 16);
  if (widest == 0) return std::nullopt;
  // Blocks are as large as they can be, unless that would leave SMs idle.
  const int64_t wanted = device.num_sms / job.groups;
  int64_t line_blocks = ceil_div(pattern.lines, kPanelThreads);
  const int64_t panels = std::max(ceil_div(pattern.length, widest), wanted / line_blocks);
  line_blocks = std::max(line_blocks, wanted / panels);
  const PanelPlan plan{static_cast<int>(ceil_div(pattern.length, panels)),
                       static_cast<int>(ceil_div(pattern.lines, line_blocks))};
  // Each line must find a few entries in a panel, and each of its rows must serve a few lines.
  const double density = static_cast<double>(pattern.entries) / static_cast<double>(pattern.lines) /
                         static_cast<double>(pattern.length);
  if (density * std::min(plan.width, plan.lines) < cost::sparse::kMinPanelUses) return std::nullopt;
  return plan;
}

}  // namespace sjlt::cuda
