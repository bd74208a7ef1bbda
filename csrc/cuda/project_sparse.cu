// The projection of sparse input: a scatter-add, into shared memory where each line is a sample.
#include "cuda/columns.cuh"

namespace sjlt::cuda {
namespace {

__global__ void check_pattern_kernel(Pattern pattern, bool* flawed) {
  wait_for_earlier_kernels();
  bool sound = true;
#pragma unroll 4
  for (int64_t i = global_thread(); i < pattern.checks(); i += int64_t{gridDim.x} * blockDim.x) {
    sound &= pattern.is_sound(i);
  }
  if (!sound && flawed != nullptr) *flawed = true;
  assert((sound || flawed != nullptr) && "sjlt: the sparse tensor is malformed");
}

// One part of the rows of a block's lines. Sums start at -0, which no addition can give back, so
// they also tell which rows a term has reached.
template <class T>
class LineSums {
 public:
  using S = Sum<T>;
  using Quad = Pack<S, 4>;

  __device__ LineSums(const LinePlan& plan, int part, int lines)
      : pitch_(plan.part_rows), first_row_(part * plan.part_rows), lines_(lines) {
    for (int i = threadIdx.x; i < lines * pitch_ / 4; i += kLineThreads) quads()[i] = untouched();
  }

  template <class Form>
  __device__ void add_entry(const SparseJob& job, const Form& matrix, int line,
                            int64_t entry) const {
    const int64_t column = job.pattern.places[entry];
    const S value = widen(static_cast<const T*>(job.values)[entry]);
    if (!is_below(column, job.d)) return;
    for (int band = 0; band < job.c; ++band) {
      const Entry term = matrix.entry(column, band);
      const auto row = static_cast<uint32_t>(term.row - first_row_);
      // Adding zero turns -0 into +0.
      if (row < pitch_) atomicAdd(cells() + line * pitch_ + row, fma(value, S(term.sign), S{0}));
    }
  }

  __device__ void save(Quad* partial) const {
    for (int i = threadIdx.x; i < pitch_ / 4; i += kLineThreads) partial[i] = quads()[i];
  }

  __device__ void add_saved(int line, const Quad* partials, Range chunks) const {
    const int width = pitch_ / 4;
    const int lanes = max(1, kLineThreads / width);
    for (int i = threadIdx.x; i < width * lanes; i += kLineThreads) {
      Quad sum = untouched();
#pragma unroll 4
      for (int64_t chunk = chunks.begin + i / width; chunk < chunks.end; chunk += lanes) {
        sum.add(Quad{partials[chunk * width + i % width]}, 1);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) atomicAdd(cells() + line * pitch_ + i % width * 4 + j, sum[j]);
    }
  }

  template <class Out>
  __device__ void write_dense(Out* out, int k, S scale) const {
    const int rows = min(pitch_, k - first_row_);
    const auto rounded = [&](S sum) { return narrow<Out>(fma(sum, scale, S{0})); };
    out += first_row_;
    if (k % 4 != 0) {
      for (int i = threadIdx.x; i < lines_ * rows; i += kLineThreads) {
        out[i] = rounded(cells()[i / rows * pitch_ + i % rows]);
      }
      return;
    }
    // Several lines only share a block that holds all their rows, so the block's output is one run.
    for (int i = threadIdx.x; i < lines_ * rows / 4; i += kLineThreads) {
      const Quad sums = quads()[i];
      reinterpret_cast<Pack<Out, 4>*>(out)[i] = {
          {rounded(sums[0]), rounded(sums[1]), rounded(sums[2]), rounded(sums[3])}};
    }
  }

