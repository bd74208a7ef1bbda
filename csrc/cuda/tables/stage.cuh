// Feeds the staged gather from sorted tables. It copies a tile of a few samples to shared memory,
// and interleaves them so that one load, of a cell, serves them all.
#pragma once

#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {

// The tensors of one launch. Their offsets count from its first column. A visit is the work on one
// tensor's share of one tile, and the splits share the visits out.
struct Round {
  const char* records;
  const int8_t* signs;
  ColumnOfWord column_of;
  bool is_first;
  int visits_per_split;
  int count;
  int first_visits[kMaxPiecesPerRound + 1];
  int first_tiles[kMaxPiecesPerRound];
  Piece pieces[kMaxPiecesPerRound];
};

struct Visit {
  int tile;
  int low;  // the tile's columns that the tensor has
  int high;
  int column;  // the tensor's own number for the first of them

  __device__ Visit(const Round& round, int piece, int visit, int columns) {
    const auto offset = static_cast<int>(round.pieces[piece].offset);
    tile = round.first_tiles[piece] + visit - round.first_visits[piece];
    low = max(0, offset - tile * columns);
    high = min(columns, offset + static_cast<int>(round.pieces[piece].d) - tile * columns);
    column = tile * columns + low - offset;
  }
};

// Starts a copy to an aligned address, where the bytes keep their address modulo 16. Nothing past
// `end` is read. With a copy engine one thread calls it, and otherwise all do.
__device__ __forceinline__ void copy_bytes(uint32_t target, const char* source, int bytes,
                                           const void* end, uint32_t barrier) {
  const int lead = reinterpret_cast<uintptr_t>(source) % 16;
  source -= lead;
  bytes = round_up(lead + bytes, 16);
  if (source + bytes > end) {
    bytes -= 16;
    for (int i = bytes; (kIsHopperOrLater || threadIdx.x == 0) && source + i < end; ++i) {
      *shared_at<char>(target + i) = source[i];
    }
    if constexpr (kIsHopperOrLater) fence_before_bulk_copies();
  }
  if constexpr (kIsHopperOrLater) {
    start_bulk_copy(target, source, bytes, barrier);
  } else {
#pragma unroll 1
    for (int i = 16 * threadIdx.x; i < bytes; i += 16 * blockDim.x)
      start_copy(target + i, source + i);
  }
}

// Calls copy(i) for each i below `count`. With a copy engine a warp of its own starts each, since
// every warp has rows to add, and the slowest sets the pace.
template <class Copy>
__device__ __forceinline__ void share_copies(int count, const Copy& copy) {
  if constexpr (kIsHopperOrLater) {
    if (threadIdx.x % kWarp == 0 && threadIdx.x / kWarp < count) copy(threadIdx.x / kWarp);
  } else {
#pragma unroll 1
    for (int i = 0; i < count; ++i) copy(i);
  }
}

// A block's shared memory, and the copies that fill it.
template <class T, int kSamples>
class Stage {
 public:
  using Cell = Pack<T, kSamples>;

  __device__ Stage(const Job& job, const SortedStagedPlan& plan, const Slice& slice, int first_row)
      : plan_(plan), slice_(slice), first_row_(first_row) {
    samples_ = min(job.samples - slice.sample, int64_t{kSamples});
    if constexpr (kIsHopperOrLater) {
      if (threadIdx.x == 0) {
        init_copy_barrier(input_barrier(), plan.sample_pitch > 0 ? samples_ : 1);
        init_copy_barrier(record_barrier(), 3);
      }
    }
    __syncthreads();
  }

  __device__ void copy_input(const Round& round, int number, int visit_number) const {
    const bool apart = plan_.sample_pitch > 0;
    share_copies(apart ? samples_ : 1, [&](int s) {
      const Piece& piece = round.pieces[number];
      const Visit visit(round, number, visit_number, plan_.sorting.columns);
      const View& in = piece.in;
      const int count = visit.high - visit.low;
      const int elements = apart ? count : (count - 1) * in.stride + samples_;
      copy_bytes(
          shared_address() + (lead_of(piece, visit) + s * pitch_of(piece)) / 16 * 16,
          reinterpret_cast<const char*>(in.at<T>(slice_.group, slice_.sample + s, visit.column)),
          elements * sizeof(T),
          in.at<T>(slice_.group, slice_.sample + samples_ - 1, piece.d - 1) + 1, input_barrier());
    });
  }

