// A product with a small matrix, in either form and either direction, for many samples.
//
// A first kernel lists the terms of each output. A block of the second holds the whole input of
// its samples in shared memory, with a line of 128 bytes for each position:
//
//   line p:   | cell 0 ^ p | cell 1 ^ p | ... | cell 7 ^ p |     a cell has 16 bytes of samples
//
// Eight neighbouring threads share an output and read one line together, so no term meets a bank
// conflict. Ordering the cells by p mod 8 spares the copies theirs.
#include "cuda/common/columns.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kCells = SmallPlan::kLineBytes / 16;

__device__ __forceinline__ uint32_t cell_of(uint32_t position, uint32_t cell) {
  return position * kCells + (cell ^ position % kCells);
}

// The top half is the sign as a bfloat16, which holds any int8. The rest names the first cell.
__device__ __forceinline__ uint32_t term_of(uint32_t position, int sign) {
  return __float_as_uint(sign) | cell_of(position, 0);
}

template <class Source>
__global__ void __launch_bounds__(kWideThreads)
    list_columns_kernel(Job job, SmallPlan plan, Source source, uint32_t* terms) {
  wait_for_earlier_kernels();
  uint32_t column = global_thread();
  const int slot = peel(column, job.c);
  if (column >= job.d) return;
  const Entry entry = source.open().entry(column, slot);
  terms[column * plan.pitch + slot] = term_of(entry.row, entry.sign);
  source.report();
}

// Each warp looks through all entries for those of its row.
template <class Source>
__global__ void __launch_bounds__(kWideThreads)
    list_rows_kernel(Job job, SmallPlan plan, Source source, uint32_t* terms, int* counts) {
  wait_for_earlier_kernels();
  auto* entries = reinterpret_cast<uint2*>(shared_memory());
  const int size = job.d * job.c;
  const auto& matrix = source.open();
  for (int i = threadIdx.x; i < size; i += kWideThreads) {
    const Entry entry = matrix.entry(i / job.c, i % job.c);
    entries[i] = {static_cast<uint32_t>(entry.row), term_of(i / job.c, entry.sign)};
  }
  __syncthreads();
  const int lane = threadIdx.x % kWarp;
  const uint32_t row = global_thread() / kWarp;
  int count = 0;
#pragma unroll 4
  for (int first = 0; first < size; first += kWarp) {
    const uint2 entry = entries[min(first + lane, size - 1)];
    const bool is_own = first + lane < size && entry.x == row;
    const uint32_t lanes = __ballot_sync(~0U, is_own);
    if (is_own) terms[row * plan.pitch + count + __popc(lanes & ((1U << lane) - 1))] = entry.y;
    count += __popc(lanes);
  }
  if (lane == 0 && row < job.k) counts[row] = count;
  source.report();
}

template <class T, int kPack>
__device__ __forceinline__ void load_lines(const T* in, int64_t stride, int samples, int inputs,
                                           Pack<T, kPack>* cells) {
  constexpr int kInFlight = 4;
  const uint32_t reciprocal = ceil_div(1 << 28, inputs);  // exact for numbers so small
#pragma unroll 1
  for (int first = threadIdx.x; first < kCells * inputs; first += kInFlight * blockDim.x) {
    Pack<T, kPack> values[kInFlight];
    uint32_t places[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t number = first + i * blockDim.x;
      const int cell = number < kCells * inputs ? number * reciprocal >> 28 : kCells;
      const int position = number - cell * inputs;
      places[i] = cell_of(position, cell);
      const T* source = in + cell * kPack * stride + position;
      const int left = samples - cell * kPack;
#pragma unroll
      for (int s = 0; s < kPack; ++s, source += stride) values[i][s] = s < left ? *source : T{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x < kCells * inputs) cells[places[i]] = values[i];
    }
  }
}

// A block that has its SM to itself leaves memory idle while it adds. So it asks for the input of
// the block that will take its place.
template <class T>
__device__ __forceinline__ void prefetch_later_block(const Job& job, const SmallPlan& plan,
                                                     int inputs) {
  constexpr int kSamples = SmallPlan::kLineBytes / sizeof(T);
  if (plan.blocks_ahead == 0 || threadIdx.x >= kSamples) return;
  const Slice later(blockIdx.x + plan.blocks_ahead, job, plan, kSamples);
  if (later.split < plan.splits && later.sample + threadIdx.x < job.samples)
    prefetch(job.in.at<T>(later.group, later.sample + threadIdx.x), inputs * sizeof(T));
}

