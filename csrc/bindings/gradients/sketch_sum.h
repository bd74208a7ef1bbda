// The running sum of one layer's sketches, or of the whole model's.
#pragma once

#include "bindings/gradients/convolution.h"
#include "bindings/gradients/sides.h"
#include "core/term_list.h"

namespace sjlt::bindings {

// Each function adds a factor times a term, in place and in at least float32. All terms must have
// the same samples and k, and matrices must be seeded by a number.
//
// On a GPU, small terms wait, so that one pass over the sums adds many of them. Nothing may write
// to a term until `flush` or `result` has been called.
class SketchSum {
 public:
  // `max_bytes` is about the most of a gradient that is formed at once. With `is_simple`, each
  // formed term is projected by the ordinary operator, so that the result can check the other ways.
  SketchSum(int64_t max_bytes, bool is_simple) : max_bytes_(max_bytes), is_simple_(is_simple) {}

  // Takes (samples, k) sketches, and may keep them and write to them.
  void add(const at::Tensor& sketches, double factor);
  // The projection of (samples, ...) values, flattened.
  void add_projection(const MatrixArguments& matrix, const at::Tensor& values, double factor);
  // That of Σ_t rows[:, t] ⊗ columns[:, t]. Any sides are applied to the two factors first.
  void add_outer(const MatrixArguments& matrix, const at::Tensor& rows, const at::Tensor& columns,
                 double factor, const std::optional<std::pair<Side, Side>>& sides);
  void add_convolved(const MatrixArguments& matrix, const Convolved& convolved, double factor);

  // Adds the terms that wait.
  void flush();
  // (samples, k) on the first term's device, or nothing if there was no term. Later terms may
  // change it.
  std::optional<at::Tensor> result();

 private:
  // For one device and one dtype of sums.
  struct Total {
    at::Device device;
    at::ScalarType dtype;
    at::Tensor sums;  // undefined until something is added
    // The terms that wait share a matrix, but for its offset.
    MatrixArguments matrix;
    std::vector<Term> terms;
    std::vector<at::Tensor> held;
    int64_t held_bytes;
  };

  // Where a term goes, and how.
  struct Target {
    MatrixArguments matrix;
    int64_t first_sample;
    double factor;
  };

  void check_shape(int64_t samples, int64_t k);
  Target checked_target(const MatrixArguments& matrix, const at::Tensor& like, double factor);
  Total& total_for(const at::Tensor& term);
  at::Tensor sums_of(Total& total, int64_t first_sample, int64_t samples) const;

  void add_sketches(const at::Tensor& sketches, int64_t first_sample, double factor);
  void add_values(const Target& target, const at::Tensor& values);
  void add_product(const Target& target, const Outer& product, int64_t max_bytes);
  void add_waiting(Total& total, int64_t first_sample = 0);

  int64_t max_bytes_;
  bool is_simple_;
  int64_t samples_ = 0;
  int64_t k_ = 0;
  std::vector<Total> totals_;
};

}  // namespace sjlt::bindings
