// The launch plans of the kernels in sparse/.
#pragma once

#include <optional>

#include "core/sparse.h"
#include "cuda/plan/plans.h"

namespace sjlt::cuda {

constexpr int kLineThreads = 256;
constexpr int kMaxLinesPerBlock = 32;
constexpr int kChunksPerBundle = 32;

// For a dense result: whether the kernel that owns whole lines is quicker than a scatter.
bool lines_beat_scatter(const SparseSizes& sizes);

// A block keeps the sums of one part of the rows of some lines in shared memory.
struct LinePlan {
  int lines;
  int parts;
  int part_rows;  // a multiple of 4, and of kSegmentRows if there are several parts
  int64_t chunk_size;
  int64_t chunks;
  int64_t scratch_bytes;
};

LinePlan plan_lines(const SparseJob& job, const Device& device);

constexpr int kPanelThreads = 1024;

// A block of the sampled product keeps `width` rows of b in shared memory, for `lines` rows of a.
struct PanelPlan {
  int width;
  int lines;
};

// Returns nothing if the pattern is too sparse for panels to pay.
std::optional<PanelPlan> plan_panels(const SampledJob& job, const Device& device);

}  // namespace sjlt::cuda
