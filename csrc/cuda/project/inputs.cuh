// What the seeded projection reads: one tensor, or a list of them.
//
// read(job, plan, split, body) calls body(piece, tiling, tiles) for each stretch of the split's
// work. `piece` and `tiling` describe the stretch's tensor as if it were the whole input.
#pragma once

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

template <class AnyTiling>
struct WholeInput {
  static constexpr bool kIsList = false;
  static constexpr bool kIsInterleaved = std::is_same_v<AnyTiling, InterleavedTiling>;

  AnyTiling tiling;

  template <class Body>
  __device__ __forceinline__ void read(const Job& job, const TiledGrid& plan, int64_t split,
                                       Body&& body) const {
    const int64_t done = split * plan.tiles_per_split;
    body(job, tiling,
         TileRange{plan.first_tile + done, min(plan.tiles_per_split, plan.tiles - done)});
  }
};

// Each piece's tiles are padded to whole steps and laid end to end, and the splits share them out.
// So the pieces may lie anywhere among the matrix's columns.
class ListInput {
 public:
  static constexpr bool kIsList = true;
  static constexpr bool kIsInterleaved = false;

  Tiling tiling;

  template <class Plan>
  ListInput(const Job& job, const Plan& plan, const std::vector<Piece>& pieces)
      : tiling(job.d, job.k, job.c, 0), count_(pieces.size()) {
    starts_[0] = 0;
    for (int i = 0; i < count_; ++i) {
      const Piece& piece = pieces[i];
      const TileRange tiles =
          Tiling(piece.d, tiling.k, tiling.c, piece.offset).cover(plan.tile_alignment());
      pieces_[i] = piece;
      first_tiles_[i] = tiles.first;
      starts_[i + 1] = starts_[i] + round_up(tiles.count, plan.tiles_per_step());
    }
    split_size_ = round_up(ceil_div(starts_[count_], plan.splits), plan.tiles_per_step());
  }

  template <class Body>
  __device__ __forceinline__ void read(const Job& job, const TiledGrid&, int64_t split,
                                       Body&& body) const {
    const int64_t begin = split * split_size_;
    const int64_t end = begin + split_size_;
    int i = first_true(0, count_, [&](int piece) { return starts_[piece + 1] > begin; });
#pragma unroll 1
    for (; i < count_ && starts_[i] < end; ++i) {
      Job piece = job;
      piece.in = pieces_[i].in;
      piece.d = pieces_[i].d;
      piece.in_end = piece.end_of_input(piece.d);
      Tiling own = tiling;
      own.d = piece.d;
      own.offset = pieces_[i].offset;
      const int64_t first = max(begin, starts_[i]);
      body(piece, own,
           TileRange{first_tiles_[i] + (first - starts_[i]), min(end, starts_[i + 1]) - first});
    }
  }

 private:
  int count_;
  int64_t split_size_;
  int64_t starts_[kMaxPieces + 1];
  uint64_t first_tiles_[kMaxPieces];
  Piece pieces_[kMaxPieces];
};

}  // namespace sjlt::cuda
