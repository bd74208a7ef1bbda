// Cuts a job into tasks for the threads, and collects the sums of a projection.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/kernels.h"

namespace sjlt::cpu {

struct Task {
  int64_t group;
  int64_t sample;
  int64_t samples;
  int64_t split;
  int64_t begin;  // tiles for the seeded matrix, columns for tables
  int64_t end;
  int32_t first_row;
  int32_t rows;
};

struct Tasks {
  const Job& job;
  int64_t block;  // samples per task
  int64_t size;   // tiles or columns
  int64_t split_size = size;
  int64_t part_rows = job.k;

  int64_t blocks() const { return ceil_div(job.samples, block); }
  int64_t splits() const { return ceil_div(size, split_size); }
  int64_t parts() const { return ceil_div(job.k, part_rows); }
  int64_t count() const { return job.groups * blocks() * splits() * parts(); }

  // How many tasks the job is worth: enough for any machine, unless that would make them tiny.
  int64_t wanted() const {
    return clamp(job.groups * job.samples * std::max<int64_t>(job.d, job.k) >> 16, 1, 64);
  }

  // Splits the long axis. This fixes the order of additions, so it must not depend on the threads.
  void split(int64_t most, int64_t grain) {
    const int64_t splits = clamp(wanted() / count(), 1, std::max<int64_t>(most, 1));
    split_size = round_up(ceil_div(size, splits), grain);
  }

  // The most splits whose partial sums stay small, beside both the input and the fixed limit.
  int64_t most_partial_sums() const {
    const int bytes = sum_bytes(job.dtype);
    return std::min(kMaxPartialBytes / bytes / job.projected_elements(),
                    job.d * job.c / (int64_t{16} * job.k));
  }

  template <class Body>
  void run(const Threads& threads, const Body& body) const {
    threads.run(count(), [&](int64_t index) {
      const int64_t first_row = index % parts() * part_rows;
      const int64_t split = index / parts() % splits();
      const int64_t slice = index / parts() / splits();
      const int64_t sample = slice % blocks() * block;
      body(Task{slice / blocks(), sample, std::min(block, job.samples - sample), split,
                split * split_size, std::min(size, (split + 1) * split_size),
                static_cast<int32_t>(first_row),
                static_cast<int32_t>(std::min(part_rows, job.k - first_row))});
    });
  }
};

// A small matrix of sums, indexed by sample and position.
template <class S>
struct Panel {
  const S* data;
  int64_t samples;
  int64_t positions;
  int64_t sample_stride;
  int64_t stride;

  // Scales, rounds and writes the sums to `out`, which has the strides of `view`.
  template <class Out>
  void write(Out* out, const View& view, double scale) const {
    const auto factor = static_cast<Sum<Out>>(scale);
    const auto write_line = [factor](Out* target, const S* source, int64_t count, int64_t step) {
      for (int64_t i = 0; i < count; ++i) {
        target[i] = narrow<Out>(static_cast<Sum<Out>>(source[i * step]) * factor);
      }
    };
    if (view.stride == 1) {
      for (int64_t s = 0; s < samples; ++s) {
        write_line(out + view.index(0, s), data + s * sample_stride, positions, stride);
      }
    } else {
      for (int64_t p = 0; p < positions; ++p) {
        write_line(out + view.index(0, 0, p), data + p * stride, samples, sample_stride);
      }
    }
  }
};

// Takes a projection's sums: to the output if there is one split, and otherwise to partial sums
// that `finish` adds in a fixed order.
template <class T>
class Sink {
 public:
  Sink(const Job& job, int64_t splits)
      : job_(job),
        splits_(splits),
        partials_(splits > 1 ? new Sum<T>[splits * job.projected_elements()] : nullptr) {}

  template <class S>
  void store(const Task& task, const Panel<S>& sums) const {
    const int64_t index = job_.out.index(task.group, task.sample, task.first_row);
    if (splits_ == 1) return write_output(index, job_.out, sums);
    sums.write(partials_.get() + task.split * job_.projected_elements() + index, job_.out, 1);
  }

  void finish(const Threads& threads) const {
    if (splits_ == 1) return;
    constexpr int64_t kChunk = 4096;
    const int64_t outputs = job_.projected_elements();
    threads.run(ceil_div(outputs, kChunk), [&](int64_t chunk) {
      const int64_t count = std::min(kChunk, outputs - chunk * kChunk);
      Sum<T>* sums = partials_.get() + chunk * kChunk;
      for (int64_t split = 1; split < splits_; ++split) {
        for (int64_t i = 0; i < count; ++i) sums[i] += sums[split * outputs + i];
      }
      write_output(chunk * kChunk, View{nullptr, 0, 0, 1}, Panel<Sum<T>>{sums, 1, count, 0, 1});
    });
  }

 private:
  template <class S>
  void write_output(int64_t index, const View& view, const Panel<S>& sums) const {
    if (job_.unrounded) {
      sums.write(static_cast<Sum<T>*>(job_.out.data) + index, view, job_.scale());
    } else {
      sums.write(static_cast<T*>(job_.out.data) + index, view, job_.scale());
    }
  }

  const Job& job_;
  int64_t splits_;
  std::unique_ptr<Sum<T>[]> partials_;
};

}  // namespace sjlt::cpu
