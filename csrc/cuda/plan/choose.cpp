// Picks the quickest candidate, and remembers it for that shape.
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <map>
#include <stdexcept>

#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

std::atomic<int> forced_index{-1};

// Searching takes longer than a small call does. A model has some hundreds of shapes at most.
constexpr size_t kRememberedPlans = 2048;

using PlanKey = std::array<int64_t, 18>;

// A plan depends on the offset only through the input's tiles, counted from the start of their
// first sign word. So the chunks of a long stream share a few plans.
PlanKey key_of(const Planner& planner, int forced) {
  const Job& job = planner.job;
  const TileRange tiles = planner.tiling.cover(kTilesPerSignWord);
  return {job.d,
          job.samples,
          job.groups,
          job.k,
          job.c,
          static_cast<int64_t>(planner.tiling.tile_of(0) - tiles.first),
          tiles.count,
          planner.pieces << 1 | (planner.cublas_may_round ? 1 : 0),
          planner.float64_slowdown << 1 | (planner.may_use_cublas ? 1 : 0),
          static_cast<int64_t>(job.dtype) << 1 | (job.widens() ? 1 : 0),
          job.in.stride,
          job.in.sample_stride,
          job.in.group_stride,
          job.out.stride,
          static_cast<int64_t>(reinterpret_cast<uintptr_t>(job.in.data) % 16),
          int64_t{planner.device.num_sms} << 32 | planner.device.shared_per_block,
          int64_t{planner.device.memory_gb_per_second} << 8 | static_cast<int>(planner.sorts),
          forced};
}

template <class Plan>
Plan pick(const Planner& planner, int forced) {
  Candidates<Plan> all;
  add_candidates(planner, all);
  if (all.empty()) throw std::length_error("sjlt: the tensor is too large for one launch");
  const auto quicker = [](const auto& a, const auto& b) { return a.cycles < b.cycles; };
  const Candidate<Plan>& chosen =
      forced >= 0 ? all[forced % all.size()] : *std::min_element(all.begin(), all.end(), quicker);
  static const bool prints = std::getenv("SJLT_PRINT_PLANS") != nullptr;
  if (prints) {
    const Job& job = planner.job;
    const Grid& grid = grid_of(chosen.plan);
    std::cerr << "sjlt: for " << job.groups * job.samples << " samples, d = " << job.d
              << ", k = " << job.k << " and c = " << job.c << ", the "
              << std::visit([](const auto& plan) { return plan.kName; }, chosen.plan)
              << " kernel runs " << grid.blocks << " blocks of " << grid.threads << " threads in "
              << grid.splits << " splits, for about " << chosen.cycles / planner.device.clock_mhz
              << " microseconds\n";
  }
  return chosen.plan;
}

void skip_tiles(TiledGrid& grid, uint64_t tiles) { grid.first_tile += tiles; }
void skip_tiles(Grid& /*grid*/, uint64_t /*tiles*/) {}

}  // namespace

template <class Plan>
Plan choose_plan(const Planner& planner) {
  thread_local std::map<PlanKey, Plan> remembered;
  const int forced = forced_index;
  const uint64_t word_start = planner.tiling.cover(kTilesPerSignWord).first;
  const PlanKey key = key_of(planner, forced);
  auto found = remembered.find(key);
  if (found == remembered.end()) {
    if (remembered.size() == kRememberedPlans) remembered.clear();
    Planner near = planner;
    near.tiling.offset -= word_start * near.tiling.width;
    found = remembered.emplace(key, pick<Plan>(near, forced)).first;
  }
  Plan plan = found->second;
  std::visit([&](auto& grid) { skip_tiles(grid, word_start); }, plan);
  return plan;
}

template ProjectPlan choose_plan(const Planner&);
template TransposePlan choose_plan(const Planner&);
template ProjectTablesPlan choose_plan(const Planner&);
template TransposeTablesPlan choose_plan(const Planner&);

void force_plan(int index) { forced_index = index; }

}  // namespace sjlt::cuda
