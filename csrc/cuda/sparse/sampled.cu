// The sampled product. Eight lanes, an octet, share the dot products of eight entries, so each load
// covers 128 bytes of a row.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kOctet = 8;

template <class T>
using Word = Pack<T, 16 / sizeof(T)>;

template <class T>
__device__ __forceinline__ Word<T> load(const Word<T>* source) {
  return bit_cast<Word<T>>(*reinterpret_cast<const int4*>(source));
}

template <class T>
__device__ __forceinline__ void add_dot(Sum<T>& sum, const Word<T>& a, const Word<T>& b) {
#pragma unroll
  for (int i = 0; i < 16 / sizeof(T); ++i) sum = fma(widen(a[i]), widen(b[i]), sum);
}

template <class T>
__device__ __forceinline__ const Word<T>* row_of(const View& view, int64_t group, int64_t row) {
  return reinterpret_cast<const Word<T>*>(view.at<T>(group, row));
}

template <int kLanes = kOctet, class Value>
__device__ __forceinline__ Value from_lane(Value value, int lane) {
  return __shfl_sync(~0U, value, lane, kLanes);
}

// Gives lane i the octet's total of sums[i]. Halving the sums at each step takes 7 shuffles,
// not 24.
template <class S>
__device__ __forceinline__ S own_total(S (&sums)[kOctet]) {
#pragma unroll
  for (int half = kOctet / 2; half > 0; half /= 2) {
    const bool upper = (threadIdx.x & half) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const S low = sums[i];
      const S high = sums[i + half];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, half);
    }
  }
  return sums[0];
}

// A thread for each entry, whatever the lengths of the lines. Both rows come from global memory.
template <class T>
__global__ void __launch_bounds__(kDirectThreads, 4)
    sample_direct_kernel(SampledJob job, int64_t blocks_per_group, int64_t words) {
  wait_for_earlier_kernels();
  const Pattern& pattern = job.pattern;
  uint32_t group = blockIdx.x;
  const int64_t own = peel(group, blocks_per_group) * kDirectThreads + threadIdx.x;
  const int64_t entry = min(own, pattern.entries - 1);
  const int64_t minor = clamp(pattern.minor[entry], 0, pattern.length - 1);
  const int64_t line = pattern.line_of(entry);

  const Word<T>* a[kOctet];
  const Word<T>* b[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    a[i] = row_of<T>(job.a, group, from_lane(line, i));
    b[i] = row_of<T>(job.b, group, from_lane(minor, i));
  }
  Sum<T> sums[kOctet] = {};
#pragma unroll 1
  for (int64_t word = threadIdx.x % kOctet; word < words; word += kOctet) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      add_dot<T>(sums[i], load<T>(a[i] + word), load<T>(b[i] + word));
  }
  const T total = narrow<T>(own_total(sums));
  if (own == entry) static_cast<T*>(job.out)[group * pattern.entries + entry] = total;
}

// Up to eight entries of one line, one for each of the first lanes of a team.
struct Turn {
  int owner;  // the lane whose line it is
  int count;
  int64_t entry;
  int64_t minor;
};

// The next entries of the first of the team's lines that has any left.
template <int kLanes>
__device__ __forceinline__ Turn take_turn(const Pattern& pattern, Range& own) {
  const int lane = threadIdx.x % kLanes;
  const uint32_t pending = __ballot_sync(~0U, own.begin < own.end) >> (threadIdx.x % kWarp - lane);
  Turn turn;
  turn.owner = (__ffs(pending & ~0U >> (kWarp - kLanes)) - 1) & (kLanes - 1);
  turn.count =
      from_lane<kLanes>(static_cast<int>(clamp(own.end - own.begin, 0, kOctet)), turn.owner);
  turn.entry = from_lane<kLanes>(own.begin, turn.owner) + lane;
  turn.minor = lane < turn.count ? pattern.minor[turn.entry] : 0;
  if (lane == turn.owner) own.begin += turn.count;
  return turn;
}