  // The header, the words, and only the starts of the block's own rows.
  __device__ void copy_record(const Round& round, int tile) const {
    share_copies(3, [&](int part) {
      const Sorting& sorting = plan_.sorting;
      const char* record = round.records + int64_t{tile} * sorting.record_bytes();
      const int header = Sorting::kHeaderBytes;
      // The target, the source and the size.
      int3 copy{0, 0, header};
      if (part == 1) copy = {header, header + sorting.start_bytes, sorting.word_bytes};
      if (part == 2)
        copy = {header + sorting.word_bytes, header + 2 * first_row_,
                min(2 * plan_.part_rows + 16, sorting.start_bytes - 2 * first_row_)};
      copy_bytes(shared_address() + plan_.record_offset + copy.x, record + copy.y, copy.z,
                 record + sorting.record_bytes(), record_barrier());
    });
  }

  // Fills the cells and the record. No thread still reads the old ones when that starts, and no
  // thread reads the copied input after it.
  __device__ void load(const Round& round, const Piece& piece, const Visit& visit,
                       int phase) const {
    wait_for_own_copies();
    __syncthreads();
    copy_record(round, visit.tile);
    if constexpr (kIsHopperOrLater) wait_for_bulk_copies(input_barrier(), phase);
    const int step = piece.in.stride * sizeof(T);
    const int pitch = pitch_of(piece);
    uint32_t source = shared_address() + lead_of(piece, visit) + threadIdx.x * step;
#pragma unroll 2
    for (int column = visit.low + threadIdx.x; column < visit.high;
         column += blockDim.x, source += blockDim.x * step) {
      Cell cell;
#pragma unroll
      for (int s = 0; s < kSamples; ++s) cell[s] = *shared_at<T>(source + s * pitch);
      cells()[column] = cell;
    }
    // The columns of the tile that the tensor lacks.
#pragma unroll 1
    for (int column = visit.high + threadIdx.x; column < plan_.sorting.columns + visit.low;
         column += blockDim.x) {
      cells()[column < plan_.sorting.columns ? column : column - plan_.sorting.columns] = {};
    }
    wait_for_own_copies();
    __syncthreads();
  }

  __device__ void wait_for_record(int phase) const {
    if constexpr (kIsHopperOrLater) wait_for_bulk_copies(record_barrier(), phase);
  }

  __device__ Cell* cells() const {
    return reinterpret_cast<Cell*>(shared_memory() + plan_.cells_offset);
  }
  __device__ auto* run_sums() const {
    return reinterpret_cast<Pack<Sum<T>, kSamples>*>(shared_memory() + plan_.runs_offset);
  }
  __device__ uint32_t flags() const {
    return *reinterpret_cast<uint32_t*>(shared_memory() + plan_.record_offset);
  }
  __device__ const uint16_t* words() const {
    return reinterpret_cast<uint16_t*>(shared_memory() + plan_.record_offset +
                                       Sorting::kHeaderBytes);
  }
  __device__ const uint16_t* starts() const { return words() + plan_.sorting.word_bytes / 2; }

 private:
  __device__ static void wait_for_own_copies() {
    if constexpr (!kIsHopperOrLater) {
      end_copy_batch();
      wait_for_copies(0);
    }
  }
  __device__ uint32_t input_barrier() const {
    return shared_address() + plan_.shared_bytes - kBarrierBytes;
  }
  __device__ uint32_t record_barrier() const { return input_barrier() - kBarrierBytes; }

  __device__ int lead_of(const Piece& piece, const Visit& visit) const {
    // Only the low bits count, which 32-bit products give sooner.
    const auto low = [](int64_t number) { return static_cast<uint32_t>(number); };
    const View& in = piece.in;
    const uint32_t index = low(slice_.group) * low(in.group_stride) +
                           low(slice_.sample) * low(in.sample_stride) +
                           visit.column * low(in.stride);
    return (low(reinterpret_cast<intptr_t>(in.data)) + index * low(sizeof(T))) % 16;
  }
  // From one sample's element to the next one's.
  __device__ int pitch_of(const Piece& piece) const {
    return plan_.sample_pitch + static_cast<uint32_t>(piece.in.sample_stride * sizeof(T)) % 16;
  }

  const SortedStagedPlan& plan_;
  const Slice& slice_;
  int first_row_;
  int samples_;
};

}  // namespace sjlt::cuda
