// The direct gather from one wide tile at a time, for a k so large that a row has few entries in a
// tile that fits in shared memory. Contiguous samples, and lists, are first copied into packs. That
// takes a few samples at a time, so that the gather finds most of them in the L2 cache.
#include <algorithm>

#include "cuda/tables/gather.cuh"

namespace sjlt::cuda {
namespace {

// What one gather reads. It is a tile in the sense of gather.cuh.
struct Pass {
  WideTile sorted;
  void* run_sums;  // (runs, head or tail, groups, threads of a row)
  int64_t threads_per_row;
  int64_t first_sample;  // of the output
  bool is_first;         // to store these outputs

  __device__ int start(int row) const { return sorted.starts[row]; }
  __device__ uint32_t word(int place) const { return sorted.words[place]; }
  __device__ static uint32_t column_of(uint32_t word) { return word >> kWideSignBits; }
  __device__ static int sign_of(uint32_t word) { return static_cast<int8_t>(word); }

  template <class Own>
  __device__ auto& run_sum(int run, bool is_tail, const Own& samples) const {
    const int64_t part = 2 * run + (is_tail ? 1 : 0);
    return static_cast<typename Own::Sums*>(run_sums)[part * threads_per_row + samples.thread];
  }
};

template <class Own>
__global__ void __launch_bounds__(kDirectThreads)
    sum_wide_runs_kernel(const __grid_constant__ Job job,
                         const __grid_constant__ SortedWidePlan plan,
                         const __grid_constant__ Pass pass, int runs) {
  wait_for_earlier_kernels();
  if ((*pass.sorted.flags & kLongRow) == 0) return;
  uint32_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int run = peel(index, runs);
  const Slice slice(index, job, plan, plan.lanes * Own::kCount);
  const Own samples(job, plan, slice, lane);
  if (slice.split == 0 && samples.first < job.samples) sum_run(job, pass, run, samples);
}

// A block's threads form plan.block_rows teams of plan.lanes. Each team owns a row.
struct Member {
  int team;
  int lane;
};

// All teams share the runs of each long row. Its owner adds their sums in a fixed order.
template <class Own>
__device__ __forceinline__ void add_long_rows(const Job& job, const SortedWidePlan& plan,
                                              const Pass& pass, int first_row, Member own,
                                              const Own& samples, typename Own::Sums& total) {
  auto* shares = reinterpret_cast<typename Own::Sums*>(shared_memory());
  const bool has_samples = own.team < plan.block_rows && samples.first < job.samples;
#pragma unroll 1
  for (int owner = 0; owner < min(plan.block_rows, job.k - first_row); ++owner) {
    const int2 range = range_of(pass, first_row + owner);
    if (!is_long(range)) continue;
    typename Own::Sums share = {};
#pragma unroll 2
    for (int run = range.x / kRun + own.team; has_samples && run * kRun < range.y;
         run += plan.block_rows) {
      share.add(pass.run_sum(run, run * kRun < range.x, samples), 1);
    }
    shares[threadIdx.x] = share;
    __syncthreads();
#pragma unroll 1
    for (int team = 0; own.team == owner && team < plan.block_rows; ++team)
      total.add(shares[team * plan.lanes + own.lane], 1);
    __syncthreads();
  }
}

// Each thread gets the sums of another, so that neighbouring threads hold neighbouring rows.
template <class S, int kCount>
__device__ __forceinline__ Member trade_sums(const SortedWidePlan& plan, SmallDivisor lanes,
                                             SmallDivisor rows, Member own, Pack<S, kCount>& sums) {
  auto* all = reinterpret_cast<Pack<S, SortedGather::kHeldThreads>*>(shared_memory());
  const int pitch = plan.block_rows + lanes.divide(kWarp);  // which avoids bank conflicts
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (own.team < plan.block_rows) all[i][own.lane * pitch + own.team] = sums[i];
  }
  __syncthreads();
  const int lane = rows.divide(threadIdx.x);
  const int team = threadIdx.x - lane * plan.block_rows;
  if (lane >= plan.lanes) return {plan.block_rows, 0};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = all[i][lane * pitch + team];
  return {team, lane};
}

template <class T, class Own, int kRegisters>
__global__ void __launch_bounds__(kDirectThreads, kRegistersPerSm / (kRegisters * kDirectThreads))
    sorted_wide_kernel(const __grid_constant__ Job job, const __grid_constant__ SortedWidePlan plan,
                       const __grid_constant__ Pass pass, SmallDivisor lanes, SmallDivisor rows,
                       const __grid_constant__ Sink<T> sink) {
  uint32_t block = blockIdx.x;
  const int first_row = peel(block, plan.row_blocks) * plan.block_rows;
  const Slice slice(block, job, plan, plan.lanes * Own::kCount);
  const int team = lanes.divide(threadIdx.x);
  Member own{team, static_cast<int>(threadIdx.x) - team * plan.lanes};
  const int teams = min(plan.block_rows, job.k - first_row);
  wait_for_earlier_kernels();

  typename Own::Sums total = {};
  const bool has_long_rows = pass.run_sums != nullptr && (*pass.sorted.flags & kLongRow) != 0;
  const Own samples(job, plan, slice, own.lane);
  if (own.team < teams && samples.first < job.samples) {
    const int2 range = range_of(pass, first_row + own.team);
    if (!is_long(range) || pass.run_sums == nullptr)
      total = sum_of(job, pass, range.x, range.y, samples);
  }
  if (has_long_rows) add_long_rows(job, plan, pass, first_row, own, samples, total);

  if (job.out.sample_stride > 1) own = trade_sums(plan, lanes, rows, own, total);
  const Own stored(job, plan, slice, own.lane);
  const int64_t place =
      job.out.index(slice.group, pass.first_sample + stored.first, int64_t{first_row} + own.team);
  store_sums<Own>(job, plan, total, place, own.team < teams ? stored.count : 0, pass.is_first,
                  sink);
}

template <class T, class Own>
cudaError_t gather(const Launch& launch, const SortedWidePlan& plan, const Pass& pass,
                   const Sink<T>& sink) {
  if (pass.run_sums != nullptr) {
    const auto runs = static_cast<int>(ceil_div(plan.columns_per_round * launch.job.c, kRun));
    const cudaError_t error =
        enqueue(sum_wide_runs_kernel<Own>, ceil_div(pass.threads_per_row * runs, kDirectThreads),
                kDirectThreads, 0, launch.queue, launch.job, plan, pass, runs);
    if (error != cudaSuccess) return error;
  }
  constexpr int kRegisters = sorted_wide_registers(Own::kInFlight, Own::kIsRagged);
  return run_plan(sorted_wide_kernel<T, Own, kRegisters>, launch, plan, pass,
                  SmallDivisor(plan.lanes), SmallDivisor(plan.block_rows), sink);
}

WideTile wide_tile_in(const Launch& launch, const SortedWidePlan& plan) {
  const WideSorting layout(plan.columns_per_round, launch.job.c, launch.job.k);
  char* space = records_in(launch, plan);
  auto* flags = reinterpret_cast<uint32_t*>(space + layout.flags_offset());
  return {flags, reinterpret_cast<int*>(flags + 1),
          reinterpret_cast<uint32_t*>(space + layout.words_offset())};
}

// The pieces of one round, whose offsets count from its first column.
struct Stretch {
  uint64_t first;
  std::vector<Piece> pieces;

