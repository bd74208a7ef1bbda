// Sums over each sample's tokens: the per-sample gradient of a bias, or of a scale.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 512;
// A block takes one cache line of each of a sample's tokens, so that small batches fill the GPU.
constexpr int kNarrowLanes = 8;
// Few tokens would leave most of those teams idle, so they get fewer and wider ones.
constexpr int kWideLanes = 64;
constexpr int kFewTokens = 64;
constexpr int kTokensInFlight = 4;

template <class T, bool kHasFactors, int kLanes>
__global__ void __launch_bounds__(kThreads, 2)
    token_sums_kernel(const View terms, const View factors, int64_t tokens, int64_t features,
                      Sum<T>* out) {
  constexpr int kCount = kWordBytes / sizeof(T);
  constexpr int kTeams = kThreads / kLanes;
  static_assert(kLanes * kCount <= kThreads, "a thread adds up each feature");
  using Word = Held<Pack<T, kCount>>;
  __shared__ Sum<T> partial[kTeams][kLanes * kCount];
  wait_for_earlier_kernels();
  int64_t sample = blockIdx.x;
  const int64_t first = peel(sample, ceil_div(features, kLanes * kCount)) * kLanes * kCount;
  const int lane = threadIdx.x % kLanes;
  const int team = threadIdx.x / kLanes;
  const int64_t feature = first + lane * kCount;

  Pack<Sum<T>, kCount> sums{};
  for (int64_t base = team; base < tokens && feature < features; base += kTeams * kTokensInFlight) {
    Word term[kTokensInFlight]{};
    Word factor[kTokensInFlight]{};
#pragma unroll
    for (int step = 0; step < kTokensInFlight; ++step) {
      const int64_t token = base + step * kTeams;
      if (token >= tokens) break;
      term[step] = *reinterpret_cast<const Word*>(terms.at<T>(sample, token, feature));
      if constexpr (kHasFactors) {
        factor[step] = *reinterpret_cast<const Word*>(factors.at<T>(sample, token, feature));
      }
    }
#pragma unroll
    for (int step = 0; step < kTokensInFlight; ++step) {
      const auto left = bit_cast<Pack<T, kCount>>(term[step]);
      const auto right = bit_cast<Pack<T, kCount>>(factor[step]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[i] += widen(left[i]) * (kHasFactors ? widen(right[i]) : 1);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) partial[team][lane * kCount + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= kLanes * kCount || first + threadIdx.x >= features) return;
  Sum<T> total = 0;
  for (int other = 0; other < kTeams; ++other) total += partial[other][threadIdx.x];
  out[sample * features + first + threadIdx.x] = total;
}

template <class T, int kLanes>
cudaError_t launch(const View& terms, const std::optional<View>& factors, int64_t samples,
                   int64_t tokens, int64_t features, void* out, const Queue& queue) {
  const int64_t blocks = samples * ceil_div(features, kLanes * kWordBytes / sizeof(T));
  return enqueue(factors ? token_sums_kernel<T, true, kLanes> : token_sums_kernel<T, false, kLanes>,
                 blocks, kThreads, 0, queue, terms, factors.value_or(terms), tokens, features,
                 static_cast<Sum<T>*>(out));
}

}  // namespace

cudaError_t token_sums(const View& terms, const std::optional<View>& factors, int64_t samples,
                       int64_t tokens, int64_t features, DType dtype, void* out,
                       const Queue& queue) {
  return with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    const auto chosen = tokens <= kFewTokens ? launch<T, kWideLanes> : launch<T, kNarrowLanes>;
    return chosen(terms, factors, samples, tokens, features, out, queue);
  });
}

}  // namespace sjlt::cuda
