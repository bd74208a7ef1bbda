// What the planners of the single kernels share: the problem, and a model of a launch's time.
#pragma once

#include "cuda/plan.h"

namespace sjlt::cuda {

// What a whole launch asks of the hardware.
struct Work {
  double cache_bytes = 0;      // moved between L2 and the multiprocessors
  double instructions = 0;     // summed over threads
  double shared_cycles = 0;    // of the load/store units, summed over multiprocessors
  double bytes_in_flight = 0;  // loads that one block keeps outstanding
  double serial_cycles = 0;    // the part of a block's life that nothing in it overlaps
};

struct Planner {
  Job job;
  Tiling tiling;
  Device device;
  std::vector<Plan> plans;

  int bytes() const { return element_bytes(job.dtype); }
  double sample_count() const { return static_cast<double>(job.groups * job.samples); }
  double long_bytes() const { return sample_count() * static_cast<double>(job.d) * bytes(); }
  double short_bytes() const { return sample_count() * job.k * bytes(); }
  // The share of the bytes fetched from `view` that are wanted, for threads that walk along it.
  double sector_use(const View& view) const;
  // Whether neighbouring samples of the input can move as aligned packs of 16 bytes.
  bool packable() const;

  // Covers the input with whole multiples of `alignment` tiles.
  void cover_tiles(Plan& plan, int alignment) const;
  // Cuts `size` tiles or columns into at most `wanted` splits, each a multiple of `grain`.
  static void split(Plan& plan, int64_t size, int64_t wanted, int64_t grain);
  // The numbers of splits that fill the GPU a whole number of times, with `blocks` blocks each.
  std::vector<int64_t> split_choices(int64_t blocks, int resident, bool partial_sums) const;
  int64_t partial_bytes(int64_t splits) const;
  int resident_blocks(const Plan& plan, int registers) const;

  // Adds a plan to the candidates, with its estimated cost.
  void offer(Plan plan, int resident, const Work& work);
};

void plan_project_direct(Planner& planner);
void plan_project_staged(Planner& planner);
void plan_transpose_direct(Planner& planner, bool tables);
void plan_transpose_spread(Planner& planner);
void plan_transpose_staged(Planner& planner);
void plan_transpose_tables_staged(Planner& planner);
void plan_scatter_direct(Planner& planner);
void plan_scatter_staged(Planner& planner);

}  // namespace sjlt::cuda
