#include <algorithm>
#include <atomic>
#include <map>
#include <stdexcept>

#include "cuda/planner.h"

namespace sjlt::cuda {
namespace {

std::atomic<int> forced_index{-1};

// Searching takes longer than a small call does. A model has some hundreds of shapes at most.
constexpr size_t kRememberedPlans = 2048;

using PlanKey = std::array<int64_t, 15>;

PlanKey key_of(Operation operation, const Job& job, uint64_t offset, const Device& device,
               int forced) {
  return {forced,
          job.d,
          job.samples,
          job.groups,
          job.k,
          job.c,
          static_cast<int64_t>(offset),
          static_cast<int64_t>(operation),
          static_cast<int64_t>(job.dtype),
          job.in.stride,
          job.in.sample_stride,
          job.in.group_stride,
          job.out.stride,
          static_cast<int64_t>(reinterpret_cast<uintptr_t>(job.in.data) % 16),
          int64_t{device.multiprocessors} << 32 | device.shared_per_block};
}

}  // namespace

std::vector<Plan> candidate_plans(Operation operation, const Job& job, uint64_t offset,
                                  const Device& device) {
  Planner planner{job, {job.d, job.k, job.c, offset}, device, {}};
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

Plan choose_plan(Operation operation, const Job& job, uint64_t offset, const Device& device) {
  const int forced = forced_index;
  thread_local std::map<PlanKey, Plan> remembered;
  const PlanKey key = key_of(operation, job, offset, device, forced);
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kRememberedPlans) remembered.clear();
  const std::vector<Plan> plans = candidate_plans(operation, job, offset, device);
  if (forced >= 0) return remembered[key] = plans[forced % plans.size()];
  return remembered[key] =
             *std::min_element(plans.begin(), plans.end(),
                               [](const Plan& a, const Plan& b) { return a.cost < b.cost; });
}

void force_plan(int index) { forced_index = index; }

}  // namespace sjlt::cuda
