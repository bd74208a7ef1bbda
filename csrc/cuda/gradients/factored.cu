// FactGraSS for small masks. A block gathers the kept features of some tokens of one sample, sums
// their outer products in registers, and projects that sum out of shared memory. With masks this
// small, the launches of a gather, a cuBLAS product and a projection would take longer than the
// work.
#undef NDEBUG
#include <cassert>

#include "cuda/common/sink.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kSide = kMaxKeptFeatures;
constexpr int kStepCells = 2 * kTokensPerStep * kSide;
// With more, warps stall in issuing loads while the sums that they could do are waiting.
constexpr int kStepsInFlight = 3;
constexpr int kLeftPerThread = 8;
constexpr int kRightPerThread = 4;
static_assert(kSide * kSide == kFactoredThreads * kLeftPerThread * kRightPerThread);

// A thread's share of the gathering: one feature of one factor, for some tokens of each step.
class Gatherer {
 public:
  static constexpr int kTokens = 2 * kSide * kTokensPerStep / kFactoredThreads;

  __device__ Gatherer(const FactoredJob& job, int64_t sample) {
    int index = threadIdx.x;
    const int cell = peel(index, kSide);
    first_ = peel(index, kTokensPerStep / kTokens) * kTokens;
    const Factor& factor = index == 0 ? job.left : job.right;
    target_ = reinterpret_cast<float*>(shared_memory()) +
              (index * kTokensPerStep + first_) * kSide + cell;
    // A thread reads four right cells at once. As features a warp apart, their sums go to shared
    // memory without bank conflicts.
    const int slot = index == 0 ? cell : cell % kRightPerThread * kWarp + cell / kRightPerThread;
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
  __device__ void load(int slot, int64_t step, int64_t end) {
    const int64_t first = step + first_;
    counts_[slot] = (1U << clamp(end - first, 0, kTokens)) - 1;
    for (int i = 0; counted_ != nullptr && i < kTokens; ++i) {
      if (first + i < end && !counted_[first + i]) counts_[slot] ^= 1U << i;
    }
    const char* source = source_ + first * token_bytes_;
#pragma unroll
    for (int i = 0; i < kTokens; ++i, source += token_bytes_) {
      const bool wanted = (counts_[slot] >> i & 1) != 0 && is_stored_;
      uint32_t& bits = bits_[slot][i];
      bits = 0;
      if (wanted && dtype_ == DType::kFloat32) bits = *reinterpret_cast<const uint32_t*>(source);
      if (wanted && dtype_ != DType::kFloat32) bits = *reinterpret_cast<const uint16_t*>(source);
    }
  }

  __device__ void store(int slot) const {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const uint32_t bits = bits_[slot][i];
      const float value = dtype_ == DType::kFloat16
                              ? widen(Half{static_cast<uint16_t>(bits)})
                              : bit_cast<float>(bits << (dtype_ == DType::kFloat32 ? 0 : 16));
      const bool is_appended = (counts_[slot] >> i & 1) != 0 && !is_stored_;
      target_[slot * kStepCells + i * kSide] = is_appended ? appended_ : value;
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
  uint32_t counts_[kStepsInFlight];  // a bit for each token
  uint32_t bits_[kStepsInFlight][kTokens];
};

// The matrix's hashes, in shared memory. A block makes them while its first loads are under way.
struct Hashes {
  uint32_t* signs;   // [word][row]
  uint16_t* shifts;  // [tile][band]

  __device__ Hashes(void* memory, const SeededMatrix& matrix, int tiles) {
    const int words = ceil_div(tiles, kTilesPerSignWord);
    signs = static_cast<uint32_t*>(memory);
    shifts = reinterpret_cast<uint16_t*>(signs + words * matrix.k);
    for (int word = 0; word < words; ++word) {
      for (int row = threadIdx.x; row < matrix.k; row += kFactoredThreads) {
        signs[word * matrix.k + row] = matrix.sign_word(word * kTilesPerSignWord, row);
      }
    }
    for (int i = threadIdx.x; i < tiles * matrix.c; i += kFactoredThreads) {
      shifts[i] = matrix.shift(i / matrix.c, i % matrix.c);
    }
  }
};

__device__ __forceinline__ void project_shared(const float* x, const Hashes& hashes,
                                               const SeededMatrix& matrix, const Job& job,
                                               const Slice& slice, const Sink<float>& sink) {
  // Rows go a few at a time, so that their loads overlap.
  constexpr int kRows = 4;
  const int d = job.d;
  for (int band = 0; band < job.c; ++band) {
    const int height = matrix.height(band);
    const int first_row = matrix.first_row(band);
    for (int own = threadIdx.x; own < height; own += kRows * kFactoredThreads) {
      float sums[kRows] = {};
      uint32_t signs[kRows];
      for (int tile = 0, first = 0; first < d; ++tile, first += matrix.width) {
        if (tile % kTilesPerSignWord == 0) {
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            const int row = first_row + min(own + r * kFactoredThreads, height - 1);
            signs[r] = hashes.signs[tile / kTilesPerSignWord * job.k + row];
          }
        }
        const int back = height - hashes.shifts[tile * job.c + band];
        const int count = min(matrix.width, d - first);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int position = matrix.rotate(own + r * kFactoredThreads, back, height);
          const float value = position < count ? x[first + position] : 0;
          sums[r] += unit_from_top_bit<float>(signs[r] << matrix.sign_shift(tile)) * value;
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int row = own + r * kFactoredThreads;
        if (row < height) sink.store(slice.split, slice.sample * job.k + first_row + row, sums[r]);
      }
    }
  }
}

__global__ void __launch_bounds__(kFactoredThreads)
    project_factored_kernel(Job job, const __grid_constant__ FactoredPlan plan,
                            const __grid_constant__ FactoredJob factors, Tiling tiling, Seed seed,
                            Sink<float> sink) {
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, 1);
  const int64_t begin = slice.split * plan.tokens_per_split;
  const int64_t end = min(begin + plan.tokens_per_split, factors.tokens);
  Gatherer gatherer(factors, slice.sample);
#pragma unroll
  for (int slot = 0; slot < kStepsInFlight; ++slot)
    gatherer.load(slot, begin + slot * kTokensPerStep, end);

