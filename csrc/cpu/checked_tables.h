// Tables whose entries always name a real row.
#pragma once

#include <stdexcept>
#include <string>

#include "core/matrix.h"

namespace sjlt::cpu {

[[noreturn, gnu::noinline]] inline void refuse_row(int64_t row, int32_t k) {
  throw std::out_of_range("rand_indices must lie in [0, " + std::to_string(k) + "), but holds " +
                          std::to_string(row));
}

struct CheckedTables {
  Tables tables;
  int32_t k;

  Entry entry(int64_t column, int32_t slot) const {
    const Entry entry = tables.entry(column, slot);
    if (entry.row < 0 || entry.row >= k) refuse_row(entry.row, k);
    return entry;
  }
  template <class Take>
  void for_each_entry(int64_t column, Take&& take) const {
    for (int32_t slot = 0; slot < tables.c; ++slot) take(entry(column, slot));
  }
};

}  // namespace sjlt::cpu
