// FactGraSS for small masks. A block gathers the kept features of some tokens of one sample, sums
// their outer products in registers, and projects that sum out of shared memory. With masks this
// small, the launches of a gather, a cuBLAS product and a projection would take longer than the
// work.
#undef NDEBUG
#include <cassert>

#include "cuda/plan_factored.h"
#include "cuda/sink.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kSide = kMaxKeptFeatures;
constexpr int kLeftPerThread = 8;
constexpr int kRightPerThread = 4;
static_assert(kSide * kSide == kFactoredThreads * kLeftPerThread * kRightPerThread);

// A thread's share of the gathering: one feature of one factor, for some tokens of each step.
class Gatherer {
 public:
  static constexpr int kTokens = 2 * kSide * kTokensPerStep / kFactoredThreads;

  __device__ Gatherer(const FactoredJob& job, int64_t sample) {
    int index = threadIdx.x;
    const int slot = peel(index, kSide);
    first_ = peel(index, kTokensPerStep / kTokens) * kTokens;
    const Factor& factor = index == 0 ? job.left : job.right;
    target_ = reinterpret_cast<float*>(shared_memory()) +
              (index * kTokensPerStep + first_) * kSide + slot;
    const int64_t feature = slot < factor.kept ? factor.mask[slot] : 0;
    assert(feature >= 0 && feature <= factor.features && "sjlt: a mask index is out of range");
    dtype_ = factor.dtype;
    appended_ = factor.appended;
    is_stored_ = slot < factor.kept && feature >= 0 && feature < factor.features;
    source_ = static_cast<const char*>(factor.in.data) +
              factor.in.index(sample, 0, feature) * element_bytes(dtype_);
    token_bytes_ = factor.in.sample_stride * element_bytes(dtype_);
    counted_ = job.counted == nullptr ? nullptr : job.counted + sample * job.tokens;
  }

  // Only starts the loads: nothing uses their values before `store`.
  __device__ void load(int64_t step, int64_t end) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int64_t token = step + first_ + i;
      counts_[i] = token < end && (counted_ == nullptr || counted_[token]);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const char* source = source_ + (step + first_ + i) * token_bytes_;
      const bool wanted = counts_[i] && is_stored_;
      bits_[i] = 0;
      if (wanted && dtype_ == DType::kFloat32)
        bits_[i] = *reinterpret_cast<const uint32_t*>(source);
      if (wanted && dtype_ != DType::kFloat32)
        bits_[i] = *reinterpret_cast<const uint16_t*>(source);
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float value = dtype_ == DType::kFloat16
                              ? widen(Half{static_cast<uint16_t>(bits_[i])})
                              : bit_cast<float>(bits_[i] << (dtype_ == DType::kFloat32 ? 0 : 16));
      target_[i * kSide] = counts_[i] && !is_stored_ ? appended_ : value;
    }
  }

 private:
  const char* source_;
  int64_t token_bytes_;
  const bool* counted_;
  float* target_;
  int first_;
  DType dtype_;
  float appended_;
  bool is_stored_;
  bool counts_[kTokens];
  uint32_t bits_[kTokens];
};

__device__ __forceinline__ void project_shared(const float* x, const uint16_t* shifts,
                                               const SeededMatrix& matrix, const Job& job,
                                               const Slice& slice, const Sink<float>& sink) {
  const int d = job.d;
  for (int row = threadIdx.x; row < job.k; row += kFactoredThreads) {
    const int band = job.c == 1 ? 0 : matrix.band_of(row);
    const int height = matrix.height(band);
    const int band_row = row - matrix.first_row(band);
    float sum = 0;
    uint32_t signs = 0;
    for (int tile = 0, first = 0; first < d; ++tile, first += matrix.width) {
      if (tile % kTilesPerSignWord == 0) signs = matrix.sign_word(tile, row);
      const int position = matrix.rotate(band_row, height - shifts[tile * job.c + band], height);
      if (position < min(matrix.width, d - first)) {
        sum += unit_from_top_bit<float>(signs << matrix.sign_shift(tile)) * x[first + position];
      }
    }
    sink.store(slice.split, job.out.index(0, slice.sample, row), sum);
  }
}

__global__ void __launch_bounds__(kFactoredThreads)
    project_factored_kernel(Job job, Plan plan, const __grid_constant__ FactoredJob factors,
                            Tiling tiling, Seed seed, Sink<float> sink) {
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, 1);
  const int64_t begin = slice.split * plan.split_size;
  const int64_t end = min(begin + plan.split_size, factors.tokens);
  Gatherer gatherer(factors, slice.sample);
  gatherer.load(begin, end);

  auto* cells = reinterpret_cast<float*>(shared_memory());
  auto* shifts = reinterpret_cast<uint16_t*>(cells + kSide * kSide);
  const SeededMatrix matrix(tiling, seed);
  for (int i = threadIdx.x; i < plan.tiles * job.c; i += kFactoredThreads) {
    shifts[i] = matrix.shift(i / job.c, i % job.c);
  }

  const int left = threadIdx.x / kWarp * kLeftPerThread;
  const int right = threadIdx.x % kWarp * kRightPerThread;
  Pack<float, kRightPerThread> sums[kLeftPerThread] = {};
  for (int64_t step = begin; step < end; step += kTokensPerStep) {
    gatherer.store();
    __syncthreads();
    gatherer.load(step + kTokensPerStep, end);
    if (left < factors.left.kept) {
#pragma unroll
      for (int token = 0; token < kTokensPerStep; ++token) {
        const float* line = cells + token * kSide;
        const auto lefts = *reinterpret_cast<const Pack<float, kLeftPerThread>*>(line + left);
        const auto rights = *reinterpret_cast<const Pack<float, kRightPerThread>*>(
            line + kTokensPerStep * kSide + right);
#pragma unroll
        for (int i = 0; i < kLeftPerThread; ++i) sums[i].add(rights, lefts[i]);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kLeftPerThread; ++i) {
#pragma unroll
    for (int j = 0; j < kRightPerThread; ++j) {
      if (left + i < factors.left.kept && right + j < factors.right.kept) {
        cells[(left + i) * factors.right.kept + right + j] = sums[i][j];
      }
    }
  }
  __syncthreads();
  project_shared(cells, shifts, matrix, job, slice, sink);
}

}  // namespace

cudaError_t project(const Launch& launch, const FactoredJob& factors, const Seed& seed) {
  const cudaError_t error = run_plan(project_factored_kernel, launch, factors,
                                     tiling_of(launch.job, seed), seed, Sink<float>::of(launch));
  const int64_t splits = launch.plan.splits;
  return error != cudaSuccess || splits == 1 ? error : finish<float>(launch, splits);
}

}  // namespace sjlt::cuda
