// Chooses a launch. Each kind of kernel offers candidates with an estimate of their work, a model
// turns that into time, and the quickest wins.
#pragma once

#include <algorithm>
#include <vector>

#include "core/interleaved.h"
#include "cuda/plan/costs.h"
#include "cuda/plan/plans.h"

namespace sjlt::cuda {

constexpr int kHopperFloat64Slowdown = 2;  // for which the costs were fitted

// costs.h explains the units.
struct Work {
  double ops = 0;
  double busy = 0;
  double wait = 0;
  double memory_bytes = 0;  // of the whole launch, with waste
};

// Data of this size stays in the L2 cache while other data streams past.
constexpr int64_t kCachedBytes = 12 << 20;

// Real-valued helpers for the estimates.
inline double ratio(double numerator, double denominator) { return numerator / denominator; }
inline double share(double part, double whole) { return std::min(1.0, part / whole); }
inline double rounds(double items, double per_round) { return std::ceil(items / per_round); }

template <class Plan>
struct Candidate {
  Plan plan;
  double cycles;
};
template <class Plan>
using Candidates = std::vector<Candidate<Plan>>;

// Under tables, a projection that sorts them repeats bit for bit, but takes more memory.
// kAlways stands for PyTorch's deterministic mode, in which cuBLAS may also refuse to run.
enum class Sorts : uint8_t { kIfQuicker, kAlways, kNever };

struct Planner {
  const Job& job;  // for a list, it has the strides of the first piece and the columns of all
  Tiling tiling;
  Device device;
  int pieces;
  Sorts sorts = Sorts::kIfQuicker;
  bool cublas_may_round = false;  // its sums of float16, if PyTorch is told to allow that
  bool may_use_cublas = true;
  bool cublas_keeps_sums = true;  // PyTorch can ask it for a 16-bit product in float32
  int float64_slowdown = kHopperFloat64Slowdown;  // beside float32
  int interleaved = 1;  // samples that `job` takes as one, while `tiling` is still that of each

  Planner(const Job& job, uint64_t offset, const Device& device, int pieces = 1)
      : job(job), tiling(job.d, job.k, job.c, offset), device(device), pieces(pieces) {}

  int width() const { return tiling.width * interleaved; }
  int tallest_band() const { return tiling.height(0) * interleaved; }
  int bytes() const { return element_bytes(job.dtype); }
  double long_bytes() const {
    return static_cast<double>(job.groups * job.samples * job.d) * bytes();
  }
  double short_bytes() const { return static_cast<double>(job.projected_elements()) * bytes(); }
  double table_bytes() const {
    return static_cast<double>(job.d) * job.c * (sizeof(int64_t) + sizeof(int8_t));
  }
  double memory_bytes_per_cycle() const {  // for each SM
    return cost::kMemoryEfficiency * 1e3 * device.memory_gb_per_second / device.clock_mhz /
           device.num_sms;
  }
  // To add one element: 16-bit types widen first, and doubles issue at half rate.
  int add_ops() const { return job.dtype == DType::kFloat32 ? 1 : 2; }

  // Whether so many samples per thread would mostly be padding.
  bool too_many(int samples) const { return samples >= 2 * job.samples; }
  // Whether neighbouring samples can move as aligned packs of 16 bytes.
  bool has_packs() const;
  // If the input's samples are interleaved, calls body with a planner that takes them as one.
  template <class Body>
  void as_interleaved(const Body& body) const {
    constexpr int64_t kMaxRows = 1 << 30;
    if (pieces > 1 || job.samples == 1 || job.in.sample_stride != 1 ||
        job.in.stride != job.samples || job.samples > kMaxRows / job.k)
      return;
    const Job joined = as_one_sample(job);
    Planner planner(joined, 0, device);
    planner.tiling = tiling;
    planner.interleaved = static_cast<int>(job.samples);
    body(planner);
  }
  // The blocks that fit on one SM, with so many registers for each thread.
  int resident_blocks(const Grid& grid, int registers) const;
  // Covers the input with tiles, from a multiple of `alignment` on, in steps of `step`.
  void cover_tiles(TiledGrid& grid, int alignment, int step = 1) const;

  // Calls visit(plan, split_size) for each worthwhile way to cut `size` tiles or columns into
  // multiples of `grain`: not at all, or so that `units` per split fill a GPU that holds `resident`
  // on each SM a whole number of times. It sets the splits, the scratch space, and a block for each
  // unit.
  template <class Plan, class Visit>
  void for_each_split(Plan plan, int64_t size, int64_t grain, int64_t units, int resident,
                      bool partial_sums, const Visit& visit) const {
    if (resident == 0) return;
    const int64_t split_bytes = partial_sums ? job.projected_elements() * sum_bytes(job.dtype) : 0;
    const int64_t most = std::max<int64_t>(1, partial_sums ? kMaxPartialBytes / split_bytes : size);
    int64_t previous = 0;
    for (const int64_t waves : {0, 1, 2, 4, 8}) {
      const int64_t wanted = clamp(waves * resident * device.num_sms / units, 1, most);
      const int64_t split_size = round_up(ceil_div(size, wanted), grain);
      plan.splits = ceil_div(size, split_size);
      plan.blocks = units * plan.splits;
      plan.scratch_bytes = plan.splits > 1 ? plan.splits * split_bytes : 0;
      if (plan.splits != previous) visit(plan, split_size);
      previous = plan.splits;
    }
  }

  double cycles(const Grid& grid, int resident, const Work& work) const;

  template <class Plan, class Kind>
  void offer(Candidates<Plan>& all, const Kind& plan, int resident, const Work& work) const {
    if (plan.blocks <= INT32_MAX) all.push_back({plan, cycles(plan, resident, work)});
  }
};

// Each adds every plan of one operation that is worth considering. All give the right result.
void add_candidates(const Planner& planner, Candidates<ProjectPlan>& all);
void add_candidates(const Planner& planner, Candidates<TransposePlan>& all);
void add_candidates(const Planner& planner, Candidates<ProjectTablesPlan>& all);
void add_candidates(const Planner& planner, Candidates<TransposeTablesPlan>& all);

void add_paired(const Planner& planner, Candidates<ProjectPlan>& all);
void add_paired(const Planner& planner, Candidates<TransposePlan>& all);
void add_sorted_staged(const Planner& planner, Candidates<ProjectTablesPlan>& all);
void add_sorted_gathers(const Planner& planner, Candidates<ProjectTablesPlan>& all);

// The quickest candidate. It depends only on the job's sizes, strides and alignment. Without one,
// it throws std::length_error.
template <class Plan>
Plan choose_plan(const Planner& planner);

// For tests and tuning: take this candidate, modulo their number, or the quickest if negative.
void force_plan(int index);

}  // namespace sjlt::cuda
