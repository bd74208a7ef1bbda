// The launch plans of project_sparse.cu and sampled.cu.
#pragma once

#include <algorithm>

#include "core/sparse.h"
#include "cuda/plan.h"

namespace sjlt::cuda {

constexpr int kLineThreads = 256;
constexpr int kMaxLinesPerBlock = 32;

// A block keeps the sums of one part of the rows of some lines in shared memory.
struct LinePlan {
  int lines;
  int parts;
  int part_rows;  // a multiple of 4, and of kSegmentRows if there are several parts
  int64_t chunk_size;
  int64_t chunks;
  int64_t scratch_bytes;
};

inline LinePlan plan_lines(const SparseJob& job, const Device& device) {
  // The first lets eight blocks share a multiprocessor. The second needs no opting in.
  constexpr int kUsualBytes = 16 << 10;
  constexpr int kMaxBytes = 44 << 10;
  const Pattern& pattern = job.pattern;
  const int bytes = sum_bytes(job.dtype);
  LinePlan plan{};
  const int64_t k = job.k;
  const int64_t parts = ceil_div(k * bytes, kMaxBytes);
  plan.part_rows = static_cast<int>(round_up(ceil_div(k, parts), parts > 1 ? kSegmentRows : 4));
  plan.parts = static_cast<int>(ceil_div(k, plan.part_rows));
  const int64_t lines = std::min({int64_t{kUsualBytes / (plan.part_rows * bytes)},
                                  4 * kLineThreads / ceil_div(pattern.entries, pattern.lines),
                                  pattern.lines / (int64_t{8} * device.multiprocessors)});
  plan.lines = static_cast<int>(clamp(lines, 1, kMaxLinesPerBlock));
  plan.chunk_size = job.chunk_size();
  plan.chunks = pattern.entries / plan.chunk_size;
  plan.scratch_bytes = plan.chunks * plan.parts * plan.part_rows * bytes;
  return plan;
}

constexpr int kPanelThreads = 1024;

// How many rows of b a block of the sampled product keeps in shared memory, or 0 if the pattern is
// too sparse for that to pay.
inline int plan_panel(const SampledJob& job, const Device& device) {
  const Pattern& pattern = job.pattern;
  const int64_t row_bytes = round_up(job.inner * element_bytes(job.dtype), 16);
  const int64_t line_blocks = job.groups * ceil_div(pattern.lines, kPanelThreads);
  const int64_t widest = device.shared_per_block / row_bytes;
  if (widest == 0) return 0;
  const int64_t panels =
      std::max(ceil_div(pattern.length, widest), device.multiprocessors / line_blocks);
  const int64_t width = ceil_div(pattern.length, panels);
  // Each line must find a few entries in a panel, and each of its rows must serve a few lines.
  const double density = static_cast<double>(pattern.entries) / static_cast<double>(pattern.lines) /
                         static_cast<double>(pattern.length);
  const int64_t shorter_side = std::min({width, pattern.lines, int64_t{kPanelThreads}});
  return density * static_cast<double>(shorter_side) >= 3 ? static_cast<int>(width) : 0;
}

}  // namespace sjlt::cuda
