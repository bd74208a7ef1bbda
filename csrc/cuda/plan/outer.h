// The launch plan of gradients/outer.cu.
#pragma once

#include <algorithm>

#include "core/outer.h"
#include "cuda/plan/factored.h"

namespace sjlt::cuda {

constexpr int kMaxOuterThreads = 1024;

// Of a token's factors, for a group of samples: one for each feature, and then zeros.
SJLT_INLINE uint32_t token_words(const OuterJob& job) { return job.features() + 1; }

// A block takes one group of samples, a part of the strips and a split of the tiles.
struct OuterPlan {
  int64_t groups = 0;       // of as many samples as fill a word
  int64_t group_words = 0;  // of a group's factors
  int64_t band_strips = 0;  // a strip is the 32 rows of a band that a warp takes at once
  int64_t parts = 0;
  int64_t part_strips = 0;
  int64_t splits = 0;
  int64_t split_tiles = 0;
  int threads = 0;
  int shared_bytes = 0;  // 0 if blocks read the factors from global memory
  // The scratch space holds the factors and then, if there are several, the splits' sums.
  int64_t factor_bytes = 0;
  int64_t scratch_bytes = 0;
};

inline OuterPlan plan_outer(const OuterJob& job, const Device& device) {
  constexpr int64_t kBlocksPerSm = 16;  // so that the last to run leave little of the GPU idle
  const Tiling& tiling = job.tiling;
  OuterPlan plan;
  plan.groups = ceil_div(job.samples, kWordBytes / sum_bytes(job.dtype));
  plan.group_words = job.tokens * token_words(job);
  const int64_t group_bytes = plan.group_words * kWordBytes;
  const bool fits = group_bytes <= device.shared_per_block;
  // Few blocks fit beside large factors, so they need more threads.
  plan.threads = kMaxOuterThreads / 4;
  while (fits && plan.threads < kMaxOuterThreads &&
         device.shared_per_sm / group_bytes * plan.threads < device.threads_per_sm) {
    plan.threads *= 2;
  }

  plan.band_strips = ceil_div(int64_t{tiling.height(0)}, kWarp);
  const int64_t strips = plan.band_strips * tiling.c;
  const int warps = plan.threads / kWarp;
  const int64_t wanted_parts = ceil_div(kBlocksPerSm * device.num_sms, plan.groups);
  plan.part_strips = round_up(ceil_div(strips, wanted_parts), warps);
  plan.parts = ceil_div(strips, plan.part_strips);

  // Splits serve only to give each multiprocessor its threads.
  const int64_t tiles = tiling.cover(1).count;
  const int64_t sum_size = job.samples * tiling.k * sum_bytes(job.dtype);
  const int64_t wanted_splits =
      int64_t{device.num_sms} * device.threads_per_sm / (plan.groups * plan.parts * plan.threads);
  const int64_t splits = std::max<int64_t>(1, std::min(wanted_splits, kMaxPartialBytes / sum_size));
  plan.split_tiles = round_up(ceil_div(tiles, splits), kTilesPerSignWord);
  plan.splits = ceil_div(tiles, plan.split_tiles);

  // Staging pays if a block reads each word several times.
  const int64_t block_entries = plan.part_strips * kWarp * std::min(tiles, plan.split_tiles);
  if (fits && block_entries >= 2 * job.features())
    plan.shared_bytes = static_cast<int>(group_bytes);
  plan.factor_bytes = plan.groups * group_bytes;
  plan.scratch_bytes = plan.factor_bytes + (plan.splits > 1 ? plan.splits * sum_size : 0);
  return plan;
}

}  // namespace sjlt::cuda
