// Copies rows of a matrix so that they lie side by side.
#pragma once

#include <cstdint>

namespace sjlt::cpu {

template <int kRows, class T>
void interleave(T* __restrict target, const T* __restrict source, int64_t pitch, int64_t rows,
                int64_t columns) {
  // There are too many rows for the hardware to follow, so this asks for their next columns.
  for (int64_t column = columns; column < 2 * columns; column += 64 / sizeof(T)) {
    for (int row = 0; row < kRows; ++row) __builtin_prefetch(source + row * pitch + column, 0, 2);
  }
  for (int64_t column = 0; column < columns; ++column, target += rows) {
    for (int row = 0; row < kRows; ++row) target[row] = source[row * pitch + column];
  }
}

// target[column * rows + row] = source[row * pitch + column]
template <class T>
void transpose_into(T* target, const T* source, int64_t pitch, int64_t rows, int64_t columns) {
  constexpr int kRows = 8;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) {
    interleave<kRows>(target + row, source + row * pitch, pitch, rows, columns);
  }
  for (; row < rows; ++row) interleave<1>(target + row, source + row * pitch, pitch, rows, columns);
}

}  // namespace sjlt::cpu
