// The projection of sparse input: a scatter-add, into shared memory where each line is a sample.
#include "cuda/common/columns.cuh"
#include "cuda/sparse/line_sums.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kChecksPerBlock = 16 * kLineThreads;

// Copies those of `count` indices that the block has just checked, which the cache still holds.
__device__ __forceinline__ void copy_share(Indices source, Indices target, int64_t count) {
  const int64_t first = int64_t{blockIdx.x} * kChecksPerBlock;
  const int own = clamp(count - first, 0, kChecksPerBlock);
  const auto copy = [&](auto index) {
    const auto* from = static_cast<const decltype(index)*>(source.data) + first;
    auto* to = static_cast<decltype(index)*>(target.data) + first;
#pragma unroll 4
    for (int i = threadIdx.x; i < own; i += kLineThreads) to[i] = __ldg(from + i);
  };
  source.wide ? copy(int64_t{}) : copy(int32_t{});
}

__global__ void check_pattern_kernel(Pattern pattern, IndexCopies copies, bool* flawed) {
  wait_for_earlier_kernels();
  const int64_t first = int64_t{blockIdx.x} * kChecksPerBlock;
  const bool sound = pattern.is_sound(first + threadIdx.x, first + kChecksPerBlock, kLineThreads);
  if (!sound && flawed != nullptr) *flawed = true;
  assert((sound || flawed != nullptr) && "sjlt: the sparse tensor is malformed");
  if (copies.minor.data == nullptr) return;
  copy_share(pattern.major, copies.major, pattern.lines + 1);
  copy_share(pattern.minor, copies.minor, pattern.entries);
}

// Pattern::line_of, with the whole block probing at once.
__device__ int64_t find_line(const Pattern& pattern, int64_t entry) {
  int64_t first = 0;
  for (int64_t count = pattern.lines; count > 1;) {
    count = ceil_div(count, kLineThreads);
    const int64_t line = first + threadIdx.x * count;
    const bool reached = threadIdx.x > 0 && line < pattern.lines && pattern.major[line] <= entry;
    first += __syncthreads_count(reached) * count;
  }
  return first;
}

// Each opens the matrix, and synchronises the block. Keys that come from shared memory are ones
// that the compiler cannot derive again for every term, as it otherwise does to save registers.
__device__ __forceinline__ SeededMatrix open_together(const SeededSource<Tiling>& source) {
  __shared__ uint64_t words[sizeof(SeededMatrix) / 8];
  auto* matrix = reinterpret_cast<SeededMatrix*>(words);
  if (threadIdx.x == kLineThreads - 1) *matrix = source.open();
  __syncthreads();
  return *matrix;
}
__device__ __forceinline__ const TableSource& open_together(const TableSource& source) {
  __syncthreads();
  return source;
}

template <class T, class Source>
__global__ void __launch_bounds__(kLineThreads)
    project_chunks_kernel(SparseJob job, LinePlan plan, Source source, Partials<T> partials) {
  wait_for_earlier_kernels();
  uint32_t part = blockIdx.x;
  const int64_t chunk = peel(part, plan.chunks);
  const int64_t begin = chunk * plan.chunk_size;
  const int64_t end = begin + plan.chunk_size;
  const int64_t line = find_line(job.pattern, begin);
  const bool is_whole = job.pattern.major[line + 1] >= end;
  if (part == 0 && threadIdx.x == 0) partials.lines[chunk] = is_whole ? line : -1;
  if (!is_whole) return;
  const LineSums<T> sums(plan, part, 1);
  const auto& matrix = open_together(source);
  for (int64_t entry = begin + threadIdx.x; entry < end; entry += kLineThreads) {
    sums.add_entry(job, matrix, 0, entry, false);
  }
  __syncthreads();
  sums.save(partials.of(plan, part, chunk));
  source.report();
}

