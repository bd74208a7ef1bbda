// The launch plan of project_factored.cu.
#pragma once

#include <algorithm>
#include <optional>

#include "core/factored.h"
#include "cuda/plan/plans.h"

namespace sjlt::cuda {

constexpr int kFactoredThreads = 512;
constexpr int kMaxKeptFeatures = 128;
constexpr int kTokensPerStep = 4;

// Returns nothing where separate products would serve better, or the kernel cannot.
inline std::optional<Plan> plan_factored(const Job& job, const FactoredJob& factors,
                                         const Device& device) {
  constexpr int kMaxRows = kMaxKeptFeatures * kMaxKeptFeatures;
  constexpr int kMaxBands = 16;  // a block takes them in turn
  if (std::max(factors.left.kept, factors.right.kept) > kMaxKeptFeatures || job.k > kMaxRows ||
      job.c > kMaxBands || job.samples > INT32_MAX) {
    return std::nullopt;
  }
  Plan plan;
  plan.threads = kFactoredThreads;
  plan.tiles = ceil_div(job.d, job.k / job.c);
  // The sum of outer products, and the matrix's signs and shifts.
  plan.shared_bytes = static_cast<int>(
      4 * (kMaxRows + ceil_div(plan.tiles, kTilesPerSignWord) * job.k) + 2 * plan.tiles * job.c);
  if (plan.shared_bytes > device.shared_per_block) return std::nullopt;
  const int64_t wanted = std::max<int64_t>(1, device.multiprocessors / job.samples);
  plan.split_size = round_up(ceil_div(factors.tokens, wanted), kTokensPerStep);
  plan.splits = ceil_div(factors.tokens, plan.split_size);
  plan.sample_blocks = job.samples;
  plan.blocks = job.samples * plan.splits;
  plan.scratch_bytes = plan.splits > 1 ? 4 * plan.blocks * job.k : 0;
  return plan;
}

}  // namespace sjlt::cuda