  // A warp counts or packs a segment at a time.
  template <class Out>
  __device__ void write_sparse(const LineSink& sink, int64_t first_line, int k) const {
    const int rows = min(pitch_, k - first_row_);
    const int segments = ceil_div(rows, kSegmentRows);
    const int lane = threadIdx.x % kWarp;
    for (int i = threadIdx.x / kWarp; i < lines_ * segments; i += kLineThreads / kWarp) {
      const int line = i / segments;
      const int first = i % segments * kSegmentRows;
      int64_t& start = sink.starts[(first_line + line) * ceil_div(int64_t{k}, kSegmentRows) +
                                   (first_row_ + first) / kSegmentRows];
      const bool fills = sink.mode == LineSink::Mode::kFill;
      int64_t next = fills ? start : 0;
      for (int row = first + lane; row - lane < min(first + kSegmentRows, rows); row += kWarp) {
        const S sum = row < rows ? cells()[line * pitch_ + row] : -S{0};
        const bool reached = sum != 0 || !signbit(sum);
        const uint32_t votes = __ballot_sync(~0U, reached);
        if (fills && reached) {
          const int64_t entry = next + __popc(votes & ((1U << lane) - 1));
          static_cast<Out*>(sink.values)[entry] = narrow<Out>(sum * static_cast<S>(sink.scale));
          sink.rows.set(entry, first_row_ + row);
        }
        next += __popc(votes);
      }
      if (!fills && lane == 0) start = next;
    }
  }

 private:
  __device__ static Quad untouched() { return {{-S{0}, -S{0}, -S{0}, -S{0}}}; }
  __device__ static S* cells() { return reinterpret_cast<S*>(shared_memory()); }
  __device__ static Quad* quads() { return reinterpret_cast<Quad*>(shared_memory()); }

