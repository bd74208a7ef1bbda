// Projects a list of tensors on the GPU, in as few launches as their layouts allow.
#pragma once

#include <ATen/ops/empty.h>

#include <map>

#include "bindings/call.h"
#include "bindings/cuda_backend.h"

namespace sjlt::bindings {

class CudaList {
 public:
  CudaList(const at::Tensor& first, int64_t k, int64_t c, Matrix matrix)
      : options_(first.options()), samples_(first.size(0)), k_(k), c_(c), matrix_(matrix) {}

  at::Tensor project(at::TensorList inputs, at::IntArrayRef offsets) {
    // Each piece costs about as much as so many more columns. If that adds up, thinner ones are
    // joined.
    const int64_t thin = std::max<int64_t>(k_, 512);
    int64_t width = 0;
    int64_t thin_count = 0;
    for (const at::Tensor& input : inputs) {
      width += input.numel() / samples_;
      thin_count += input.numel() / samples_ < thin ? 1 : 0;
    }
    const bool joins = thin_count > 1 && 2 * thin_count * thin > width;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor& input = inputs[i];
      const auto offset = static_cast<uint64_t>(offsets[i]);
      const std::optional<View> view = view_as_rows(input);
      const int64_t d = input.numel() / samples_;
      if (view && (view->stride == 1 || std::holds_alternative<Seed>(matrix_)) &&
          !(joins && d < thin)) {
        add({*view, d, offset}, dtype_of(input));
      } else {
        add_view(input, offset);
      }
    }
    for (auto& [kind, pieces] : waiting_) launch(pieces, std::get<DType>(kind));
    for (auto& [dtype, views] : views_) launch(views);
    return total_;
  }

 private:
  // Views that no kernel reads in place are copied, so many bytes at a time unless one is larger
  // or the sums, which each launch writes anew, are large too.
  static constexpr int64_t kCopiedBytes = 128 << 20;

  // Pieces share a launch if they have one dtype and, under a seed, their samples are aligned
  // alike.
  using Kind = std::tuple<DType, bool, int64_t>;

  struct Views {
    std::vector<std::pair<at::Tensor, uint64_t>> tensors;  // with their offsets
    int64_t width = 0;
  };

  void add(const Piece& piece, DType dtype) {
    const bool dense = piece.in.stride == 1;
    const bool aligns = dense && std::holds_alternative<Seed>(matrix_);
    auto& pieces =
        waiting_[{dtype, dense, aligns ? piece.in.sample_stride * element_bytes(dtype) % 16 : 0}];
    pieces.push_back(piece);
    if (pieces.size() == cuda::kMaxPieces) launch(pieces, dtype);
  }

  void add_view(const at::Tensor& input, uint64_t offset) {
    Views& views = views_[dtype_of(input)];
    if ((views.width * samples_ + input.numel()) * input.element_size() >
            std::max(kCopiedBytes, 4 * sum_bytes(dtype_of(input)) * samples_ * k_) ||
        views.tensors.size() == cuda::kMaxPieces)
      launch(views);
    views.tensors.emplace_back(input, offset);
    views.width += input.numel() / samples_;
  }

  void launch(Views& views) {
    if (views.tensors.empty()) return;
    const at::Tensor flat = at::empty({samples_, views.width}, views.tensors[0].first.options());
    std::vector<Copy> copies;
    std::vector<Piece> pieces;
    int64_t column = 0;
    for (const auto& [tensor, offset] : views.tensors) {
      const int64_t d = tensor.numel() / samples_;
      View target = view_of(flat);
      target.data = static_cast<char*>(target.data) + column * flat.element_size();
      if (const auto matrices = view_as_matrices(tensor);
          matrices && copies_well(d / matrices->second, matrices->second, tensor.numel())) {
        const auto& [view, columns] = *matrices;
        copies.push_back({view,
                          {target.data, views.width, columns, 1},
                          samples_,
                          d / columns,
                          columns,
                          columns});
      } else if (const auto rows = view_as_rows(tensor);
                 rows && copies_well(samples_, d, samples_ * d)) {
        copies.push_back({*rows, target, 1, samples_, d, d});
      } else {
        flat.narrow(1, column, d).view(tensor.sizes()).copy_(tensor);
      }
      if (!pieces.empty() && pieces.back().offset + pieces.back().d == offset) {
        pieces.back().d += d;
      } else {
        pieces.push_back({target, d, offset});
      }
      column += d;
    }
    CudaBackend::copy_matrices(copies, dtype_of(flat));
    launch(pieces, dtype_of(flat));
    views = {};
  }

  // The kernel moves squares, of which a thin matrix fills little.
  static bool copies_well(int64_t rows, int64_t columns, int64_t elements) {
    return std::min(rows, columns) >= 16 || elements <= 1 << 16;
  }

  void launch(std::vector<Piece>& pieces, DType dtype) {
    if (pieces.size() < 2 || !launch_together(pieces, dtype)) {
      for (const Piece& piece : pieces) launch_alone(piece, dtype);
    }
    pieces.clear();
  }

  bool launch_together(const std::vector<Piece>& pieces, DType dtype) {
    const at::Tensor sums = empty_sums(dtype);
    Job job = job_into(sums, 0, c_, dtype);
    job.in = pieces[0].in;
    for (const Piece& piece : pieces) job.d += piece.d;
    if (const auto* seed = std::get_if<Seed>(&matrix_)) {
      CudaBackend::project_list(job, pieces, *seed);
    } else if (!CudaBackend::project_list(job, pieces, std::get<Tables>(matrix_))) {
      return false;
    }
    add_to_total(sums);
    return true;
  }

  void launch_alone(const Piece& piece, DType dtype) {
    const at::Tensor sums = empty_sums(dtype);
    Job job = job_into(sums, piece.d, c_, dtype);
    job.in = piece.in;
    job.in_end = job.end_of_input(job.d);
    if (const auto* seed = std::get_if<Seed>(&matrix_)) {
      CudaBackend::run(job, Seed{seed->value, seed->stored, piece.offset}, false);
    } else {
      CudaBackend::run(
          job, std::get<Tables>(matrix_).from_column(static_cast<int64_t>(piece.offset)), false);
    }
    add_to_total(sums);
  }

  at::Tensor empty_sums(DType dtype) const {
    return at::empty({samples_, k_},
                     options_.dtype(dtype == DType::kFloat64 ? at::kDouble : at::kFloat));
  }
  void add_to_total(const at::Tensor& sums) { total_ = total_.defined() ? total_.add(sums) : sums; }

  at::TensorOptions options_;
  int64_t samples_;
  int64_t k_;
  int64_t c_;
  Matrix matrix_;
  at::Tensor total_;
  std::map<Kind, std::vector<Piece>> waiting_;
  std::map<DType, Views> views_;
};

}  // namespace sjlt::bindings
