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
