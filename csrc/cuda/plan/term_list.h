// The launch plan of gradients/term_list.cu.
#pragma once

#include <algorithm>
#include <vector>

#include "core/term_list.h"
#include "cuda/plan/plans.h"

namespace sjlt::cuda {

constexpr int kTermThreads = 128;
constexpr int kTermRows = 8;  // of a thread. They fill a word in 16 bits.

// Of a thread. They share the hashing.
SJLT_INLINE constexpr int term_samples(int sum_bytes) { return 16 / sum_bytes; }

// A thread takes one strip of a band's rows, one group of samples, and a split of the tiles.
struct TermsPlan {
  int64_t band_strips = 0;
  int64_t groups = 0;
  int64_t splits = 0;
  int64_t split_tiles = 0;
  int64_t scratch_bytes = 0;  // for the splits' sums, if there are several
};

inline TermsPlan plan_terms(const TermsJob& job, const std::vector<Term>& terms,
                            const Device& device) {
  constexpr int64_t kThreadsPerSm = 1024;  // twice what fits at once
  constexpr int64_t kMinSplitTiles = 8;
  int64_t tiles = 0;
  for (const Term& term : terms) tiles += job.tiling(term).cover(1).count;
  TermsPlan plan;
  plan.band_strips = ceil_div(ceil_div(int64_t{job.k}, job.c), kTermRows);
  plan.groups = ceil_div(job.samples, term_samples(sum_bytes(job.dtype)));
  const int64_t threads = plan.band_strips * job.c * plan.groups;
  const int64_t sum_size = job.samples * job.k * sum_bytes(job.dtype);
  const int64_t most_splits = std::min(tiles / kMinSplitTiles, kMaxPartialBytes / sum_size);
  const int64_t splits = clamp(kThreadsPerSm * int64_t{device.num_sms} / threads, 1,
                               std::max<int64_t>(1, most_splits));
  plan.split_tiles = ceil_div(tiles, splits);
  plan.splits = ceil_div(tiles, plan.split_tiles);
  plan.scratch_bytes = plan.splits > 1 ? plan.splits * sum_size : 0;
  return plan;
}

}  // namespace sjlt::cuda