// A block keeps a panel of b's rows in shared memory, and each thread finds one line's entries in
// it. Bisection cuts any line into disjoint stretches, so unsorted indices only cost time. Teams
// are octets, or for long rows whole warps, which can skip the entries that a turn lacks.
template <class T, int kLanes>
__global__ void __launch_bounds__(kPanelThreads, 1)
    sample_panel_kernel(SampledJob job, PanelPlan plan, int words) {
  wait_for_earlier_kernels();
  const Pattern& pattern = job.pattern;
  uint32_t group = blockIdx.x;
  const int64_t first_minor = peel(group, ceil_div(pattern.length, plan.width)) * plan.width;
  const int64_t line = peel(group, ceil_div(pattern.lines, plan.lines)) * plan.lines + threadIdx.x;
  const int rows = min(int64_t{plan.width}, pattern.length - first_minor);
  auto* panel = reinterpret_cast<Word<T>*>(shared_memory());
  for (int i = threadIdx.x; i < rows * words; i += kPanelThreads) {
    const Word<T>* source = row_of<T>(job.b, group, first_minor + i / words) + i % words;
    start_copy(shared_address() + 16 * i, reinterpret_cast<const char*>(source));
  }
  end_copy_batch();
  const bool has_line = threadIdx.x < plan.lines && line < pattern.lines;
  const Range all = has_line ? pattern.entries_of(line) : Range{0, 0};
  const auto first_at = [&](int64_t minor) {
    return first_true(all.begin, all.end, [&](int64_t i) { return pattern.minor[i] >= minor; });
  };
  Range own{first_at(first_minor), first_at(first_minor + rows)};
  Turn ahead = take_turn<kLanes>(pattern, own);
  wait_for_copies(0);
  // Malformed lines could overlap, and each take as long as the whole pattern.
  if (__syncthreads_or(all.begin > all.end)) return;

  const int lane = threadIdx.x % kLanes;
  T* out = static_cast<T*>(job.out) + group * pattern.entries;
  while (__any_sync(~0U, ahead.count > 0)) {
    const Turn turn = ahead;
    const Word<T>* a = row_of<T>(job.a, group, line - lane + turn.owner);
    Word<T> next = turn.count > 0 && lane < words ? load<T>(a + lane) : Word<T>{};
    const bool in_panel = is_below(turn.minor - first_minor, rows);
    const int first_word = in_panel ? static_cast<int>(turn.minor - first_minor) * words : 0;
    ahead = take_turn<kLanes>(pattern, own);

    int b[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) b[i] = from_lane<kLanes>(first_word, i);
    Sum<T> sums[kOctet] = {};
#pragma unroll 1
    for (int word = turn.count > 0 ? lane : words; word < words; word += kLanes) {
      const Word<T> left = next;
      if (word + kLanes < words) next = load<T>(a + word + kLanes);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (kLanes > kOctet && i % 2 == 0 && i >= turn.count) break;
        add_dot<T>(sums[i], left, load<T>(panel + b[i] + word));
      }
    }
    Sum<T> total = own_total(sums);
#pragma unroll
    for (int apart = kOctet; apart < kLanes; apart *= 2)
      total += __shfl_xor_sync(~0U, total, apart);
    if (lane >= turn.count) continue;
    if (!in_panel) {
      const Word<T>* row = row_of<T>(job.b, group, clamp(turn.minor, 0, pattern.length - 1));
      total = 0;
#pragma unroll 1
      for (int word = 0; word < words; ++word) {
        add_dot<T>(total, load<T>(a + word), load<T>(row + word));
      }
    }
    out[turn.entry] = narrow<T>(total);
  }
}

}  // namespace

cudaError_t sample_product(const SampledJob& job, const std::optional<PanelPlan>& panels,
                           const Queue& queue) {
  const Pattern& pattern = job.pattern;
  const int64_t words = ceil_div(job.inner * element_bytes(job.dtype), 16);
  return with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    if (!panels) {
      const int64_t blocks = ceil_div(pattern.entries, kDirectThreads);
      return enqueue(sample_direct_kernel<T>, job.groups * blocks, kDirectThreads, 0, queue, job,
                     blocks, words);
    }
    const int64_t blocks =
        ceil_div(pattern.lines, panels->lines) * ceil_div(pattern.length, panels->width);
    return enqueue(
        words < 2 * kWarp ? sample_panel_kernel<T, kOctet> : sample_panel_kernel<T, kWarp>,
        job.groups * blocks, kPanelThreads, 16 * words * panels->width, queue, job, *panels,
        static_cast<int>(words));
  });
}

}  // namespace sjlt::cuda
