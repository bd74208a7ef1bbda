// The sums of a block that projects lines of a sparse matrix, in shared memory.
#pragma once

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {

// The sums of the chunks that lie within one line, in scratch space.
template <class T>
struct Partials {
  Pack<Sum<T>, 4>* quads;
  int64_t* lines;  // of each chunk, or -1

  Partials(const LinePlan& plan, void* scratch)
      : quads(static_cast<Pack<Sum<T>, 4>*>(scratch)),
        lines(reinterpret_cast<int64_t*>(of(plan, plan.parts, 0))) {}

  SJLT_INLINE Pack<Sum<T>, 4>* of(const LinePlan& plan, int part, int64_t chunk) const {
    return quads + (part * plan.chunks + chunk) * (plan.part_rows / 4);
  }
};

// One part of the rows of a block's lines. Sums start at -0, which no addition can give back, so
// they also tell which rows a term has reached.
template <class T>
class LineSums {
 public:
  using S = Sum<T>;
  using Quad = Pack<S, 4>;

  __device__ static Quad untouched() { return {{-S{0}, -S{0}, -S{0}, -S{0}}}; }

  __device__ LineSums(const LinePlan& plan, int part, int lines)
      : pitch_(plan.part_rows), first_row_(part * plan.part_rows), lines_(lines) {
    for (int i = threadIdx.x; i < lines * pitch_ / 4; i += kLineThreads) quads()[i] = untouched();
  }

  template <class Form>
  __device__ void add_entry(const SparseJob& job, const Form& matrix, int line, int64_t entry,
                            bool only_marks) const {
    const int64_t column = job.pattern.minor[entry];
    const S value = widen(static_cast<const T*>(job.values)[entry]);
    if (!is_below(column, job.d)) return;
    S* own = cells() + line * pitch_;
    matrix.for_each_entry(column, [&](Entry term) {
      const auto row = static_cast<uint32_t>(term.row - first_row_);
      if (row >= pitch_) return;
      if (only_marks) {
        atomicExch(reinterpret_cast<uint32_t*>(own + row + 1) - 1, 0);  // the word with the sign
      } else {
        atomicAdd(own + row, fma(value, S(term.sign), S{0}));  // adding zero turns -0 into +0
      }
    });
  }

  __device__ void save(Quad* partial) const {
    for (int i = threadIdx.x; i < pitch_ / 4; i += kLineThreads) partial[i] = quads()[i];
  }

  // After folding, a line's sums are in its first chunk and at the start of each later bundle.
  __device__ void add_saved(int line, const Quad* partials, Range chunks) const {
    const int width = pitch_ / 4;
    for (int i = threadIdx.x; i < width; i += kLineThreads) {
      Quad sum = partials[chunks.begin * width + i];
#pragma unroll 4
      for (int64_t chunk = round_up(chunks.begin + 1, kChunksPerBundle); chunk < chunks.end;
           chunk += kChunksPerBundle) {
        sum.add(Quad{partials[chunk * width + i]}, 1);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) atomicAdd(cells() + line * pitch_ + 4 * i + j, sum[j]);
    }
  }

  template <class Out>
  __device__ void write_dense(Out* out, int k, S scale) const {
    const int rows = min(pitch_, k - first_row_);
    const auto rounded = [&](S sum) { return narrow<Out>(fma(sum, scale, S{0})); };
    out += first_row_;
    // Several lines only share a block that holds all their rows, so the block's output is one run.
    if (k % 4 != 0) {
      for (int i = threadIdx.x; i < lines_ * rows; i += kLineThreads) {
        out[i] = rounded(cells()[i / rows * pitch_ + i % rows]);
      }
      return;
    }
    for (int i = threadIdx.x; i < lines_ * rows / 4; i += kLineThreads) {
      const Quad sums = quads()[i];
      reinterpret_cast<Pack<Out, 4>*>(out)[i] = {
          {rounded(sums[0]), rounded(sums[1]), rounded(sums[2]), rounded(sums[3])}};
    }
  }

  // A warp counts or packs a segment at a time. Each lane looks at 16 rows in a row.
  template <class Out>
  __device__ void write_sparse(const LineSink& sink, int64_t first_line, int k) const {
    constexpr int kLaneRows = kSegmentRows / kWarp;
    const int rows = min(pitch_, k - first_row_);
    const int segments = ceil_div(rows, kSegmentRows);
    const int lane = threadIdx.x % kWarp;
    for (int i = threadIdx.x / kWarp; i < lines_ * segments; i += kLineThreads / kWarp) {
      int line = i;
      const int segment = peel(line, segments);
      int64_t& start = sink.starts[(first_line + line) * ceil_div(int64_t{k}, kSegmentRows) +
                                   first_row_ / kSegmentRows + segment];
      const bool fills = sink.mode == LineSink::Mode::kFill;
      const int64_t first_entry = fills ? start : 0;
      const int first = segment * kSegmentRows + lane * kLaneRows;
      const S* own = cells() + line * pitch_ + first;
      uint32_t reached = 0;
#pragma unroll
      for (int turn = 0; turn < kLaneRows / 4; ++turn) {
        const int quad = (turn + lane / 2) % (kLaneRows / 4);  // in different banks
        if (first + 4 * quad < rows)
          reached |= reached_in(reinterpret_cast<const Quad*>(own)[quad]) << 4 * quad;
      }
      int through = __popc(reached);
#pragma unroll
      for (int apart = 1; apart < kWarp; apart *= 2) {
        const int before = __shfl_up_sync(~0U, through, apart);
        if (lane >= apart) through += before;
      }
      if (!fills && lane == kWarp - 1) start = through;
      for (int64_t entry = first_entry + through - __popc(reached); fills && reached != 0;
           reached &= reached - 1, ++entry) {
        const int row = __ffs(reached) - 1;
        static_cast<Out*>(sink.values)[entry] = narrow<Out>(own[row] * static_cast<S>(sink.scale));
        sink.rows.set(entry, first_row_ + first + row);
      }
    }
  }

 private:
  __device__ static S* cells() { return reinterpret_cast<S*>(shared_memory()); }
  __device__ static Quad* quads() { return reinterpret_cast<Quad*>(shared_memory()); }

  __device__ static uint32_t reached_in(const Quad sums) {
    using Bits = std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>;
    uint32_t reached = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      reached |= (bit_cast<Bits>(sums[j]) != bit_cast<Bits>(-S{0}) ? 1 : 0) << j;
    return reached;
  }

  int pitch_;
  int first_row_;
  int lines_;
};

}  // namespace sjlt::cuda
