// How the seeded kernels walk over samples.
#pragma once

#include "cpu/signed_add.h"
#include "cpu/tasks.h"

namespace sjlt::cpu {

// Samples that are neighbours in memory go side by side, one to a SIMD lane. Otherwise SIMD runs
// along the projected axis, and a task's samples take turns, sharing the hashing.
struct Layout {
  static constexpr int64_t kMaxLanes = 256;
  static constexpr int64_t kMaxTurns = 4;
  static constexpr int64_t kStagedLanes = 64;

  bool staged;  // the kernel copies the samples side by side, a few columns at a time
  bool across;
  int64_t block;

  explicit Layout(const Job& job, bool stage = false)
      : staged(stage),
        across(stage || (job.in.sample_stride == 1 && job.in.stride != 1 && job.samples > 1)),
        block(std::min(job.samples, !across ? kMaxTurns : (stage ? kStagedLanes : kMaxLanes))) {}

  int64_t lanes(const Task& task) const { return across ? task.samples : 1; }
  int64_t turns(const Task& task) const { return across ? 1 : task.samples; }

  template <class Isa, int kTurns = 1, class T, size_t kStretches>
  void add(Sum<T>* sums, const uint32_t* signs, const std::array<Stretch<T>, kStretches>& stretches,
           int64_t count, int64_t lanes, Prefetch<T>& prefetch, int64_t turn_stride = 0) const {
    using Add = SignedAdd<Isa, T, kStretches, kTurns>;
    if (kTurns == 1 && across) return Add::across(sums, signs, stretches, count, lanes, prefetch);
    Add::along(sums, signs, stretches, count, prefetch, turn_stride);
  }
};

// What a task of either seeded kernel works on.
struct SeededTask {
  const Job& job_;
  const SeededMatrix matrix_;
  const Layout layout_;
  const Task task_;
  const int64_t lanes_ = layout_.lanes(task_);
};

}  // namespace sjlt::cpu
