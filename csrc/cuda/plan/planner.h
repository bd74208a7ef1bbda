// What the planners of the single kernels share: the problem, and a model of a launch's time.
//
// Each planner offers its candidates with an estimate of their work. The numbers in those estimates
// are instruction counts and latencies, fitted to the times that benchmarks/tune.py measures on an
// H100. They only rank plans: a wrong one costs time, never a wrong result.
#pragma once

#include <algorithm>

#include "cuda/plan/plans.h"

namespace sjlt::cuda {

struct Work {
  double instructions = 0;  // per thread
  double load_cycles = 0;   // per block, that the load/store unit is busy
  double wait_cycles = 0;   // per block, of latency that its own work does not hide
  double memory_bytes = 0;  // per launch, with waste
};

// Real-valued helpers for the estimates.
inline double ratio(double numerator, double denominator) { return numerator / denominator; }
inline double share(double part, double whole) { return std::min(1.0, part / whole); }
inline double rounds(double items, double per_round) { return std::ceil(items / per_round); }

struct Planner {
  Job job;
  Tiling tiling;
  Device device;
  int pieces;
  std::vector<Plan> plans;

  int bytes() const { return element_bytes(job.dtype); }
  double long_bytes() const {
    return static_cast<double>(job.groups * job.samples * job.d) * bytes();
  }
  double short_bytes() const { return static_cast<double>(job.projected_elements()) * bytes(); }
  // Instructions to add one element: 16-bit types widen first, and doubles issue at half rate.
  int add_cost() const { return job.dtype == DType::kFloat32 ? 1 : 2; }

  // Whether so many samples per thread would mostly be padding.
  bool too_many(int samples) const { return samples >= 2 * job.samples; }
  int resident_blocks(const Plan& plan, int registers) const;

  // Covers the input with tiles, starting at a multiple of `alignment`.
  void cover_tiles(Plan& plan, int alignment) const;

  // Calls visit(plan) for each worthwhile way to cut `size` tiles or columns into multiples of
  // `grain`: not at all, or so that `units` per split fill a GPU that holds `resident` on each
  // multiprocessor a whole number of times. It sets the plan's splits and scratch space.
  template <class Visit>
  void for_each_split(Plan plan, int64_t size, int64_t grain, int64_t units, int resident,
                      bool partial_sums, const Visit& visit) const {
    const int64_t split_bytes = partial_sums ? job.projected_elements() * sum_bytes(job.dtype) : 0;
    const int64_t most = std::max<int64_t>(1, partial_sums ? kMaxPartialBytes / split_bytes : size);
    int64_t previous = 0;
    for (const int64_t waves : {0, 1, 2, 4, 8}) {
      const int64_t wanted = clamp(waves * resident * device.multiprocessors / units, 1, most);
      plan.split_size = round_up(ceil_div(size, wanted), grain);
      plan.splits = ceil_div(size, plan.split_size);
      plan.scratch_bytes = plan.splits > 1 ? plan.splits * split_bytes : 0;
      if (plan.splits != previous) visit(plan);
      previous = plan.splits;
    }
  }

  // Adds a plan to the candidates, with its estimated cost.
  void offer(Plan plan, int resident, const Work& work);
};

void plan_project_direct(Planner& planner);
void plan_project_staged(Planner& planner);
void plan_transpose_direct(Planner& planner, bool tables);
void plan_transpose_staged(Planner& planner);
void plan_transpose_spread(Planner& planner);
void plan_scatter_direct(Planner& planner);
void plan_tables_staged(Planner& planner, bool transposed);

}  // namespace sjlt::cuda
