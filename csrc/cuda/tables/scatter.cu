// The projection under tables: a scatter-add, into shared memory where the rows fit there.
#include "cuda/common/columns.cuh"
#include "cuda/common/sink.cuh"

namespace sjlt::cuda {
namespace {

// Shared memory has no floating-point atomic, so any addition is a compare-and-swap loop. A wide
// one serves several samples for the price of one.
template <class S, int kCount>
__device__ __forceinline__ void add_atomically(Pack<S, kCount>* target,
                                               const Pack<S, kCount>& terms, S sign) {
  if constexpr (kCount == 1) {
    atomicAdd(target->values, terms[0] * sign);
  } else {
    static_assert(sizeof(terms) == sizeof(ulonglong2));
    auto* cell = reinterpret_cast<std::conditional_t<kCount != 1, ulonglong2, void>*>(target);
    auto seen = *cell;
    while (true) {
      auto sums = bit_cast<Pack<S, kCount>>(seen);
      sums.add(terms, sign);
      const auto found = atomicCAS(cell, seen, bit_cast<ulonglong2>(sums));
      if (found.x == seen.x && found.y == seen.y) return;
      seen = found;
    }
  }
}

// A block's sums, for its part of the rows of kSamples samples. They lie in shared memory as
// [pack][row][replica].
template <class T, int kSamples>
class SharedSums {
 public:
  // A swap of two floats measures slower than two of the hardware's own additions.
  static constexpr int kWidest = 16 / sizeof(Sum<T>);
  static constexpr int kPack = kHasWideSwap && kSamples >= kWidest ? kWidest : 1;
  static constexpr int kPacks = kSamples / kPack;
  using Cell = Pack<Sum<T>, kPack>;

  __device__ SharedSums(int rows, int replicas) : rows_(rows), replicas_(replicas) {}

  __device__ void clear() const {
    for (int i = threadIdx.x; i < kPacks * rows_ * replicas_; i += kWideThreads) cells()[i] = {};
  }

  // Rows of other parts are ignored.
  __device__ void add(uint32_t row, const Cell (&values)[kPacks], int sign) const {
    if (row >= static_cast<uint32_t>(rows_)) return;
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      add_atomically(cell(p, row, threadIdx.x), values[p], Sum<T>(sign));
  }

  __device__ Cell total(int pack, int row) const {
    Cell sum = {};
    // Starting at a different replica for each row avoids bank conflicts.
    for (int i = 0; i < replicas_; ++i) sum.add(*cell(pack, row, row + i), 1);
    return sum;
  }

 private:
  __device__ static Cell* cells() { return reinterpret_cast<Cell*>(shared_memory()); }
  __device__ Cell* cell(int pack, int row, int replica) const {
    return cells() + (pack * rows_ + row) * replicas_ + (replica & (replicas_ - 1));
  }

  int rows_;
  int replicas_;
};

// Laid end to end, which is how the splits share them out.
template <int kCount>
struct Pieces {
  int count;
  int64_t ends[kCount];
  Piece all[kCount];
};

template <class T, int kSamples, int kColumns, int kCount>
__global__ void __launch_bounds__(kWideThreads, 1)
    scatter_staged_kernel(Job job, const __grid_constant__ ScatterStagedPlan plan,
                          const __grid_constant__ Pieces<kCount> pieces, TableSource tables,
                          Sink<T> sink) {
  wait_for_earlier_kernels();
  using Sums = SharedSums<T, kSamples>;
  constexpr int kPack = Sums::kPack;
  uint32_t block = blockIdx.x;
  const int part_rows = ceil_div(job.k, plan.parts);
  const int first_row = peel(block, plan.parts) * part_rows;
  const Slice slice(block, job, plan, kSamples);
  const int samples = min(job.samples - slice.sample, int64_t{kSamples});
  const Sums sums(part_rows, plan.replicas);

  const auto add_columns = [&](const Piece& piece, int64_t first, int64_t end) {
    const T* in = piece.in.at<T>(slice.group, slice.sample);
    const int64_t offset = kCount > 1 ? piece.offset : 0;
    const auto column = [&](int i) { return min(first + i * kWideThreads, end - 1); };
    typename Sums::Cell values[kColumns][Sums::kPacks];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
#pragma unroll
      for (int s = 0; s < kSamples; ++s) {
        values[i][s / kPack][s % kPack] =
            widen(in[piece.in.index(0, s < samples ? s : 0, column(i))]);
      }
    }
#pragma unroll 1
    for (int slot = 0; slot < job.c; ++slot) {
      Entry entries[kColumns];
#pragma unroll
      for (int i = 0; i < kColumns; ++i) entries[i] = tables.entry(offset + column(i), slot);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (first + i * kWideThreads < end)
          sums.add(entries[i].row - first_row, values[i], entries[i].sign);
      }
    }
  };

  const auto flush = [&](int row, bool first_time) {
#pragma unroll
    for (int p = 0; p < Sums::kPacks; ++p) {
      const auto total = sums.total(p, row);
#pragma unroll
      for (int s = p * kPack; s < (p + 1) * kPack; ++s) {
        if (s >= samples) break;
        const int64_t index = job.out.index(slice.group, slice.sample + s, first_row + row);
        sink.store(slice.split, index,
                   total[s % kPack] + (first_time ? 0 : sink.partial(slice.split, index)));
      }
    }
  };

