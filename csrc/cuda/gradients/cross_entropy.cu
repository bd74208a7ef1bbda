// The cross-entropy of each row of logits, and its gradient. Each pass reads the logits once.
//
// A team of threads takes a row: a whole block if the row is long, or else part of a warp. Rows can
// start anywhere, so the few logits outside their aligned 16-byte words are taken one by one.
#include <cassert>
#include <limits>

#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsInFlight = 4;

template <class T>
constexpr int kPerWord = kWordBytes / sizeof(T);
template <class T>
using Word = Pack<T, kPerWord<T>>;

__device__ __forceinline__ float exponential(float x) { return __expf(x); }
__device__ __forceinline__ double exponential(double x) { return exp(x); }

struct Team {
  int size;
  int member;
  int64_t row;

  __device__ explicit Team(int size)
      : size(size),
        member(threadIdx.x % size),
        row(int64_t{blockIdx.x} * (kThreads / size) + threadIdx.x / size) {}
};

// Where a row's aligned words begin and end.
template <class T>
struct Words {
  int64_t begin;
  int64_t end;

  __device__ Words(const T* row, int64_t classes) {
    begin = clamp(-reinterpret_cast<uintptr_t>(row) % kWordBytes / sizeof(T), 0, classes);
    end = classes - (classes - begin) % kPerWord<T>;
  }
};

// Calls body(position) for the member's share of the logits that are in no word.
template <class T, class Body>
__device__ __forceinline__ void for_each_loose(const Words<T>& words, int64_t classes,
                                               const Team& team, const Body& body) {
  const int count = words.begin + (classes - words.end);
  for (int i = team.member; i < count; i += team.size)
    body(i < words.begin ? i : words.end + (i - words.begin));
}

// Calls body(position, load(position)) for the member's share of the words.
template <class T, class Load, class Body>
__device__ __forceinline__ void for_each_word(const Words<T>& words, const Team& team,
                                              const Load& load, const Body& body) {
  const int step = team.size * kPerWord<T>;
  int64_t first = words.begin + team.member * kPerWord<T>;
  for (; first < words.end; first += kWordsInFlight * step) {
    Held<Word<T>> held[kWordsInFlight]{};
#pragma unroll
    for (int n = 0; n < kWordsInFlight; ++n) {
      if (first + n * step < words.end) held[n] = load(first + n * step);
    }
#pragma unroll
    for (int n = 0; n < kWordsInFlight; ++n) {
      if (first + n * step < words.end) body(first + n * step, bit_cast<Word<T>>(held[n]));
    }
  }
}

template <class T>
__device__ __forceinline__ Held<Word<T>> load_aligned(const T* logits) {
  return *reinterpret_cast<const Held<Word<T>>*>(logits);
}

template <class T>
__device__ __forceinline__ Held<Word<T>> load_unaligned(const T* logits) {
  Word<T> word;
#pragma unroll
  for (int i = 0; i < kPerWord<T>; ++i) word[i] = logits[i];
  return bit_cast<Held<Word<T>>>(word);
}

// Σ exp(logit) = sum × exp(largest). `largest` starts finite, so that a logit of -inf adds 0.
template <class S>
struct ExpSum {
  S largest;
  S sum;

  __device__ static ExpSum empty() { return {std::numeric_limits<S>::lowest(), 0}; }

  __device__ void add(const ExpSum& other) {
    rescale(fmax(largest, other.largest));
    sum += other.sum * exponential(other.largest - largest);
  }
  template <class T, int kCount>
  __device__ void add(const Pack<T, kCount>& logits) {
    S top = largest;
#pragma unroll
    for (int i = 0; i < kCount; ++i) top = fmax(top, widen(logits[i]));
    rescale(top);
    S terms = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) terms += exponential(widen(logits[i]) - top);
    sum += terms;
  }
  __device__ void rescale(S top) {
    sum *= exponential(largest - top);
    largest = top;
  }
};