// Within each bundle, adds up the chunks of a line into the first of them. Else the one block that
// owns a very long line would have to read them all.
template <class T>
__global__ void __launch_bounds__(kLineThreads)
    fold_chunks_kernel(LinePlan plan, Partials<T> partials) {
  wait_for_earlier_kernels();
  uint32_t part = blockIdx.x;
  const int width = plan.part_rows / 4;
  const int quad = peel(part, ceil_div(width, kLineThreads)) * kLineThreads + threadIdx.x;
  const int64_t first = peel(part, ceil_div(plan.chunks, kChunksPerBundle)) * kChunksPerBundle;
  static_assert(kChunksPerBundle == kWarp);
  const int64_t own = first + threadIdx.x % kWarp;
  const int64_t line = own < plan.chunks ? partials.lines[own] : -1;
  const uint32_t whole = __ballot_sync(~0U, line >= 0);
  const uint32_t continues = __ballot_sync(~0U, line == __shfl_up_sync(~0U, line, 1)) & whole & ~1U;
  if (quad >= width) return;
  auto* quads = partials.of(plan, part, first) + quad;
  for (uint32_t heads = continues >> 1 & ~continues; heads != 0; heads &= heads - 1) {
    const int head = __ffs(heads) - 1;
    const int count = __ffs(~(continues >> head >> 1));
    auto sum = LineSums<T>::untouched();
#pragma unroll 8
    for (int i = head; i < head + count; ++i) sum.add(Pack<Sum<T>, 4>{quads[i * width]}, 1);
    quads[head * width] = sum;
  }
}

template <class T, class Source>
__global__ void __launch_bounds__(kLineThreads, sizeof(T) < 8 ? 1536 / kLineThreads : 4)
    project_lines_kernel(SparseJob job, LinePlan plan, Source source, LineSink sink,
                         Partials<T> partials) {
  __shared__ int64_t starts[kMaxLinesPerBlock + 1];
  uint32_t block = blockIdx.x;
  const int part = peel(block, plan.parts);
  const int64_t first_line = int64_t{block} * plan.lines;
  const int lines = min(int64_t{plan.lines}, job.pattern.lines - first_line);
  const LineSums<T> sums(plan, part, lines);
  wait_for_earlier_kernels();
  if (threadIdx.x <= lines) starts[threadIdx.x] = job.pattern.start(first_line + threadIdx.x);
  const auto& matrix = open_together(source);

  const auto add_entries = [&](int64_t begin, int64_t end) {
    for (int64_t entry = begin + threadIdx.x; entry < end; entry += kLineThreads) {
      const int line = first_true(0, lines - 1, [&](int i) { return starts[i + 1] > entry; });
      sums.add_entry(job, matrix, line, entry, sink.mode == LineSink::Mode::kCount);
    }
  };
  int64_t done = starts[0];
  for (int line = starts[lines] - done < plan.chunk_size ? lines : 0; line < lines; ++line) {
    const Range chunks = whole_chunks({starts[line], starts[line + 1]}, plan.chunk_size);
    if (chunks.end == 0) continue;
    add_entries(done, chunks.begin * plan.chunk_size);
    sums.add_saved(line, partials.of(plan, part, 0), chunks);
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
  const int64_t minor = pattern.minor[entry];
  const double value = widen(static_cast<const T*>(job.values)[entry]);
  const int64_t line = pattern.line_of(entry);
  if (!is_below(line, pattern.lines) || !is_below(minor, pattern.length)) return;
  const auto& matrix = source.open();
  double* sums = sink.sums + (sink.samples_are_lines ? line : minor) * sink.sample_stride;
  matrix.for_each_entry(sink.samples_are_lines ? minor : line, [&](Entry term) {
    atomicAdd(sums + term.row * sink.row_stride, value * term.sign);
  });
  source.report();
}

}  // namespace

cudaError_t check_pattern(const Pattern& pattern, const IndexCopies& copies, bool* flawed,
                          const Queue& queue) {
  // The starts are one more than the lines.
  const int64_t blocks = ceil_div(pattern.checks() + 1, kChecksPerBlock);
  return enqueue(check_pattern_kernel, blocks, kLineThreads, 0, queue, pattern, copies, flawed);
}

cudaError_t project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink,
                          const LinePlan& plan, void* scratch, const Queue& queue) {
  return with_types(job, matrix, [&](auto element, auto source) {
    using Source = decltype(source);
    using T = decltype(element);
    const Partials<T> partials(plan, scratch);
    const int line_bytes = plan.part_rows * sizeof(Sum<T>);
    if (plan.chunks > 0) {
      cudaError_t error = enqueue(project_chunks_kernel<T, Source>, plan.chunks * plan.parts,
                                  kLineThreads, line_bytes, queue, job, plan, source, partials);
      if (error != cudaSuccess) return error;
      const int64_t blocks = ceil_div(plan.chunks, kChunksPerBundle) * plan.parts *
                             ceil_div(plan.part_rows / 4, kLineThreads);
      error = enqueue(fold_chunks_kernel<T>, blocks, kLineThreads, 0, queue, plan, partials);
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