  const int64_t split_begin = slice.split * plan.columns_per_split;
  const int64_t split_end = min(split_begin + plan.columns_per_split, job.d);
  for (int64_t begin = split_begin; begin < split_end; begin += plan.flush_columns) {
    const int64_t end = min(begin + plan.flush_columns, split_end);
    sums.clear();
    __syncthreads();
    int own =
        kCount > 1 ? first_true(0, pieces.count, [&](int i) { return pieces.ends[i] > begin; }) : 0;
    do {
      const Piece& piece = pieces.all[own];
      const int64_t start = kCount > 1 ? pieces.ends[own] - piece.d : 0;
      const int64_t stop = kCount > 1 ? min(end - start, piece.d) : end;
      for (int64_t first = max(begin - start, int64_t{0}) + threadIdx.x; first < stop;
           first += kColumns * kWideThreads) {
        add_columns(piece, first, stop);
      }
    } while (kCount > 1 && pieces.ends[own++] < end);
    __syncthreads();
    for (int row = threadIdx.x; row < min(part_rows, job.k - first_row); row += kWideThreads) {
      flush(row, begin == split_begin);
    }
    __syncthreads();
  }
  tables.report();
}

// A thread adds one element into global memory. The sums are doubles because global float atomics
// flush subnormals to zero. Lanes that share a column have neighbouring sums, and so share sectors.
template <class T>
__global__ void __launch_bounds__(kDirectThreads)
    scatter_direct_kernel(Job job, const __grid_constant__ ColumnPlan plan, TableSource tables,
                          View sums) {
  wait_for_earlier_kernels();
  uint64_t index = global_thread();
  const int lane = peel(index, plan.lanes);
  const int64_t column = peel(index, job.d);
  const Slice slice(index, job, plan, plan.lanes);
  const int64_t sample = slice.sample + lane;
  if (slice.split > 0 || sample >= job.samples) return;
  const double value = widen(*job.in.at<T>(slice.group, sample, column));
  for (int slot = 0; slot < job.c; ++slot) {
    const Entry entry = tables.entry(column, slot);
    atomicAdd(sums.at<double>(slice.group, sample, entry.row), value * entry.sign);
  }
  tables.report();
}

// A thread stores one output.
template <class T>
__global__ void __launch_bounds__(kFinishThreads) round_kernel(Job job, View sums, Sink<T> sink) {
  wait_for_earlier_kernels();
  uint64_t group = global_thread();
  const int row = peel(group, job.k);
  const int64_t sample = peel(group, job.samples);
  if (group >= job.groups) return;
  sink.store(0, job.out.index(group, sample, row),
             static_cast<Sum<T>>(*sums.at<double>(group, sample, row)));
}

template <class T>
cudaError_t scatter(const Launch& launch, const ColumnPlan& plan, const TableSource& tables) {
  const Job& job = launch.job;
  const bool is_turned = plan.lanes > 1 && job.out.stride == 1;
  View sums = is_turned ? View{nullptr, job.samples * job.k, 1, job.samples} : job.out;
  sums.data = launch.scratch;
  cudaError_t error = cudaMemsetAsync(sums.data, 0, plan.scratch_bytes, launch.queue.stream);
  if (error == cudaSuccess) error = run_plan(scatter_direct_kernel<T>, launch, plan, tables, sums);
  if (error != cudaSuccess) return error;
  if (!is_turned) return finish<T, double>(launch, 1);
  return enqueue(round_kernel<T>, ceil_div(job.projected_elements(), kFinishThreads),
                 kFinishThreads, 0, launch.queue, job, sums, Sink<T>::output(job));
}

template <class T, int kCount>
cudaError_t scatter(const Launch& launch, const ScatterStagedPlan& plan, const TableSource& tables,
                    const std::vector<Piece>& list) {
  Pieces<kCount> pieces{static_cast<int>(list.size())};
  for (int i = 0; i < pieces.count; ++i) {
    pieces.all[i] = list[i];
    pieces.ends[i] = (i > 0 ? pieces.ends[i - 1] : 0) + list[i].d;
  }
  return with_variant<kScatterStaged>(plan.variant, [&](auto constant) {
    constexpr Variant v = decltype(constant)::value;
    return run_projection<T>(scatter_staged_kernel<T, v.samples, v.items, kCount>, launch, plan,
                             pieces, tables);
  });
}

}  // namespace

cudaError_t run(const Launch& launch, const ColumnPlan& plan, const Tables& tables) {
  return with_dtype(launch.job.dtype, [&](auto element) {
    return scatter<decltype(element)>(launch, plan, TableSource{tables, launch.job.k});
  });
}

cudaError_t run(const Launch& launch, const ScatterStagedPlan& plan, const Tables& tables,
                const std::vector<Piece>& pieces) {
  return with_dtype(launch.job.dtype, [&](auto element) {
    using T = decltype(element);
    if (pieces.size() > 1)
      return scatter<T, kMaxPieces>(launch, plan, TableSource{tables, launch.job.k}, pieces);
    return scatter<T, 1>(launch, plan,
                         TableSource{tables.from_column(pieces[0].offset), launch.job.k}, pieces);
  });
}

}  // namespace sjlt::cuda
