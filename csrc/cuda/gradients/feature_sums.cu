// Sums over each sample's rows: the per-sample gradients of a scale and of a bias, in one pass.
#include "cuda/common/basics.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kThreads = 512;
// A block takes one cache line of each of a sample's tokens, so that small batches fill the GPU.
constexpr int kNarrowLanes = 8;
// Few tokens would leave most of those teams idle, so they get fewer and wider ones.
constexpr int kWideLanes = 64;
constexpr int kFewTokens = 64;

constexpr int kChannelThreads = 256;
constexpr int kPositionsInFlight = 4;

enum class Sums : uint8_t { kOfTerms, kOfProducts, kBoth };

template <class S>
__device__ S statistic(const void* values, DType dtype, int64_t feature) {
  if (dtype == DType::kFloat16) return widen(static_cast<const Half*>(values)[feature]);
  if (dtype == DType::kBFloat16) return widen(static_cast<const BFloat16*>(values)[feature]);
  if (dtype == DType::kFloat32) return static_cast<const float*>(values)[feature];
  return static_cast<const double*>(values)[feature];
}

template <class S>
__device__ S mean_of(const Statistics& statistics, int64_t feature) {
  return statistics.mean == nullptr ? 0 : statistic<S>(statistics.mean, statistics.dtype, feature);
}

template <class S>
__device__ void store(const FeatureSumsJob& job, int64_t sample, int64_t feature, S of_products,
                      S of_terms) {
  const Statistics& statistics = job.statistics;
  if (statistics.mean != nullptr) {
    const S variance = statistic<S>(statistics.variance, statistics.dtype, feature);
    of_products /= sqrt(variance + static_cast<S>(statistics.eps));
  }
  const int64_t index = sample * job.features + feature;
  if (job.of_products != nullptr) static_cast<S*>(job.of_products)[index] = of_products;
  if (job.of_terms != nullptr) static_cast<S*>(job.of_terms)[index] = of_terms;
}

// The features are last. Each team of lanes takes every so many rows.
template <class T, Sums kSums, int kLanes>
__global__ void __launch_bounds__(kThreads, 2)
    token_sums_kernel(const __grid_constant__ FeatureSumsJob job) {
  using S = Sum<T>;
  constexpr int kCount = kWordBytes / sizeof(T);
  constexpr int kTeams = kThreads / kLanes;
  constexpr int kInFlight = kSums == Sums::kBoth ? 2 : 4;  // as many as the registers hold
  static_assert(kLanes * kCount <= kThreads, "a thread adds up each feature");
  using Word = Held<Pack<T, kCount>>;
  __shared__ S partial[kSums == Sums::kBoth ? 2 : 1][kTeams][kLanes * kCount];
  wait_for_earlier_kernels();
  int64_t sample = blockIdx.x;
  const int64_t first = peel(sample, ceil_div(job.features, kLanes * kCount)) * kLanes * kCount;
  const int lane = threadIdx.x % kLanes;
  const int team = threadIdx.x / kLanes;
  const int64_t feature = first + lane * kCount;
  const int64_t rows = feature < job.features ? job.rows : 0;

  Pack<S, kCount> means{};
  if (kSums == Sums::kBoth && rows > 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) means[i] = mean_of<S>(job.statistics, feature + i);
  }
  Pack<S, kCount> of_products{};
  Pack<S, kCount> of_terms{};
  for (int64_t base = team; base < rows; base += kTeams * kInFlight) {
    Word term[kInFlight]{};
    Word factor[kInFlight]{};
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int64_t row = base + step * kTeams;
      if (row >= rows) break;
      term[step] = *reinterpret_cast<const Word*>(job.terms.at<T>(sample, row) + feature);
      if constexpr (kSums != Sums::kOfTerms)
        factor[step] = *reinterpret_cast<const Word*>(job.factors.at<T>(sample, row) + feature);
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const auto left = bit_cast<Pack<T, kCount>>(term[step]);
      const auto right = bit_cast<Pack<T, kCount>>(factor[step]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        of_products[i] += widen(left[i]) * (widen(right[i]) - means[i]);
        of_terms[i] += widen(left[i]);
      }
    }
  }

  auto& partial_products = partial[0];
  auto& partial_terms = partial[kSums == Sums::kBoth ? 1 : 0];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (kSums != Sums::kOfTerms) partial_products[team][lane * kCount + i] = of_products[i];
    if (kSums != Sums::kOfProducts) partial_terms[team][lane * kCount + i] = of_terms[i];
  }
  __syncthreads();
  if (threadIdx.x >= kLanes * kCount || first + threadIdx.x >= job.features) return;
  S product_total = 0;
  S term_total = 0;
  for (int other = 0; other < kTeams; ++other) {
    product_total += partial_products[other][threadIdx.x];
    term_total += partial_terms[other][threadIdx.x];
  }
  store(job, sample, first + threadIdx.x, product_total, term_total);
}