// All threads of the block call it. The team's first member gets the total.
template <class S>
__device__ __forceinline__ ExpSum<S> team_total(ExpSum<S> own, const Team& team) {
  __shared__ ExpSum<S> of_warps[kThreads / kWarp];
  for (int distance = min(team.size, kWarp) / 2; distance > 0; distance /= 2) {
    own.add(ExpSum<S>{__shfl_xor_sync(~0U, own.largest, distance),
                      __shfl_xor_sync(~0U, own.sum, distance)});
  }
  if (team.size <= kWarp) return own;
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (team.member == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) own.add(of_warps[warp]);
  }
  return own;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    cross_entropies_kernel(const CrossEntropyJob job, int team_size) {
  using S = Sum<T>;
  wait_for_earlier_kernels();
  const Team team(team_size);
  const int64_t label = team.row < job.rows ? job.labels[team.row] : kIgnoredLabel;
  const bool is_counted = is_below(label, job.classes);
  const T* logits = is_counted ? job.row<T>(team.row) : nullptr;
  auto own = ExpSum<S>::empty();
  if (is_counted) {
    const Words<T> words(logits, job.classes);
    for_each_word(
        words, team, [&](int64_t position) { return load_aligned(logits + position); },
        [&](int64_t /*position*/, const Word<T>& word) { own.add(word); });
    for_each_loose(words, job.classes, team,
                   [&](int64_t position) { own.add(Pack<T, 1>{logits[position]}); });
  }
  const ExpSum<S> total = team_total(own, team);
  if (team.member > 0 || team.row >= job.rows) return;

  assert((is_counted || label == kIgnoredLabel) && "sjlt: a label is out of range");
  Normaliser<S> normaliser{};
  // In case the build leaves assertions out.
  S loss = label == kIgnoredLabel ? 0 : std::numeric_limits<S>::quiet_NaN();
  if (is_counted) {
    normaliser = {total.largest, log(total.sum)};
    loss = -normaliser.log_probability(widen(logits[label]));
  }
  job.normaliser<T>(team.row) = normaliser;
  job.loss<T>(team.row) = loss;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    cross_entropy_gradients_kernel(const CrossEntropyJob job, int team_size) {
  using S = Sum<T>;
  wait_for_earlier_kernels();
  const Team team(team_size);
  if (team.row >= job.rows) return;
  const int64_t label = job.labels[team.row];
  T* gradient = job.gradient<T>(team.row);
  const Words<T> words(gradient, job.classes);
  const auto store = [&](int64_t position, const Word<T>& word) {
    *reinterpret_cast<Held<Word<T>>*>(gradient + position) = bit_cast<Held<Word<T>>>(word);
  };
  if (label == kIgnoredLabel) {
    for_each_word(words, team, [](int64_t /*position*/) { return Held<Word<T>>{}; }, store);
    for_each_loose(words, job.classes, team, [&](int64_t position) { gradient[position] = T{}; });
    return;
  }

  const T* logits = job.row<T>(team.row);
  const Normaliser<S> normaliser = job.normaliser<T>(team.row);
  const S weight = job.loss<T>(team.row);
  const auto gradient_of = [&](T logit, bool is_label) {
    const S probability = exponential(normaliser.log_probability(widen(logit)));
    return narrow<T>(weight * (is_label ? probability - 1 : probability));
  };
  const auto write_word = [&](int64_t position, Word<T> word) {
    const int place_of_label = clamp(label - position, -1, kPerWord<T>);
#pragma unroll
    for (int i = 0; i < kPerWord<T>; ++i) word[i] = gradient_of(word[i], i == place_of_label);
    store(position, word);
  };
  // The rows of a slice can be aligned differently from those of its gradient.
  if (reinterpret_cast<uintptr_t>(logits + words.begin) % kWordBytes == 0) {
    for_each_word(
        words, team, [&](int64_t position) { return load_aligned(logits + position); }, write_word);
  } else {
    for_each_word(
        words, team, [&](int64_t position) { return load_unaligned(logits + position); },
        write_word);
  }
  for_each_loose(words, job.classes, team, [&](int64_t position) {
    gradient[position] = gradient_of(logits[position], position == label);
  });
}

cudaError_t launch(void (*kernel)(CrossEntropyJob, int), const CrossEntropyJob& job,
                   const Queue& queue) {
  const int64_t words = ceil_div(job.classes * element_bytes(job.dtype), kWordBytes);
  int team_size = 1;
  while (team_size < kWarp && team_size * kWordsInFlight < words) team_size *= 2;
  if (words >= kThreads * kWordsInFlight) team_size = kThreads;
  return enqueue(kernel, ceil_div(job.rows, kThreads / team_size), kThreads, 0, queue, job,
                 team_size);
}

}  // namespace

cudaError_t cross_entropies(const CrossEntropyJob& job, const Queue& queue) {
  return with_dtype(job.dtype, [&](auto element) {
    return launch(cross_entropies_kernel<decltype(element)>, job, queue);
  });
}

cudaError_t cross_entropy_gradients(const CrossEntropyJob& job, const Queue& queue) {
  return with_dtype(job.dtype, [&](auto element) {
    return launch(cross_entropy_gradients_kernel<decltype(element)>, job, queue);
  });
}

}  // namespace sjlt::cuda
