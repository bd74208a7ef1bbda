#include <algorithm>
#include <atomic>
#include <map>
#include <stdexcept>

#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

std::atomic<int> forced_index{-1};

// Searching takes longer than a small call does. A model has some hundreds of shapes at most.
constexpr size_t kRememberedPlans = 2048;

using PlanKey = std::array<int64_t, 17>;

// A plan depends on the offset only through the input's tiles, counted from the start of their
// first sign word. So the chunks of a long stream share a few plans.
PlanKey key_of(Operation operation, const Job& job, const Tiling& tiling, const Device& device,
               int pieces, int forced) {
  const TileRange tiles = tiling.cover(kTilesPerSignWord);
  return {job.d,
          job.samples,
          job.groups,
          job.k,
          job.c,
          static_cast<int64_t>(tiling.tile_of(0) - tiles.first),
          tiles.count,
          pieces,
          static_cast<int64_t>(operation),
          static_cast<int64_t>(job.dtype),
          job.in.stride,
          job.in.sample_stride,
          job.in.group_stride,
          job.out.stride,
          static_cast<int64_t>(reinterpret_cast<uintptr_t>(job.in.data) % 16),
          int64_t{device.multiprocessors} << 32 | device.shared_per_block,
          forced};
}

Plan pick(const std::vector<Plan>& plans, int forced) {
  if (forced >= 0) return plans[forced % plans.size()];
  return *std::min_element(plans.begin(), plans.end(),
                           [](const Plan& a, const Plan& b) { return a.cost < b.cost; });
}

}  // namespace

std::vector<Plan> candidate_plans(Operation operation, const Job& job, uint64_t offset,
                                  const Device& device, int pieces) {
  Planner planner{job, {job.d, job.k, job.c, offset}, device, pieces, {}};
  switch (operation) {
    case Operation::kProject:
      plan_project_direct(planner);
      plan_project_staged(planner);
      break;
    case Operation::kTranspose:
      plan_transpose_direct(planner, false);
      plan_transpose_staged(planner);
      plan_transpose_spread(planner);
      break;
    case Operation::kProjectTables:
      plan_scatter_direct(planner);
      plan_tables_staged(planner, false);
      break;
    case Operation::kTransposeTables:
      plan_transpose_direct(planner, true);
      plan_tables_staged(planner, true);
      break;
  }
  if (planner.plans.empty())
    throw std::length_error("sjlt: the tensor is too large for one launch");
  return std::move(planner.plans);
}

Plan choose_plan(Operation operation, const Job& job, uint64_t offset, const Device& device,
                 int pieces) {
  thread_local std::map<PlanKey, Plan> remembered;
  const int forced = forced_index;
  const Tiling tiling(job.d, job.k, job.c, offset);
  const uint64_t word_start = tiling.cover(kTilesPerSignWord).first;
  const PlanKey key = key_of(operation, job, tiling, device, pieces, forced);
  auto found = remembered.find(key);
  if (found == remembered.end()) {
    if (remembered.size() == kRememberedPlans) remembered.clear();
    const uint64_t near_offset = offset - word_start * tiling.width;
    const std::vector<Plan> plans = candidate_plans(operation, job, near_offset, device, pieces);
    found = remembered.emplace(key, pick(plans, forced)).first;
  }
  Plan plan = found->second;
  plan.first_tile += word_start;
  return plan;
}

void force_plan(int index) { forced_index = index; }

}  // namespace sjlt::cuda
