// The staged gather from sorted tables. A block copies a tile of a few samples to shared memory,
// and interleaves them so that one load, of a cell, serves them all. While the next tile arrives,
// each thread adds up the cells that its rows' words name.
#include <algorithm>

#include "cuda/tables/sorted.cuh"

namespace sjlt::cuda {
namespace {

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

// The rows that a thread owns, counted within the block's part: first, first + step and so on.
struct Rows {
  int first;
  int step;
  int end;

  __device__ Rows(const SortedStagedPlan& plan, int end) : end(end) {
    const int lane = threadIdx.x % kWarp;
    first = lane < plan.lanes ? threadIdx.x / kWarp * plan.lanes + lane : end;
    step = blockDim.x / kWarp * plan.lanes;
  }
};

template <class T, int kSamples, int kRows>
__device__ __forceinline__ void add_even_tile(const Stage<T, kSamples>& stage, const Rows& rows,
                                              Pack<Sum<T>, kSamples> (&sums)[kRows]) {
  const auto* pairs = reinterpret_cast<const uint32_t*>(stage.words());
  uint32_t cells = __cvta_generic_to_shared(stage.cells());
  // Or the compiler reads the offset from the parameters again for each term.
  asm volatile("" : "+r"(cells));
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int row = rows.first + r * rows.step;
    if (r * rows.step >= rows.end) break;
    if (row >= rows.end) continue;
    const auto add = [&](uint32_t word) {
      using Cell = Pack<T, kSamples>;
      sums[r].add_from(
          shared_at<Cell>(cells + (word & 0xfffe) * static_cast<uint32_t>(sizeof(Cell) / 2)),
          unit_from_top_bit<Sum<T>>(word << 31));
    };
    // Two words at a time, as the loads from shared memory set the pace.
    const uint32_t begin = stage.starts()[row];
    const uint32_t* next = pairs + begin / 2;
    uint32_t held = *next;
#pragma unroll 1
    for (int left = stage.starts()[row + 1] - begin; left > 0; left -= 2) {
      const uint32_t fresh = *++next;
      const uint32_t pair = __funnelshift_r(held, fresh, begin * 16);
      held = fresh;
      add(pair);
      if (left > 1) add(pair >> 16);
    }
  }
}

// A whole warp adds up a long row, unless most of its lanes have one. Given `runs`, all warps first
// sum that many aligned runs of entries, so that no row keeps the block waiting.
template <class T, int kSamples, int kRows>
__device__ __forceinline__ void add_uneven_tile(const Stage<T, kSamples>& stage, const Rows& rows,
                                                const int8_t* signs, ColumnOfWord column_of,
                                                int runs, Pack<Sum<T>, kSamples> (&sums)[kRows]) {
  constexpr int kShortRow = 16;
  constexpr int kWordsPerWarpSum = 6;  // that a lane could add in the same time
  const int lane = threadIdx.x % kWarp;
  constexpr int kRun = SortedStagedPlan::kRun;
  using Sums = Pack<Sum<T>, kSamples>;
  const auto add_words = [&](Sums& sum, int begin, int end, int step) {
#pragma unroll 2
    for (int at = begin; at < end; at += step) {
      const uint32_t word = stage.words()[at];
      sum.add_from(stage.cells() + column_of(word),
                   signs ? Sum<T>(signs[word / 2]) : unit_from_top_bit<Sum<T>>(word << 31));
    }
  };
  const auto across_warp = [](Sums sum) {
#pragma unroll
    for (int s = 0; s < kSamples; ++s) sum[s] = warp_sum(sum[s]);
    return sum;
  };
  // One of `step` shares of a row.
  const auto sum_of = [&](int begin, int end, int share, int step) {
    Sums sum = {};
    if (const int first_run = ceil_div(begin, kRun); runs > 0 && first_run < end / kRun) {
      add_words(sum, begin + share, first_run * kRun, step);
      for (int run = first_run + share; run < end / kRun; run += step)
        sum.add(stage.run_sums()[run], 1);
      begin = end / kRun * kRun;
    }
    add_words(sum, begin + share, end, step);
    return sum;
  };
  if (runs > 0) {
    for (int run = threadIdx.x / kWarp; run < runs; run += blockDim.x / kWarp) {
      Sums sum = {};
      add_words(sum, run * kRun + lane, (run + 1) * kRun, kWarp);
      sum = across_warp(sum);
      if (lane == 0) stage.run_sums()[run] = sum;
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int r = 0; r * rows.step < rows.end; ++r) {
    const int row = min(rows.first + r * rows.step, rows.end);
    const int begin = stage.starts()[row];
    const int end = stage.starts()[min(row + 1, rows.end)];
    const auto add = [&](const Pack<Sum<T>, kSamples>& sum, bool is_own) {
#pragma unroll
      for (int each = 0; each < kRows; ++each) {
        if (each == r && is_own) sums[each].add(sum, 1);
      }
    };
    uint32_t shared_rows = __ballot_sync(~0U, end - begin > kShortRow);
    if (!__any_sync(~0U, end - begin > kShortRow + kWordsPerWarpSum * __popc(shared_rows))) {
      shared_rows = 0;
    }
    add(sum_of(begin, (shared_rows >> lane & 1) != 0 ? begin : end, 0, 1), true);
    for (; shared_rows != 0; shared_rows &= shared_rows - 1) {
      const int owner = __ffs(shared_rows) - 1;
      add(across_warp(
              sum_of(__shfl_sync(~0U, begin, owner), __shfl_sync(~0U, end, owner), lane, kWarp)),
          lane == owner);
    }
  }
}

template <class T, int kSamples, int kRows>
__global__ void __launch_bounds__(kWideThreads, 1)
    sorted_staged_kernel(const __grid_constant__ Job job,
                         const __grid_constant__ SortedStagedPlan plan,
                         const __grid_constant__ Round round,
                         const __grid_constant__ Sink<T> sink) {
  uint32_t block = blockIdx.x;
  const int first_row = peel(block, plan.parts) * plan.part_rows;
  const Slice slice(block, job, plan, kSamples);
  const Rows rows(plan, min(plan.part_rows, job.k - first_row));
  const Stage<T, kSamples> stage(job, plan, slice, first_row);
  const int columns = plan.sorting.columns;
  const int begin = slice.split * round.visits_per_split;
  const int end = min(begin + round.visits_per_split, round.first_visits[round.count]);
  int piece = first_true(0, round.count, [&](int i) { return round.first_visits[i + 1] > begin; });
  Pack<Sum<T>, kSamples> sums[kRows] = {};

  wait_for_earlier_kernels();
  if (begin < end) stage.copy_input(round, piece, begin);
#pragma unroll 1
  for (int number = begin; number < end; ++number) {
    const Visit visit(round, piece, number, columns);
    const int phase = (number - begin) % 2;
    stage.load(round, round.pieces[piece], visit, phase);
    if (number + 1 == round.first_visits[piece + 1]) ++piece;
    if (number + 1 < end) stage.copy_input(round, piece, number + 1);
    stage.wait_for_record(phase);
    if (const uint32_t flags = stage.flags(); flags == 0) {
      add_even_tile(stage, rows, sums);
    } else {
      const int8_t* signs = round.signs + int64_t{visit.tile} * columns * job.c;
      const int runs = (flags & kLongRow) != 0 ? (flags >> kEntriesShift) / plan.kRun : 0;
      add_uneven_tile(stage, rows, (flags & kOtherSigns) != 0 ? signs : nullptr, round.column_of,
                      runs, sums);
    }
  }

  sink.open(slice.split, [&](auto* out, auto store) {
    out += job.out.index(slice.group, slice.sample, first_row + rows.first);
#pragma unroll
    for (int s = 0; s < kSamples; ++s, out += job.out.sample_stride) {
      if (slice.sample + s >= job.samples) break;
      auto* target = out;
#pragma unroll
      for (int r = 0; r < kRows; ++r, target += rows.step * job.out.stride) {
        if (rows.first + r * rows.step >= rows.end) break;
        store(true, target, Pack<Sum<T>, 1>{sums[r][s] + (round.is_first ? 0 : widen(*target))});
      }
    }
  });
}

// Moves what fits of the waiting pieces, whose first is last, to the round. Returns its columns.
template <class T>
int64_t fill_round(Round& round, std::vector<Piece>& waiting, const SortedStagedPlan& plan) {
  const uint64_t first = waiting.back().offset;
  const int columns = plan.sorting.columns;
  int64_t end = 0;
  for (round.count = 0; round.count < kMaxPiecesPerRound && !waiting.empty(); ++round.count) {
    Piece& piece = waiting.back();
    // One that overlaps a piece that was cut may start before the round does.
    if (piece.offset - first >= static_cast<uint64_t>(plan.columns_per_round)) break;
    const auto offset = static_cast<int64_t>(piece.offset - first);
    const int64_t d = std::min(piece.d, plan.columns_per_round - offset);
    round.pieces[round.count] = {piece.in, d, static_cast<uint64_t>(offset)};
    round.first_tiles[round.count] = static_cast<int>(offset / columns);
    round.first_visits[round.count + 1] = static_cast<int>(
        round.first_visits[round.count] + ceil_div(offset + d, columns) - offset / columns);
    end = std::max(end, offset + d);
    piece = {
        {piece.in.at<T>(0, 0, d), piece.in.group_stride, piece.in.sample_stride, piece.in.stride},
        piece.d - d,
        piece.offset + d};
    if (piece.d == 0) waiting.pop_back();
  }
  round.visits_per_split = static_cast<int>(ceil_div(round.first_visits[round.count], plan.splits));
  return end;
}

template <class T, class Kernel>
cudaError_t run_rounds(Kernel kernel, const Launch& launch, const SortedStagedPlan& plan,
                       const Tables& tables, std::vector<Piece>& waiting) {
  return with_sink<T>(launch, plan, [&](const Sink<T>& sink) {
    Round round{records_in(launch, plan), nullptr, ColumnOfWord(tables.c), true};
    cudaError_t error = cudaSuccess;
    for (; error == cudaSuccess && !waiting.empty(); round.is_first = false) {
      const Tables own = tables.from_column(waiting.back().offset);
      round.signs = own.signs;
      error = sort_tiles(launch, plan, own, fill_round<T>(round, waiting, plan));
      if (error == cudaSuccess) error = run_plan(kernel, launch, plan, round, sink);
    }
    return error;
  });
}

}  // namespace

cudaError_t run(const Launch& launch, const SortedStagedPlan& plan, const Tables& tables,
                std::vector<Piece> pieces) {
  std::stable_sort(pieces.begin(), pieces.end(),
                   [](const Piece& a, const Piece& b) { return a.offset > b.offset; });
  return with_dtype(launch.job.dtype, [&](auto element) {
    using T = decltype(element);
    return with_variant<kSortedStaged>(plan.variant, [&](auto constant) {
      constexpr Variant v = decltype(constant)::value;
      if constexpr (fits_cell(v, sizeof(T))) {
        return run_rounds<T>(sorted_staged_kernel<T, v.samples, sorted_rows(v, sizeof(T))>, launch,
                             plan, tables, pieces);
      }
      return cudaErrorInvalidConfiguration;
    });
  });
}

}  // namespace sjlt::cuda
