// Tables that are sorted by row, so that a thread can gather its rows' terms in a fixed order.
//
// Every call sorts them again. That takes little longer than reading them, which any check for
// changes would also have to do, and it leaves nothing that could go stale.
//
// Each tile of columns becomes one record of 16-bit numbers:
//
//   | flags | starts: where each row's words begin, and the last one's end | words, by row |
//
// A row's words keep the tables' order. Bit 0 of a word is set for a negative sign. The other bits
// are the entry's column within the tile. In an uneven tile they are the entry's number instead,
// which is its column times c plus its slot.
//
// A wide tile has up to millions of entries, and numbers of 32 bits. Its words hold the column, and
// below that all bits of the sign.
#pragma once

#include "cuda/common/sink.cuh"

namespace sjlt::cuda {

constexpr uint32_t kUneven = 1;      // a row has more entries than the even_limit, or:
constexpr uint32_t kOtherSigns = 2;  // a sign is neither 1 nor -1, so read them from the tables
constexpr uint32_t kLongRow = 4;     // then the number of the tile's entries follows
constexpr int kEntriesShift = 16;

constexpr int kWideSignBits = 8;

struct WideTile {
  uint32_t* flags;
  int* starts;
  uint32_t* words;
};

// Finds the column of a word in an uneven tile. A product is exact for numbers so small.
class ColumnOfWord {
 public:
  explicit ColumnOfWord(int c) : reciprocal_(ceil_div(int64_t{1} << 31, c)) {}
  __device__ uint32_t operator()(uint32_t word) const { return __umulhi(word & ~1U, reciprocal_); }

 private:
  uint32_t reciprocal_;
};

inline char* records_in(const Launch& launch, const SortedGrid& plan) {
  return static_cast<char*>(launch.scratch) + plan.partial_bytes;
}

// Writes the records of the tables' first columns.
cudaError_t sort_tiles(const Launch& launch, const SortedGrid& plan, const Tables& tables,
                       int64_t columns);

// Both make them one wide tile. A radix sort may leave the words in other scratch space.
cudaError_t merge_tiles(const Launch& launch, const SortedWidePlan& plan, const Tables& tables,
                        int64_t columns, const WideTile& merged);
cudaError_t radix_sort(const Launch& launch, const SortedWidePlan& plan, const Tables& tables,
                       int64_t columns, WideTile& sorted);

// Calls rounds(sink), and then adds up any partial sums. Later rounds add to those of the first.
template <class T, class Rounds>
cudaError_t with_sink(const Launch& launch, const SortedGrid& plan, const Rounds& rounds) {
  if (plan.partial_bytes == 0) return rounds(Sink<T>::output(launch.job));
  const cudaError_t error = rounds(Sink<T>::partial_sums(launch));
  return error == cudaSuccess ? finish<T>(launch, plan.splits) : error;
}

}  // namespace sjlt::cuda