// Without `counts`, each output has c terms. The threads are a power of two.
template <class T>
__global__ void __launch_bounds__(kWideThreads, 1)
    small_kernel(const __grid_constant__ Job job, const __grid_constant__ SmallPlan plan,
                 const uint32_t* terms, const int* counts, Sum<T> scale) {
  constexpr int kPack = 16 / sizeof(T);
  using Terms = Pack<uint32_t, SmallPlan::kTermsPerLoad>;
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, kCells * kPack);
  const int samples = min(job.samples - slice.sample, int64_t{kCells * kPack});
  const int inputs = plan.transposed ? job.k : job.d;
  const int begin = slice.split * plan.outputs_per_split;
  const int end = min(int64_t{begin} + plan.outputs_per_split, plan.transposed ? job.d : job.k);
  auto* cells = reinterpret_cast<Pack<T, kPack>*>(shared_memory());
  load_lines(job.in.at<T>(slice.group, slice.sample), job.in.sample_stride, samples, inputs, cells);

  prefetch_later_block<T>(job, plan, inputs);

  const int step = blockDim.x / kCells;
  const int own = threadIdx.x / kCells;
  const uint32_t own_cell = threadIdx.x % kCells;
  // Results pass through lines too, after which neighbouring threads hold neighbouring outputs.
  const int stored = threadIdx.x & (step - 1);
  const int stored_cell = threadIdx.x / step;
  const int stored_samples = samples - stored_cell * kPack;
  T* out = job.out.at<T>(slice.group, slice.sample + stored_cell * kPack, stored);
  const auto terms_of = [&](int output) {
    return reinterpret_cast<const Terms*>(terms + min(output, end - 1) * plan.pitch);
  };
  Terms next = *terms_of(begin + own);
  __syncthreads();
#pragma unroll 1
  for (int first = begin, buffer = 0; first < end; first += step, buffer ^= blockDim.x) {
    const Terms* later = terms_of(first + own);
    int left = first + own >= end ? 0 : (counts ? counts[first + own] : job.c);
    Pack<Sum<T>, kPack> sums = {};
#pragma unroll 1
    do {
      const Terms now = next;
      next = *(left > plan.kTermsPerLoad ? ++later : terms_of(first + step + own));
#pragma unroll
      for (int i = 0; i < plan.kTermsPerLoad; ++i) {
        if (i < left)
          sums.add_from(cells + (now[i] & 0xffff ^ own_cell), __uint_as_float(now[i] & 0xffff0000));
      }
      left -= plan.kTermsPerLoad;
    } while (left > 0);

    Pack<T, kPack> values;
#pragma unroll
    for (int s = 0; s < kPack; ++s) values[s] = narrow<T>(sums[s] * scale);
    auto* results = cells + kCells * inputs + buffer;
    results[cell_of(own, own_cell)] = values;
    __syncthreads();
    if (first + stored >= end) continue;
    values = results[cell_of(stored, stored_cell)];
    T* target = out + first;
#pragma unroll
    for (int s = 0; s < kPack; ++s, target += job.out.sample_stride) {
      if (s < stored_samples) *target = values[s];
    }
  }
}

}  // namespace

cudaError_t run(const Launch& launch, const SmallPlan& plan, const Matrix& matrix) {
  const Job& job = launch.job;
  auto* terms = static_cast<uint32_t*>(launch.scratch);
  int* counts = plan.transposed ? nullptr : static_cast<int*>(launch.scratch) + job.k * plan.pitch;
  return with_types(job, matrix, [&](auto element, auto source) {
    using T = decltype(element);
    const cudaError_t error =
        plan.transposed
            ? enqueue(list_columns_kernel<decltype(source)>,
                      ceil_div(job.d * job.c, kDirectThreads), kDirectThreads, 0, launch.queue, job,
                      plan, source, terms)
            : enqueue(list_rows_kernel<decltype(source)>, ceil_div(job.k, kWideThreads / kWarp),
                      kWideThreads, plan.kEntryBytes * job.d * job.c, launch.queue, job, plan,
                      source, terms, counts);
    if (error != cudaSuccess) return error;
    return run_plan(small_kernel<T>, launch, plan, terms, counts, static_cast<Sum<T>>(job.scale()));
  });
}

}  // namespace sjlt::cuda
