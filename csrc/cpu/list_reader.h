// Reads a list of tensors as if they were concatenated.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace sjlt::cpu {

template <class T>
class ListReader {
 public:
  // `slots` stretches can be in use at once.
  ListReader(const std::vector<ListPiece>& pieces, int slots)
      : pieces_(pieces), piece_(pieces.data()), buffer_(slots * kSlotColumns) {}

  // Up to `count` columns side by side, and `count` is lowered to their number. Long stretches are
  // read in place. Short ones are joined in the slot, since each stretch has a cost of its own.
  const T* read(int64_t sample, int64_t column, int64_t& count, int slot) {
    seek(column);
    const T* source = in_place(sample, column);
    if (source != nullptr && piece_->end - column >= std::min(count, kSlotColumns)) {
      count = std::min(count, piece_->end - column);
      return source;
    }
    count = std::min(count, kSlotColumns);
    T* target = &buffer_[slot * kSlotColumns];
    copy(sample, column, count, target);
    return target;
  }

  [[gnu::noinline]] void copy(int64_t sample, int64_t column, int64_t count, T* target) {
    for (const int64_t end = column + count; column < end; column += count, target += count) {
      seek(column);
      if (column >= piece_->end) {
        count = std::min(end, piece_[1].begin) - column;
        std::fill_n(target, count, T{});
        continue;
      }
      count = std::min(end, piece_->end) - column;
      if (const T* source = in_place(sample, column)) {
        std::copy_n(source, count, target);
      } else {
        convert(sample, column, count, target);
      }
    }
  }

  // Null unless the column is in the piece that was read last, and that needs no copy.
  const T* in_place(int64_t sample, int64_t column) const {
    const bool is_plain = piece_->dtype == kDType && piece_->in.stride == 1;
    if (!is_plain || column < piece_->begin || column >= piece_->end) return nullptr;
    return piece_->in.template at<T>(0, sample, column - piece_->begin);
  }

 private:
  static constexpr int64_t kSlotColumns = 1024;
  static constexpr DType kDType = std::is_same_v<T, double>  ? DType::kFloat64
                                  : std::is_same_v<T, float> ? DType::kFloat32
                                  : std::is_same_v<T, Half>  ? DType::kFloat16
                                                             : DType::kBFloat16;

  // Moves to the last piece that begins at or before the column.
  void seek(int64_t column) {
    if (column >= piece_->begin && column < piece_->end) return;
    if (column == piece_->end && column == piece_[1].begin) {
      ++piece_;
      return;
    }
    const auto has_begun = [column](const ListPiece& piece) { return piece.begin <= column; };
    piece_ = &*(std::partition_point(pieces_.begin(), pieces_.end(), has_begun) - 1);
  }

  void convert(int64_t sample, int64_t column, int64_t count, T* target) const {
    const View in = piece_->in;
    with_dtype(piece_->dtype, [&](auto element) {
      using Source = decltype(element);
      const Source* source = in.at<Source>(0, sample, column - piece_->begin);
      if constexpr (std::is_same_v<Source, T>) {
        for (int64_t i = 0; i < count; ++i) target[i] = source[i * in.stride];
      } else if constexpr (sizeof(Source) < sizeof(T)) {
        for (int64_t i = 0; i < count; ++i) target[i] = widen(source[i * in.stride]);
      }
    });
  }

  const std::vector<ListPiece>& pieces_;
  const ListPiece* piece_;
  std::vector<T> buffer_;
};

}  // namespace sjlt::cpu