  auto* cells = reinterpret_cast<float*>(shared_memory());
  const SeededMatrix matrix(tiling, seed);
  const Hashes hashes(cells + kSide * kSide, matrix, plan.tiles);

  const int left = threadIdx.x / kWarp * kLeftPerThread;
  const int right = threadIdx.x % kWarp;
  Pack<float, kRightPerThread> sums[kLeftPerThread] = {};
  for (int64_t step = begin; step < end;) {
#pragma unroll
    for (int slot = 0; slot < kStepsInFlight; ++slot, step += kTokensPerStep) {
      if (step >= end) break;
      gatherer.store(slot);
      __syncthreads();
      gatherer.load(slot, step + kStepsInFlight * kTokensPerStep, end);
      if (left < factors.left.kept) {
#pragma unroll
        for (int token = 0; token < kTokensPerStep; ++token) {
          const float* line = cells + slot * kStepCells + token * kSide;
          const auto lefts = *reinterpret_cast<const Pack<float, kLeftPerThread>*>(line + left);
          const auto rights = *reinterpret_cast<const Pack<float, kRightPerThread>*>(
              line + kTokensPerStep * kSide + right * kRightPerThread);
#pragma unroll
          for (int i = 0; i < kLeftPerThread; ++i) sums[i].add(rights, lefts[i]);
        }
      }
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kLeftPerThread; ++i) {
#pragma unroll
    for (int j = 0; j < kRightPerThread; ++j) {
      if (left + i < factors.left.kept && right + j * kWarp < factors.right.kept) {
        cells[(left + i) * factors.right.kept + right + j * kWarp] = sums[i][j];
      }
    }
  }
  __syncthreads();
  project_shared(cells, hashes, matrix, job, slice, sink);
}

}  // namespace

cudaError_t run(const Launch& launch, const FactoredPlan& plan, const FactoredJob& factors,
                const Seed& seed) {
  return run_projection<float>(project_factored_kernel, launch, plan, factors,
                               tiling_of(launch.job, seed), seed);
}

}  // namespace sjlt::cuda