  int pitch_;
  int first_row_;
  int lines_;
};

// Pattern::line_of, with the whole block probing at once.
__device__ int64_t find_line(const Pattern& pattern, int64_t entry) {
  int64_t first = 0;
  for (int64_t count = pattern.lines; count > 1;) {
    count = ceil_div(count, kLineThreads);
    const int64_t line = first + threadIdx.x * count;
    const bool reached = threadIdx.x > 0 && line < pattern.lines && pattern.by_line[line] <= entry;
    first += __syncthreads_count(reached) * count;
  }
  return first;
}

template <class T, class Source>
__global__ void __launch_bounds__(kLineThreads)
    project_chunks_kernel(SparseJob job, LinePlan plan, Source source,
                          typename LineSums<T>::Quad* partials) {
  wait_for_earlier_kernels();
  uint32_t part = blockIdx.x;
  const int64_t begin = peel(part, plan.chunks) * plan.chunk_size;
  const int64_t end = begin + plan.chunk_size;
  if (job.pattern.by_line[find_line(job.pattern, begin) + 1] < end) return;
  const LineSums<T> sums(plan, part, 1);
  const auto& matrix = source.open();
  __syncthreads();
  for (int64_t entry = begin + threadIdx.x; entry < end; entry += kLineThreads) {
    sums.add_entry(job, matrix, 0, entry);
  }
  __syncthreads();
  sums.save(partials + int64_t{blockIdx.x} * (plan.part_rows / 4));
  source.report();
}

template <class T, class Source>
__global__ void __launch_bounds__(kLineThreads, sizeof(T) < 8 ? 1536 / kLineThreads : 4)
    project_lines_kernel(SparseJob job, LinePlan plan, Source source, LineSink sink,
                         const typename LineSums<T>::Quad* partials) {
  __shared__ int64_t starts[kMaxLinesPerBlock + 1];
  uint32_t block = blockIdx.x;
  const int part = peel(block, plan.parts);
  const int64_t first_line = int64_t{block} * plan.lines;
  const int lines = min(int64_t{plan.lines}, job.pattern.lines - first_line);
  const LineSums<T> sums(plan, part, lines);
  wait_for_earlier_kernels();
  if (threadIdx.x <= lines) starts[threadIdx.x] = job.pattern.start(first_line + threadIdx.x);
  const auto& matrix = source.open();
  __syncthreads();

  const auto add_entries = [&](int64_t begin, int64_t end) {
    for (int64_t entry = begin + threadIdx.x; entry < end; entry += kLineThreads) {
      const int line = first_true(0, lines - 1, [&](int i) { return starts[i + 1] > entry; });
      sums.add_entry(job, matrix, line, entry);
    }
  };
  int64_t done = starts[0];
  for (int line = starts[lines] - done < plan.chunk_size ? lines : 0; line < lines; ++line) {
    const Range chunks = whole_chunks({starts[line], starts[line + 1]}, plan.chunk_size);
    if (chunks.end == 0) continue;
    add_entries(done, chunks.begin * plan.chunk_size);
    sums.add_saved(line, partials + part * plan.chunks * (plan.part_rows / 4), chunks);
    done = chunks.end * plan.chunk_size;
  }
  add_entries(done, starts[lines]);
  __syncthreads();

  const auto write = [&](auto element) {
    using Out = decltype(element);
    if (sink.mode == LineSink::Mode::kDense) {
      sums.write_dense(static_cast<Out*>(sink.values) + first_line * job.k, job.k, sink.scale);
    } else {
      sums.template write_sparse<Out>(sink, first_line, job.k);
    }
  };
  std::is_same_v<T, Sum<T>> || sink.unrounded ? write(Sum<T>{}) : write(T{});
  source.report();
}

// The sums are doubles because global float atomics flush subnormals to zero.
template <class T, class Source>
__global__ void scatter_entries_kernel(SparseJob job, Source source, ScatterSink sink) {
  wait_for_earlier_kernels();
  const Pattern& pattern = job.pattern;
  const int64_t entry = global_thread();
  if (entry >= pattern.entries) return;
  const int64_t place = pattern.places[entry];
  const double value = widen(static_cast<const T*>(job.values)[entry]);
  const int64_t line = pattern.line_of(entry);
  if (!is_below(line, pattern.lines) || !is_below(place, pattern.length)) return;
  const auto& matrix = source.open();
  double* sums = sink.sums + (sink.samples_are_lines ? line : place) * sink.sample_stride;
  for (int band = 0; band < job.c; ++band) {
    const Entry term = matrix.entry(sink.samples_are_lines ? place : line, band);
    atomicAdd(sums + term.row * sink.row_stride, value * term.sign);
  }
  source.report();
}

// Calls body(element, source) with the job's element type and form of the matrix.
template <class Body>
cudaError_t with_types(const SparseJob& job, const Matrix& matrix, const Body& body) {
  return with_dtype(job.dtype, [&](auto element) {
    if (const Seed* seed = std::get_if<Seed>(&matrix)) {
      return body(element, SeededSource{{job.d, job.k, job.c, seed->offset}, *seed});
    }
    return body(element, TableSource{std::get<Tables>(matrix), job.k});
  });
}

}  // namespace

cudaError_t check_pattern(const Pattern& pattern, bool* flawed, const Queue& queue) {
  const int64_t blocks = clamp(ceil_div(pattern.checks(), 4 * kLineThreads), 1, 1 << 16);
  return enqueue(check_pattern_kernel, blocks, kLineThreads, 0, queue, pattern, flawed);
}

cudaError_t project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink,
                          const LinePlan& plan, void* scratch, const Queue& queue) {
  return with_types(job, matrix, [&](auto element, auto source) {
    using Source = decltype(source);
    using T = decltype(element);
    auto* partials = static_cast<typename LineSums<T>::Quad*>(scratch);
    const int line_bytes = plan.part_rows * sizeof(Sum<T>);
    if (plan.chunks > 0) {
      const cudaError_t error =
          enqueue(project_chunks_kernel<T, Source>, plan.chunks * plan.parts, kLineThreads,
                  line_bytes, queue, job, plan, source, partials);
      if (error != cudaSuccess) return error;
    }
    return enqueue(project_lines_kernel<T, Source>,
                   ceil_div(job.pattern.lines, plan.lines) * plan.parts, kLineThreads,
                   plan.lines * line_bytes, queue, job, plan, source, sink, partials);
  });
}

cudaError_t scatter_entries(const SparseJob& job, const Matrix& matrix, const ScatterSink& sink,
                            const Queue& queue) {
  return with_types(job, matrix, [&](auto element, auto source) {
    using Source = decltype(source);
    return enqueue(scatter_entries_kernel<decltype(element), Source>,
                   ceil_div(job.pattern.entries, kLineThreads), kLineThreads, 0, queue, job, source,
                   sink);
  });
}

}  // namespace sjlt::cuda