// Over a team of neighbouring threads, whose size is a power of two. Its first gets the sum.
template <class S>
__device__ S team_sum(S value, int team_size, S* of_warps) {
  for (int distance = min(team_size, kWarp) / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  if (team_size <= kWarp) return value;
  const int warp = threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) of_warps[warp] = value;
  __syncthreads();
  if (threadIdx.x % team_size != 0) return value;
  for (int other = 1; other < team_size / kWarp; ++other) value += of_warps[warp + other];
  return value;
}

// The positions are last. A team takes one channel of one sample.
template <class T>
__global__ void __launch_bounds__(kChannelThreads)
    channel_sums_kernel(const __grid_constant__ FeatureSumsJob job, int team_size) {
  using S = Sum<T>;
  __shared__ S of_warps[2][kChannelThreads / kWarp];
  wait_for_earlier_kernels();
  int64_t sample = global_thread();
  const int lane = peel(sample, team_size);
  const int64_t channel = peel(sample, job.features);
  const int64_t rows = sample < job.samples ? job.rows : 0;
  const bool has_factors = job.factors.data != nullptr;
  const S mean = mean_of<S>(job.statistics, channel);

  S of_products = 0;
  S of_terms = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const T* terms = job.terms.at<T>(sample, row, channel);
    const T* factors = job.factors.at<T>(sample, row, channel);
    for (int64_t base = lane; base < job.positions; base += team_size * kPositionsInFlight) {
      T term[kPositionsInFlight]{};
      T factor[kPositionsInFlight]{};
#pragma unroll
      for (int step = 0; step < kPositionsInFlight; ++step) {
        const int64_t position = base + step * team_size;
        if (position < job.positions) term[step] = terms[position];
        if (position < job.positions && has_factors) factor[step] = factors[position];
      }
#pragma unroll
      for (int step = 0; step < kPositionsInFlight; ++step) {
        of_products += widen(term[step]) * (widen(factor[step]) - mean);
        of_terms += widen(term[step]);
      }
    }
  }
  of_products = team_sum(of_products, team_size, of_warps[0]);
  of_terms = team_sum(of_terms, team_size, of_warps[1]);
  if (lane == 0 && rows > 0) store(job, sample, channel, of_products, of_terms);
}

template <class T, int kLanes>
cudaError_t launch_for_tokens(const FeatureSumsJob& job, const Queue& queue) {
  auto* kernel = token_sums_kernel<T, Sums::kBoth, kLanes>;
  if (job.of_products == nullptr) {
    kernel = token_sums_kernel<T, Sums::kOfTerms, kLanes>;
  } else if (job.of_terms == nullptr && job.statistics.mean == nullptr) {
    kernel = token_sums_kernel<T, Sums::kOfProducts, kLanes>;
  }
  const int64_t blocks = job.samples * ceil_div(job.features, kLanes * kWordBytes / sizeof(T));
  return enqueue(kernel, blocks, kThreads, 0, queue, job);
}

template <class T>
cudaError_t launch_for_channels(const FeatureSumsJob& job, const Queue& queue) {
  constexpr int kPositionsPerThread = 4 * kPositionsInFlight;
  constexpr int kMinTeamSize = 8;  // whose loads fill a sector of the cache
  int team_size = 1;
  while (team_size < kMinTeamSize && team_size < job.positions) team_size *= 2;
  while (team_size < kChannelThreads && team_size * kPositionsPerThread < job.positions)
    team_size *= 2;
  const int64_t blocks = ceil_div(job.samples * job.features * team_size, kChannelThreads);
  return enqueue(channel_sums_kernel<T>, blocks, kChannelThreads, 0, queue, job, team_size);
}

}  // namespace

cudaError_t feature_sums(const FeatureSumsJob& job, const Queue& queue) {
  return with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    if (job.positions > 1) return launch_for_channels<T>(job, queue);
    if (job.rows <= kFewTokens) return launch_for_tokens<T, kWideLanes>(job, queue);
    return launch_for_tokens<T, kNarrowLanes>(job, queue);
  });
}

}  // namespace sjlt::cuda
