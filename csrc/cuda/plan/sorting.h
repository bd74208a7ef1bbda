// What the plans that sort the tables share: the sort of a tile, and rounds of tiles.
#pragma once

#include "cuda/plan/planner.h"

namespace sjlt::cuda {

constexpr int64_t kMaxRoundBytes = 64 << 20;  // of records and runs' sums

Sorting sorting_of(const Planner& planner, int64_t columns);

// The most columns that a tile can have, or 0.
int64_t widest_tile(const Planner& planner);

// Cuts the columns into even rounds, and returns their number. Each tile takes so many bytes for
// its sorted form, which stays smaller than the tables, and so many for sums.
int64_t lay_out_rounds(const Planner& planner, int64_t sorted_bytes, int64_t run_bytes,
                       SortedGrid& plan);

double sort_cycles(const Planner& planner, const SortedGrid& plan, int64_t count);

void reserve_partial_sums(const Planner& planner, int64_t count, SortedGrid& plan);

template <class Plan>
void offer_rounds(Plan plan, int64_t count, int64_t round_bytes, double cycles,
                  Candidates<ProjectTablesPlan>& all) {
  if (plan.blocks > INT32_MAX) return;
  plan.scratch_bytes = plan.partial_bytes + round_bytes;
  all.push_back({plan, static_cast<double>(count) * cycles});
}

// The expected largest of a warp's counts.
inline double longest_row(double mean) { return mean + 2.07 * std::sqrt(mean) + 0.5; }

}  // namespace sjlt::cuda
