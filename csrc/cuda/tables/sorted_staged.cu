// The staged gather from sorted tables. While the next tile arrives in shared memory, each thread
// adds up the cells that its rows' words name.
#include <algorithm>

#include "cuda/tables/stage.cuh"

namespace sjlt::cuda {
namespace {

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

// A tile in which some rows are long, or some signs are neither 1 nor -1.
template <class T, int kSamples>
struct UnevenTile {
  using Sums = Pack<Sum<T>, kSamples>;
  static constexpr int kRun = SortedStagedPlan::kRun;

  const Pack<T, kSamples>* cells;
  Sums* run_sums;
  const uint16_t* starts;
  const uint16_t* words;
  const int8_t* signs;  // or null, if the words have them
  ColumnOfWord column_of;

  __device__ Sums sum_of(int begin, int end, int step) const {
    Sums sum = {};
#pragma unroll 2
    for (int at = begin; at < end; at += step) {
      const uint32_t word = words[at];
      sum.add_from(cells + column_of(word),
                   signs ? Sum<T>(signs[word / 2]) : unit_from_top_bit<Sum<T>>(word << 31));
    }
    return sum;
  }
  __device__ static Sums across_warp(Sums sum) {
#pragma unroll
    for (int s = 0; s < kSamples; ++s) sum[s] = warp_sum(sum[s]);
    return sum;
  }

  // Leaves the sum of each row with kRun entries or more at the run in which it begins. All warps
  // first sum aligned runs, and then share those rows out, so that none keeps the block waiting.
  __device__ void sum_long_rows(int runs, int rows) const {
    const int lane = threadIdx.x % kWarp;
    const int warp = threadIdx.x / kWarp;
    const int warps = blockDim.x / kWarp;
#pragma unroll 1
    for (int run = warp; run < runs; run += warps) {
      const Sums sum = across_warp(sum_of(run * kRun + lane, (run + 1) * kRun, kWarp));
      if (lane == 0) run_sums[run] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < rows; first += blockDim.x) {
      // Neighbouring rows go to different warps, and a warp's rows lie in different banks.
      const int row = first + lane * warps + ((warp + lane) & (warps - 1));
      const int own_begin = starts[min(row, rows)];
      const int own_end = starts[min(row + 1, rows)];
      for (uint32_t left = __ballot_sync(~0U, own_end - own_begin >= kRun); left != 0;
           left &= left - 1) {
        const int begin = __shfl_sync(~0U, own_begin, __ffs(left) - 1);
        const int end = __shfl_sync(~0U, own_end, __ffs(left) - 1);
        Sums sum = sum_of(begin + lane, round_up(begin, kRun), kWarp);
        for (int run = ceil_div(begin, kRun) + lane; run < end / kRun; run += kWarp)
          sum.add(run_sums[run], 1);
        sum.add(sum_of(end / kRun * kRun + lane, end, kWarp), 1);
        sum = across_warp(sum);
        __syncwarp();
        if (lane == 0) run_sums[begin / kRun] = sum;
      }
    }
    __syncthreads();
  }

  // A whole warp adds up a longer row, unless most of its lanes have one.
  template <int kRows>
  __device__ __forceinline__ void add(const Rows& rows, bool has_long_sums,
                                      Sums (&sums)[kRows]) const {
    constexpr int kShortRow = 16;
    constexpr int kWordsPerWarpSum = 6;  // that a lane could add in the same time
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int r = 0; r * rows.step < rows.end; ++r) {
      const int row = min(rows.first + r * rows.step, rows.end);
      int begin = starts[row];
      const int end = starts[min(row + 1, rows.end)];
      Sums total = {};
      if (has_long_sums && end - begin >= kRun) {
        total = run_sums[begin / kRun];
        begin = end;
      }
      uint32_t shared_rows = __ballot_sync(~0U, end - begin > kShortRow);
      if (!__any_sync(~0U, end - begin > kShortRow + kWordsPerWarpSum * __popc(shared_rows))) {
        shared_rows = 0;
      }
      if (begin < end && (shared_rows >> lane & 1) == 0) total = sum_of(begin, end, 1);
      for (; shared_rows != 0; shared_rows &= shared_rows - 1) {
        const int owner = __ffs(shared_rows) - 1;
        const Sums sum = across_warp(
            sum_of(__shfl_sync(~0U, begin, owner) + lane, __shfl_sync(~0U, end, owner), kWarp));
        if (lane == owner) total = sum;
      }
#pragma unroll
      for (int each = 0; each < kRows; ++each) {
        if (each == r) sums[each].add(total, 1);
      }
    }
  }
};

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
      const UnevenTile<T, kSamples> tile{stage.cells(),
                                         stage.run_sums(),
                                         stage.starts(),
                                         stage.words(),
                                         (flags & kOtherSigns) != 0 ? signs : nullptr,
                                         round.column_of};
      const bool has_long_row = (flags & kLongRow) != 0;
      if (has_long_row) tile.sum_long_rows((flags >> kEntriesShift) / plan.kRun, rows.end);
      tile.add(rows, has_long_row, sums);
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
