// The plan of the streamed projection of a list, for pieces that are few tiles long.
#pragma once

#include <algorithm>

#include "cuda/plan/plans.h"

namespace sjlt::cuda {

struct StreamedListPlan : TiledGrid {
  static constexpr int kRows = 16;  // of a thread
  static constexpr int kStretch = kRows * kWarp;

  int parts = 1;  // warps that share a band
};

// So many samples are quick to copy into one matrix, which then costs about so many floors in all.
constexpr int kSamplesToJoin = 16;
constexpr double kJoinedFloors = 4;

// Its time ÷ that of reading the input once. A warp waits for each stretch that it reads, and again
// where a piece or a tile ends in it.
inline double streamed_floors(int64_t width, int64_t c, DType dtype, int64_t mean_piece) {
  constexpr double kStretch = StreamedListPlan::kStretch;
  constexpr double kFloorsOfBytes = 2.7;  // with elements of one byte
  const auto columns = static_cast<double>(width);
  const double reads = 1 + kStretch / static_cast<double>(mean_piece) + kStretch / columns;
  const double padding = std::ceil(columns / kStretch) * kStretch / columns;
  return static_cast<double>(c) * reads * padding * kFloorsOfBytes / element_bytes(dtype);
}

// Whether it beats the staged kernel, which takes about a block's start for each piece.
inline bool suits_streamed_list(int64_t samples, int64_t d, int64_t k, int64_t c, DType dtype,
                                int64_t pieces) {
  constexpr int kLeastWidth = 2 * StreamedListPlan::kStretch;
  constexpr int kManySamples = 256;
  if (pieces <= 2 || k / c < kLeastWidth || c > kWarp) return false;
  const bool is_16_bit = element_bytes(dtype) == 2;
  // The input is read c times, an element at a time, which only short pieces make up for.
  if (is_16_bit && c >= 3 && samples >= kManySamples) return false;
  const double longest = (is_16_bit ? (c < 3 ? 1.2 : 0.6) : 1.5) * static_cast<double>(k);
  // A stretch in which a piece ends is slow, so a large batch of thin pieces is better copied.
  const int64_t shortest = samples < kManySamples ? 0 : (is_16_bit ? 80 : 40) * c * c;
  const int64_t mean = d / pieces;
  if (samples >= kSamplesToJoin && streamed_floors(k / c, c, dtype, mean) > kJoinedFloors)
    return false;
  return shortest <= mean && static_cast<double>(mean) <= longest;
}

// The job has the columns from `offset` to the end of the last piece.
inline StreamedListPlan plan_streamed_list(const Job& job, uint64_t offset, const Device& device) {
  constexpr int kWaves = 2;
  constexpr int kLeastTiles = 4;  // of a split
  const Tiling tiling(job.d, job.k, job.c, offset);
  const TileRange tiles = tiling.cover(1);
  StreamedListPlan plan{Variant{1, StreamedListPlan::kRows}, kDirectThreads};
  plan.first_tile = tiles.first;
  plan.tiles = tiles.count;
  plan.parts = static_cast<int>(ceil_div(int64_t{tiling.height(0)}, plan.kStretch));
  plan.sample_blocks = job.samples;
  const int64_t threads = job.samples * job.c * plan.parts * kWarp;
  const int64_t split_bytes = job.projected_elements() * sum_bytes(job.dtype);
  const int64_t wanted =
      std::min({int64_t{kWaves} * device.num_sms *
                    (kRegistersPerSm / streamed_registers(element_bytes(job.dtype))) / threads,
                kMaxPartialBytes / split_bytes, tiles.count / kLeastTiles});
  plan.tiles_per_split = ceil_div(tiles.count, std::max<int64_t>(1, wanted));
  plan.splits = ceil_div(tiles.count, plan.tiles_per_split);
  plan.blocks = ceil_div(threads * plan.splits, kDirectThreads);
  plan.scratch_bytes = plan.splits > 1 ? plan.splits * split_bytes : 0;
  return plan;
}

}  // namespace sjlt::cuda