  int64_t columns() const { return static_cast<int64_t>(pieces.back().offset) + pieces.back().d; }
};

// Pieces that overlap go to different rounds.
template <class T>
std::vector<Stretch> cut_into_rounds(std::vector<Piece> pieces, int64_t most_columns) {
  std::stable_sort(pieces.begin(), pieces.end(),
                   [](const Piece& a, const Piece& b) { return a.offset < b.offset; });
  std::vector<Stretch> rounds;
  const auto has_room = [&](const Stretch& round, const Piece& piece) {
    return piece.offset >= round.first + round.columns() &&
           piece.offset < round.first + most_columns && round.pieces.size() < kMaxPieces;
  };
  for (Piece piece : pieces) {
    while (piece.d > 0) {
      if (rounds.empty() || !has_room(rounds.back(), piece)) rounds.push_back({piece.offset, {}});
      const uint64_t offset = piece.offset - rounds.back().first;
      const int64_t d = std::min<int64_t>(piece.d, most_columns - offset);
      rounds.back().pieces.push_back({piece.in, d, offset});
      piece.in.data = piece.in.at<T>(0, 0, d);
      piece.d -= d;
      piece.offset += d;
    }
  }
  return rounds;
}

template <class T, class Own>
cudaError_t run_round(const Launch& launch, const SortedWidePlan& plan, const Tables& tables,
                      const Stretch& stretch, bool is_first, const Sink<T>& sink) {
  const Job& whole = launch.job;
  Pass pass{wide_tile_in(launch, plan), run_sums_in(launch, plan),
            whole.groups * plan.sample_blocks * plan.lanes, 0, is_first};
  const Tables own = tables.from_column(stretch.first);
  cudaError_t error = plan.merges ? merge_tiles(launch, plan, own, stretch.columns(), pass.sorted)
                                  : radix_sort(launch, plan, own, stretch.columns(), pass.sorted);
  if (error != cudaSuccess) return error;
  Launch part = launch;
  if (plan.copied_samples == 0) {
    part.job.in = stretch.pieces[0].in;
    return gather<T, Own>(part, plan, pass, sink);
  }
  part.job.in = {static_cast<char*>(launch.scratch) + plan.copy_offset, 0, 1, plan.copied_samples};
  for (; error == cudaSuccess && pass.first_sample < whole.samples;
       pass.first_sample += plan.copied_samples) {
    part.job.samples = std::min(plan.copied_samples, whole.samples - pass.first_sample);
    const Join join{part.job.in, pass.first_sample, part.job.samples, whole.dtype};
    error = join_pieces(stretch.pieces, join, launch.queue);
    if (error == cudaSuccess) error = gather<T, Own>(part, plan, pass, sink);
  }
  return error;
}

}  // namespace

cudaError_t run(const Launch& launch, const SortedWidePlan& plan, const Tables& tables,
                const std::vector<Piece>& pieces) {
  return with_samples<kSortedWide>(launch.job, plan, [&](auto* samples) {
    using Own = std::remove_pointer_t<decltype(samples)>;
    using T = typename Own::Element;
    const std::vector<Stretch> stretches = cut_into_rounds<T>(pieces, plan.columns_per_round);
    const auto rounds = [&](const Sink<T>& sink) {
      cudaError_t error = cudaSuccess;
      for (size_t i = 0; error == cudaSuccess && i < stretches.size(); ++i)
        error = run_round<T, Own>(launch, plan, tables, stretches[i], i == 0, sink);
      return error;
    };
    // A list has room for partial sums in case its gaps add rounds.
    if (stretches.size() == 1) return rounds(Sink<T>::output(launch.job));
    return with_sink<T>(launch, plan, rounds);
  });
}

}  // namespace sjlt::cuda
