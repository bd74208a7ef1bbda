#include "bindings/gradients/sketch_sum.h"

#include <ATen/ops/zeros.h>

#include "bindings/gradients/common.h"
#include "bindings/operators/operators.h"

namespace sjlt::bindings {
namespace {

// Terms wait until they hold this share of a formed piece, or so many times the bytes of the sums.
constexpr int64_t kWaitingShare = 12;
constexpr int64_t kWaitingSums = 4;
constexpr int64_t kMinWaitingBytes = int64_t{1} << 23;
constexpr int64_t kMaxWaitingBytes = int64_t{1} << 30;

// A product is formed for at least so many samples at once, as they share the matrix's hashing.
constexpr int64_t kMinFormedSamples = 16;

// The ordinary operator reads a term more quickly, and only once for any c. But its result then
// takes three more passes to add, and on a GPU more launches.
bool is_quicker_in_place(const at::Tensor& values, const MatrixArguments& matrix) {
  constexpr double kLaunchBytes = 8e6;
  const bool is_cuda = values.is_cuda();
  const double full_band = is_cuda ? 64 : 32;  // a lower one is read in short runs
  const auto c = static_cast<double>(matrix.c);
  const auto k = static_cast<double>(matrix.k);
  const double reads = c * std::max(1.0, full_band * c / k) * (is_cuda ? 1.25 : 2);
  const double sum_bytes =
      static_cast<double>(values.size(0)) * k * sjlt::sum_bytes(dtype_of(values));
  return (reads - 1) * static_cast<double>(bytes_of(values)) <
         3 * sum_bytes + (is_cuda ? kLaunchBytes : 0);
}

// How many of a product's rows are formed at once.
int64_t formed_height(int64_t height, int64_t max_height) {
  const int64_t step = even_size(height, max_height);
  if (step > 128) return round_up(step, 128);  // whole tiles for the matrix product
  return step > 8 ? round_up(step, 8) : step;  // or at least aligned views
}

}  // namespace

void SketchSum::add(const at::Tensor& sketches, double factor) {
  const WithoutAutograd guard;
  TORCH_CHECK_VALUE(sketches.dim() == 2, "sketches must be (samples, k)");
  check_shape(sketches.size(0), sketches.size(1));
  add_sketches(sketches.detach(), 0, factor);
}

void SketchSum::add_projection(const MatrixArguments& matrix, const at::Tensor& values,
                               double factor) {
  const WithoutAutograd guard;
  add_values(checked_target(matrix, values, factor), values);
}

void SketchSum::add_outer(const MatrixArguments& matrix, const at::Tensor& rows,
                          const at::Tensor& columns, double factor,
                          const std::optional<std::pair<Side, Side>>& sides) {
  const WithoutAutograd guard;
  TORCH_CHECK_VALUE(rows.dim() == 3 && columns.dim() == 3 &&
                        rows.sizes().slice(0, 2) == columns.sizes().slice(0, 2),
                    "the factors must have the same samples and tokens");
  const Target target = checked_target(matrix, rows, factor);
  const Outer product = sides
                            ? Outer{finished(rows, sides->first), finished(columns, sides->second)}
                            : Outer{rows, columns};
  // Pieces may be as large as the factors, which the backward pass holds anyway.
  const int64_t factor_bytes = bytes_of(product.rows) + bytes_of(product.columns);
  add_product(target, product, std::max(max_bytes_, 2 * factor_bytes));
}

void SketchSum::add_convolved(const MatrixArguments& matrix, const Convolved& convolved,
                              double factor) {
  checked_target(matrix, convolved.x, factor);
  const auto add_part = [&](int64_t first_sample, const Outer& product) {
    add_product({matrix, first_sample, factor}, product, convolved.max_bytes);
  };
  const auto add_formed = [&](int64_t first_sample, const at::Tensor& values) {
    add_values({matrix, first_sample, factor}, values);
  };
  for_each_part(convolved, {add_part, add_formed});
}

void SketchSum::flush() {
  const WithoutAutograd guard;
  for (Total& total : totals_) add_waiting(total);
}

std::optional<at::Tensor> SketchSum::result() {
  flush();
  const WithoutAutograd guard;
  std::optional<at::Tensor> all;
  for (const Total& total : totals_)
    all = all ? all->add(total.sums.to(all->device())) : total.sums;
  return all;
}

void SketchSum::check_shape(int64_t samples, int64_t k) {
  TORCH_CHECK_VALUE(totals_.empty() || (samples == samples_ && k == k_), "the sum is for ",
                    samples_, " samples and k = ", k_, ", but the term for ", samples, " and ", k);
  samples_ = samples;
  k_ = k;
}

SketchSum::Target SketchSum::checked_target(const MatrixArguments& matrix, const at::Tensor& like,
                                            double factor) {
  TORCH_CHECK_VALUE(!matrix.tables && !matrix.seed_tensor, "the matrix must be seeded by a number");
  TORCH_CHECK_VALUE(like.dim() > 0 && like.size(0) > 0, "a term must have samples");
  check_matrix_sizes(1, matrix.k, matrix.c, matrix.offset);
  check_shape(like.size(0), matrix.k);
  return {matrix, 0, factor};
}

SketchSum::Total& SketchSum::total_for(const at::Tensor& term) {
  const at::ScalarType dtype = sum_type(term);
  for (Total& total : totals_) {
    if (total.device == term.device() && total.dtype == dtype) return total;
  }
  return totals_.emplace_back(Total{term.device(), dtype, {}, {}, {}, {}, 0});
}

at::Tensor SketchSum::sums_of(Total& total, int64_t first_sample, int64_t samples) const {
  if (!total.sums.defined())
    total.sums = at::zeros({samples_, k_}, at::device(total.device).dtype(total.dtype));
  return span_of(total.sums, 0, first_sample, samples);
}

void SketchSum::add_sketches(const at::Tensor& sketches, int64_t first_sample, double factor) {
  Total& total = total_for(sketches);
  const bool can_be_the_sums = sketches.size(0) == samples_ && sketches.is_contiguous() &&
                               sketches.scalar_type() == total.dtype;
  if (total.sums.defined() || !can_be_the_sums) {
    sums_of(total, first_sample, sketches.size(0)).add_(sketches, factor);
    return;
  }
  total.sums = factor == 1 ? sketches : sketches.mul_(factor);
}

void SketchSum::add_values(const Target& target, const at::Tensor& values) {
  const MatrixArguments& matrix = target.matrix;
  const int64_t samples = values.size(0);
  const int64_t d = values.numel() / samples;
  const std::optional<View> view = suits_kernels(values) ? view_as_rows(values) : std::nullopt;
  if (is_simple_ || !view || view->stride != 1 || !is_quicker_in_place(values, matrix)) {
    add_sketches(seeded_operator<false>().call(values.reshape({samples, d}), matrix.k, 1, matrix.c,
                                               matrix.seed, std::nullopt, matrix.offset, true),
                 target.first_sample, target.factor);
    return;
  }

  check_matrix_sizes(d, matrix.k, matrix.c, matrix.offset);
  Total& total = total_for(values);
  const bool can_wait = values.is_cuda() && samples == samples_;
  if (!can_wait || matrix.seed != total.matrix.seed || matrix.c != total.matrix.c)
    add_waiting(total);
  total.matrix = matrix;
  const double factor = target.factor / std::sqrt(static_cast<double>(matrix.c));
  total.terms.push_back({view->data, view->sample_stride, d, static_cast<uint64_t>(matrix.offset),
                         factor, dtype_of(values)});
  total.held.push_back(values);
  total.held_bytes += bytes_of(values);

  const int64_t sum_bytes = samples_ * k_ * sjlt::sum_bytes(dtype_of(values));
  const int64_t wanted_bytes = std::max(max_bytes_ / kWaitingShare, kWaitingSums * sum_bytes);
  const bool is_full = total.terms.size() == kMaxTerms ||
                       total.held_bytes >= clamp(wanted_bytes, kMinWaitingBytes, kMaxWaitingBytes);
  if (!can_wait || is_full) add_waiting(total, target.first_sample);
}

void SketchSum::add_product(const Target& target, const Outer& product, int64_t max_bytes) {
  const int64_t samples = product.rows.size(0);
  const int64_t height = product.rows.size(2);
  const int64_t width = product.columns.size(2);
  TORCH_CHECK_VALUE(height > 0 && width > 0, "a product must have entries");
  // Fewer samples at once cost no further pass over the sums, as fewer rows would.
  const int64_t max_lines = max_bytes / (width * product.columns.element_size());
  const int64_t sample_step = even_size(samples, std::max(kMinFormedSamples, max_lines / height));
  const int64_t row_step = formed_height(height, max_lines / sample_step);
  if (is_quicker_unformed(product, target.matrix, ceil_div(height, row_step))) {
    const at::Tensor sums = sums_of(total_for(product.rows), target.first_sample, samples);
    add_unformed(sums, target.matrix, product.rows, product.columns, target.factor);
    return;
  }
  for (int64_t first = 0; first < samples; first += sample_step) {
    const at::Tensor rows = span_of(product.rows, 0, first, sample_step);
    const at::Tensor columns = span_of(product.columns, 0, first, sample_step);
    Target own = target;
    own.first_sample += first;
    for (int64_t row = 0; row < height; row += row_step) {
      own.matrix.offset = target.matrix.offset + row * width;
      add_values(own,
                 Outer{span_of(rows, 2, row, row_step), columns, product.allows_tf32}.formed());
    }
  }
}

void SketchSum::add_waiting(Total& total, int64_t first_sample) {
  if (total.terms.empty()) return;
  const at::Tensor sums = sums_of(total, first_sample, total.held[0].size(0));
  const TermsJob job{sums.size(0), static_cast<int32_t>(k_), static_cast<int32_t>(total.matrix.c),
                     dtype_of(sums), sums.data_ptr()};
  const Seed seed{static_cast<uint64_t>(total.matrix.seed), nullptr, 0};
  with_backend(sums, [&](auto backend) { backend.add_terms(job, total.terms, seed); });
  total.terms.clear();
  total.held.clear();
  total.held_bytes = 0;
}

}  // namespace sjlt::bindings
