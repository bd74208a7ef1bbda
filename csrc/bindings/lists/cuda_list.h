// Projects a list of tensors on the GPU, in as few launches as their layouts allow.
#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "bindings/backends/cuda_backend.h"
#include "bindings/call.h"
#include "cuda/plan/list.h"

namespace sjlt::bindings {

class CudaList {
 public:
  // Unless the result must be `unrounded`, a launch that takes the whole list rounds it.
  CudaList(at::TensorList inputs, int64_t k, int64_t c, Matrix matrix, bool unrounded)
      : inputs_(inputs),
        samples_(inputs[0].size(0)),
        k_(k),
        c_(c),
        matrix_(matrix),
        unrounded_(unrounded) {
    for (const at::Tensor& input : inputs) width_ += input.numel() / samples_;
  }

  at::Tensor project(at::IntArrayRef offsets) {
    std::vector<TypedPiece> pieces;
    std::vector<const at::Tensor*> tensors;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const at::Tensor& input = inputs_[i];
      const auto offset = static_cast<uint64_t>(offsets[i]);
      const std::optional<View> view = view_as_rows(input);
      if (view && (view->stride == 1 || is_seeded())) {
        pieces.push_back({{*view, input.numel() / samples_, offset}, dtype_of(input)});
        tensors.push_back(&input);
      } else {
        add_view(input, offset);
      }
    }
    if (streams_well(pieces)) {
      stream(pieces);
    } else {
      const std::vector<bool> joined = worth_joining(pieces);
      for (size_t i = 0; i < pieces.size(); ++i)
        joined[i] ? add_view(*tensors[i], pieces[i].offset) : add(pieces[i]);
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

  bool is_seeded() const { return std::holds_alternative<Seed>(matrix_); }

  bool streams_well(const std::vector<TypedPiece>& pieces) const {
    if (!is_seeded() || pieces.empty()) return false;
    uint64_t end = pieces[0].offset;
    int64_t width = 0;
    for (const TypedPiece& piece : pieces) {
      if (piece.in.stride != 1 || piece.offset < end ||
          sum_bytes(piece.dtype) != sum_bytes(pieces[0].dtype))
        return false;
      end = piece.offset + piece.d;
      width += piece.d;
    }
    // The kernel walks through the gaps too.
    return end - pieces[0].offset <= 2 * static_cast<uint64_t>(width) &&
           cuda::suits_streamed_list(samples_, width, k_, c_, pieces[0].dtype,
                                     static_cast<int64_t>(pieces.size()));
  }

  void stream(const std::vector<TypedPiece>& pieces) {
    const DType dtype = pieces[0].dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    for (auto first = pieces.begin(); first != pieces.end();) {
      const std::vector<TypedPiece> own(
          first, first + std::min<int64_t>(pieces.end() - first, cuda::kMaxPieces));
      Seed seed = std::get<Seed>(matrix_);
      seed.offset = own[0].offset;
      const at::Tensor sums = empty_sums(dtype);
      const int64_t span = static_cast<int64_t>(own.back().offset - seed.offset) + own.back().d;
      CudaBackend::stream_list(job_into(sums, span, c_, dtype), own, seed);
      add_to_total(sums);
      first += static_cast<int64_t>(own.size());
    }
  }

  // Each piece costs about as much as `thin` more columns. Where that adds up, neighbours that are
  // thinner are copied into one.
  std::vector<bool> worth_joining(const std::vector<TypedPiece>& pieces) const {
    const int64_t thin = std::max<int64_t>(k_, 512);
    std::vector<bool> joined(pieces.size());
    int64_t width = 0;
    int64_t saved = 0;
    for (size_t i = 0; i < pieces.size(); ++i) {
      width += pieces[i].d;
      if (i == 0 || std::max(pieces[i - 1].d, pieces[i].d) >= thin ||
          pieces[i - 1].dtype != pieces[i].dtype)
        continue;
      joined[i - 1] = joined[i] = true;
      saved += thin;
    }
    return 2 * saved > width && !are_copied_anyway(pieces, width)
               ? joined
               : std::vector<bool>(pieces.size());
  }

  // Under tables with a large k, the kernel may copy them itself, by way of the cache.
  bool are_copied_anyway(const std::vector<TypedPiece>& pieces, int64_t width) const {
    const DType dtype = pieces[0].dtype;
    const auto is_alike = [&](const TypedPiece& piece) { return piece.dtype == dtype; };
    if (is_seeded() || pieces.size() > cuda::kMaxPieces ||
        !std::all_of(pieces.begin(), pieces.end(), is_alike))
      return false;
    Job job = job_into(empty_result(dtype, width), width, c_, dtype);
    job.in = pieces[0].in;
    return CudaBackend::copies_list(job, pieces.size());
  }

  void add(const TypedPiece& piece) {
    const DType dtype = piece.dtype;
    const bool dense = piece.in.stride == 1;
    const bool aligns = dense && is_seeded();
    auto& pieces =
        waiting_[{dtype, dense, aligns ? piece.in.sample_stride * element_bytes(dtype) % 16 : 0}];
    pieces.push_back({piece.in, piece.d, piece.offset});
    if (pieces.size() == cuda::kMaxPieces) launch(pieces, dtype);
  }

  void add_view(const at::Tensor& input, uint64_t offset) {
    Views& views = views_[dtype_of(input)];
    if ((views.width * samples_ + input.numel()) * input.element_size() >
            std::max(kCopiedBytes, 4 * samples_ * k_ * sum_bytes(dtype_of(input))) ||
        views.tensors.size() == cuda::kMaxPieces)
      launch(views);
    views.tensors.emplace_back(input, offset);
    views.width += input.numel() / samples_;
  }

  void launch(Views& views) {
    if (views.tensors.empty()) return;
    // Stores are quicker if each sample starts with a sector.
    const at::Tensor& first = views.tensors[0].first;
    const int64_t pitch = round_up(views.width, cuda::kSectorBytes / first.element_size());
    const at::Tensor flat = at::empty({samples_, pitch}, first.options());
    if (!join(views, flat)) copy(views, flat);
    std::vector<Piece> pieces;
    int64_t column = 0;
    for (const auto& [tensor, offset] : views.tensors) {
      const int64_t d = tensor.numel() / samples_;
      if (!pieces.empty() && pieces.back().offset + pieces.back().d == offset) {
        pieces.back().d += d;
      } else {
        pieces.push_back({from_column(flat, column), d, offset});
      }
      column += d;
    }
    launch(pieces, dtype_of(flat));
    views = {};
  }

  static View from_column(const at::Tensor& flat, int64_t column) {
    View view = view_of(flat);
    view.data = static_cast<char*>(view.data) + column * flat.element_size();
    return view;
  }

  // The quick way to copy many contiguous samples. Returns false, having done nothing, for others.
  bool join(const Views& views, const at::Tensor& flat) const {
    if (samples_ < cuda::kSamplesToJoin) return false;
    std::vector<Piece> pieces;
    uint64_t column = 0;
    for (const auto& [tensor, offset] : views.tensors) {
      const std::optional<View> rows = view_as_rows(tensor);
      if (!rows || rows->stride != 1) return false;
      pieces.push_back({*rows, tensor.numel() / samples_, column});
      column += pieces.back().d;
    }
    CudaBackend::join_pieces(pieces, flat);
    return true;
  }

  void copy(const Views& views, const at::Tensor& flat) const {
    std::vector<Copy> copies;
    int64_t column = 0;
    for (const auto& [tensor, offset] : views.tensors) {
      const int64_t d = tensor.numel() / samples_;
      const View target = from_column(flat, column);
      if (const auto matrices = view_as_matrices(tensor);
          matrices && copies_well(d / matrices->second, matrices->second, tensor.numel())) {
        const auto& [view, columns] = *matrices;
        copies.push_back({view,
                          {target.data, target.sample_stride, columns, 1},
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
      column += d;
    }
    CudaBackend::copy_matrices(copies, dtype_of(flat));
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
    int64_t d = 0;
    for (const Piece& piece : pieces) d += piece.d;
    const at::Tensor sums = empty_result(dtype, d);
    Job job = job_into(sums, d, c_, dtype);
    job.in = pieces[0].in;
    if (const auto* seed = std::get_if<Seed>(&matrix_)) {
      CudaBackend::project_list(job, pieces, *seed);
    } else if (!CudaBackend::project_list(job, pieces, std::get<Tables>(matrix_))) {
      return false;
    }
    add_to_total(sums);
    return true;
  }

  void launch_alone(const Piece& piece, DType dtype) {
    const at::Tensor sums = empty_result(dtype, piece.d);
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
    return at::empty({samples_, k_}, inputs_[0].options().dtype(
                                         dtype == DType::kFloat64 ? at::kDouble : at::kFloat));
  }
  // For a launch on d columns. Only tensors of one dtype share a launch.
  at::Tensor empty_result(DType dtype, int64_t d) const {
    if (unrounded_ || d < width_) return empty_sums(dtype);
    return at::empty({samples_, k_}, inputs_[0].options());
  }
  void add_to_total(const at::Tensor& sums) { total_ = total_.defined() ? total_.add(sums) : sums; }

  at::TensorList inputs_;
  int64_t samples_;
  int64_t k_;
  int64_t c_;
  Matrix matrix_;
  bool unrounded_;
  int64_t width_ = 0;  // of the whole list
  at::Tensor total_;
  std::map<Kind, std::vector<Piece>> waiting_;
  std::map<DType, Views> views_;
};

}  // namespace sjlt::bindings
