// The launch plan of gradients/factored.cu.
#pragma once

#include <algorithm>

#include "cuda/plan/plans.h"

namespace sjlt::cuda {

// What a thread of a kernel in gradients/ reads at once.
constexpr int kWordBytes = 16;
constexpr int kShortRowThreads = 128;

constexpr int kFactoredThreads = 512;
constexpr int kMaxKeptFeatures = 128;
constexpr int kMaxKeptCells = kMaxKeptFeatures * kMaxKeptFeatures;
constexpr int kTokensPerStep = 4;

struct FactoredPlan : Grid {
  int64_t tiles = 0;
  int64_t tokens_per_split = 0;
};

// For the sum of outer products, and the matrix's signs and shifts.
inline int64_t factored_shared_bytes(int64_t d, int64_t k, int64_t c) {
  const int64_t tiles = ceil_div(d, k / c);
  return 4 * (kMaxKeptCells + ceil_div(tiles, kTilesPerSignWord) * k) + 2 * tiles * c;
}

// False where separate products would serve better, or the kernel cannot.
inline bool suits_factored(int64_t left_kept, int64_t right_kept, int64_t k, int64_t c,
                           const Device& device) {
  constexpr int kMaxBands = 16;  // a block takes them in turn
  return std::max(left_kept, right_kept) <= kMaxKeptFeatures && k <= kMaxKeptCells &&
         c <= kMaxBands &&
         factored_shared_bytes(left_kept * right_kept, k, c) <= device.shared_per_block;
}

inline FactoredPlan plan_factored(const Job& job, int64_t tokens, const Device& device) {
  FactoredPlan plan;
  plan.threads = kFactoredThreads;
  plan.tiles = ceil_div(job.d, job.k / job.c);
  plan.shared_bytes = static_cast<int>(factored_shared_bytes(job.d, job.k, job.c));
  const int64_t wanted = std::max<int64_t>(1, device.num_sms / job.samples);
  plan.tokens_per_split = round_up(ceil_div(tokens, wanted), kTokensPerStep);
  plan.splits = ceil_div(tokens, plan.tokens_per_split);
  plan.sample_blocks = job.samples;
  plan.blocks = job.samples * plan.splits;
  plan.scratch_bytes = plan.splits > 1 ? 4 * plan.blocks * job.k : 0;
  return plan;
}

}  // namespace sjlt::cuda
