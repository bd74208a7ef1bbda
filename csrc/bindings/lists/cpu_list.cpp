// The CPU's kernel for sjlt::project_list. A call costs at least k for each sample, however few its
// columns, so neighbouring tensors share one.
#include "bindings/lists/cpu_list.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "bindings/backends/cpu_backend.h"
#include "bindings/call.h"

namespace sjlt::bindings {
namespace {

// A call's fixed cost is about that of this many times k columns.
constexpr int64_t kCallCost = 8;
// Copies wait for their call until they take this much, or as much as the sums.
constexpr size_t kMaxCopiedBytes = 16 << 20;

class ListProjection {
 public:
  ListProjection(at::TensorList inputs, int64_t k, int64_t c, const Seed& seed)
      : samples_(inputs[0].size(0)), k_(k), c_(c), seed_(seed), dtype_(dtype_of(inputs[0])) {
    for (const at::Tensor& input : inputs) {
      const DType own = dtype_of(input);
      if (own == dtype_ || dtype_ == DType::kFloat64) continue;
      dtype_ = own == DType::kFloat64 ? own : DType::kFloat32;
    }
  }

  void add(const at::Tensor& input, int64_t offset) {
    const int64_t d = c10::multiply_integers(input.sizes().slice(1));
    check_matrix_sizes(d, k_, c_, offset);
    if (!pieces_.empty()) {
      // A short gap is read as zeros. Unsigned, since a tensor may end at column 2⁶³.
      const uint64_t end = seed_.offset + pieces_.back().end;
      const auto begin = static_cast<uint64_t>(offset);
      if (begin < end || begin - end > static_cast<uint64_t>(kCallCost * k_)) flush();
    }
    const std::optional<View> view = view_as_rows(input);
    // The kernel for one tensor has quicker ways to read a strided one.
    if (view && view->stride != 1 && d >= kCallCost * k_ && dtype_of(input) == dtype_) {
      return run(*view, d, {seed_.value, seed_.stored, static_cast<uint64_t>(offset)}, {});
    }
    if (pieces_.empty()) seed_.offset = offset;
    const int64_t begin = offset - static_cast<int64_t>(seed_.offset);
    pieces_.push_back({view ? *view : copy_of(input, d), begin, begin + d, dtype_of(input)});
    if (copied_bytes_ >= std::max<size_t>(kMaxCopiedBytes, samples_ * k_ * sum_bytes(dtype_))) {
      flush();
    }
  }

  at::Tensor finish() {
    flush();
    return total_;
  }

 private:
  View copy_of(const at::Tensor& input, int64_t d) {
    copied_bytes_ += input.nbytes();
    return {view_of(copies_.emplace_back(input.contiguous())).data, 0, d, 1};
  }

  void flush() {
    if (!pieces_.empty()) run({nullptr, 0, 0, 1}, pieces_.back().end, seed_, pieces_);
    pieces_.clear();
    copies_.clear();
    copied_bytes_ = 0;
  }

  void run(const View& in, int64_t d, const Seed& seed, const std::vector<cpu::ListPiece>& pieces) {
    const at::ScalarType type = dtype_ == DType::kFloat64 ? at::kDouble : at::kFloat;
    const at::Tensor sums = at::empty({samples_, k_}, at::device(at::kCPU).dtype(type));
    Job job = job_into(sums, d, c_, dtype_);
    job.in = in;
    if (samples_ > 0) CpuBackend::project_list(job, pieces, seed);
    total_ = total_.defined() ? total_.add_(sums) : sums;
  }

  int64_t samples_;
  int64_t k_;
  int64_t c_;
  Seed seed_;    // from the first waiting piece on
  DType dtype_;  // that of the concatenation
  std::vector<cpu::ListPiece> pieces_;
  std::vector<at::Tensor> copies_;  // of waiting tensors that cannot be flattened as views
  size_t copied_bytes_ = 0;
  at::Tensor total_;
};

}  // namespace

at::Tensor project_list_on_cpu(at::TensorList inputs, at::IntArrayRef offsets, int64_t k, int64_t c,
                               const Seed& seed) {
  ListProjection projection(inputs, k, c, seed);
  for (size_t i = 0; i < inputs.size(); ++i) projection.add(inputs[i], offsets[i]);
  return projection.finish();
}

}  // namespace sjlt::bindings
