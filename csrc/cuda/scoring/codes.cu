// Exact products of packed rows with queries in int8 digits, on the tensor cores.
//
// A warp loads its rows straight into registers, where a shift and a mask turn them into operands.
// All warps of a block use the same vectors of digits, which go through shared memory. With few
// vectors it is bound by reading the rows, and with many by the tensor cores.
#include <algorithm>

#include "cuda/common/basics.cuh"
#include "cuda/scoring/tensor_cores.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kLanesPerRow = kStepBytes / kUnitBytes;  // of a tile
constexpr int kRowTiles = 4;                           // of a warp
constexpr int kWarpRows = kRowTiles * kTileRows;
constexpr int kBlockRows = kWarps * kWarpRows;
// A code is moved to the top of its byte, so a term is at most 240 × 128. This many fit in int32.
constexpr int kMaxCodesPerSplit = 1 << 16;
// Rows are split until there are this many blocks, which fill any GPU several times over.
constexpr int kWantedBlocks = 1024;
constexpr int kMinStepsPerSplit = 16;

using Unit = Pack<uint32_t, 4>;

struct CodeGrid {
  int64_t vector_blocks;
  int64_t row_blocks;
  int64_t steps_per_split;
};

// A lane holds units of two rows of each tile, eight rows apart.
struct LaneCodes {
  Unit units[kRowTiles][2];
};

// A step is only half a cache line, so this asks L2 for the whole line.
__device__ __forceinline__ Unit load_unit(const uint8_t* source) {
  Unit unit;
  asm volatile("ld.global.nc.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(unit[0]), "=r"(unit[1]), "=r"(unit[2]), "=r"(unit[3])
               : "l"(source));
  return unit;
}

// Codes outside the rows are zeros.
__device__ __forceinline__ LaneCodes load_codes(const CodeJob& job, int64_t lane_row,
                                                int64_t step) {
  const int64_t byte = step * kStepBytes + threadIdx.x % kLanesPerRow * kUnitBytes;
  const uint8_t* source = job.codes + lane_row * job.row_stride + byte;
  const int rows_left = byte < job.row_bytes ? clamp(job.rows - lane_row, 0, kWarpRows) : 0;
  LaneCodes codes{};
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const int row = i * kTileRows / 2;
    if (row < rows_left) codes.units[i / 2][i % 2] = load_unit(source + row * job.row_stride);
  }
  return codes;
}

// Starts to copy one step's digits to `stage`, as (phases, kVectors, kStepBytes).
template <int kPhases, int kVectors>
__device__ __forceinline__ void stage_digits(const CodeJob& job, int64_t first_vector, int64_t step,
                                             uint32_t stage) {
  constexpr int kUnits = kPhases * kVectors * kLanesPerRow;
#pragma unroll
  for (int first = 0; first < kUnits; first += kThreads) {
    const unsigned unit = first + threadIdx.x;
    if (kUnits % kThreads != 0 && unit >= kUnits) break;
    const int phase = unit / kLanesPerRow / kVectors;
    const int64_t vector = min(first_vector + unit / kLanesPerRow % kVectors, job.vectors() - 1);
    const int64_t piece = (vector * job.steps() + step) * kPhases + phase;
    const int8_t* source = job.digits + piece * kStepBytes + unit % kLanesPerRow * kUnitBytes;
    const uint32_t target = stage + swizzled_offset(unit / kLanesPerRow, unit % kLanesPerRow);
    start_copy(target, reinterpret_cast<const char*>(source));
  }
  end_copy_batch();
}

// The shift runs on the multiplier, which leaves the integer unit to the masks.
template <int kBits>
__device__ __forceinline__ uint32_t at_top_of_bytes(uint32_t word, int phase) {
  constexpr uint32_t kMask = (0xff00U >> kBits & 0xffU) * 0x01010101U;
  return word * (1U << (8 - kBits * (phase + 1))) & kMask;
}

template <int kBits, int kVectorTiles>
__device__ __forceinline__ void multiply_step(int (&sums)[kRowTiles][kVectorTiles][4],
                                              const LaneCodes& codes, uint32_t stage) {
  // Unrolled, the widest variant would spill registers.
  constexpr int kPhasesAtOnce = kVectorTiles == kGroupVectorTiles ? 1 : 8;
#pragma unroll kPhasesAtOnce
  for (int phase = 0; phase < 8 / kBits; ++phase) {
    uint32_t operands[kRowTiles][2][4];
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        operands[tile][i / 4][i % 4] =
            at_top_of_bytes<kBits>(codes.units[tile][i % 2][i / 2], phase);
      }
    }
    multiply_tiles(sums, operands, stage + phase * kVectorTiles * kTileVectors * kStepBytes);
  }
}

template <int kBits, int kVectorTiles>
__device__ __forceinline__ void add_to_output(const CodeJob& job,
                                              const int (&sums)[kRowTiles][kVectorTiles][4],
                                              int64_t lane_row, int64_t first_vector) {
#pragma unroll
  for (int column = 0; column < 2 * kVectorTiles; ++column) {
    const int vector_tile = column / 2;
    const auto vector = static_cast<unsigned>(first_vector + vector_tile * kTileVectors +
                                              threadIdx.x % kLanesPerRow * 2 + column % 2);
    if (vector >= job.vectors()) continue;
    double* out = job.out + vector / job.digits_per_query * job.rows;
    const double weight = 1 << 8 * (vector % job.digits_per_query);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int64_t row = lane_row + i * kTileRows / 2;
      const int sum = sums[i / 2][vector_tile][i % 2 * 2 + column % 2] >> (8 - kBits);
      if (row < job.rows) atomicAdd(out + row, weight * sum);
    }
  }
}

template <int kBits, int kVectorTiles>
constexpr int kStageBytes = 8 / kBits * kVectorTiles * kTileVectors * kStepBytes;

template <int kBits, int kVectorTiles>
__global__ void __launch_bounds__(kThreads, 1)
    multiply_codes(const __grid_constant__ CodeJob job, const __grid_constant__ CodeGrid grid) {
  constexpr int kVectors = kVectorTiles * kTileVectors;
  // Blocks that run together share their rows or their digits, and find them in L2.
  unsigned index = blockIdx.x;
  const int64_t first_vector = peel(index, grid.vector_blocks) * kVectors;
  const int64_t block_row = peel(index, grid.row_blocks) * kBlockRows;
  const int warp = threadIdx.x / kWarp;
  const int64_t lane_row = block_row + warp * kWarpRows + threadIdx.x % kWarp / kLanesPerRow;
  const bool group_has_rows = block_row + warp / kGroupWarps * kGroupWarps * kWarpRows < job.rows;
  const int first_step = index * grid.steps_per_split;
  const int last_step = min(first_step + grid.steps_per_split, job.steps());
  const auto stage_of = [](int step) {
    return shared_address() + step % 2 * kStageBytes<kBits, kVectorTiles>;
  };

  wait_for_earlier_kernels();
  int sums[kRowTiles][kVectorTiles][4] = {};
  stage_digits<8 / kBits, kVectors>(job, first_vector, first_step, stage_of(first_step));
  LaneCodes upcoming = load_codes(job, lane_row, first_step);
  for (int step = first_step; step < last_step; ++step) {
    wait_for_copies(0);
    show_writes_to_tensor_cores();
    __syncthreads();  // this stage is full, and no warp still reads the other
    const LaneCodes codes = upcoming;
    if (step + 1 < last_step) {
      stage_digits<8 / kBits, kVectors>(job, first_vector, step + 1, stage_of(step + 1));
      upcoming = load_codes(job, lane_row, step + 1);
    }
    if (group_has_rows) multiply_step<kBits>(sums, codes, stage_of(step));
  }
  add_to_output<kBits>(job, sums, lane_row, first_vector);
}

template <int kBits, int kVectorTiles>
cudaError_t launch(const CodeJob& job, const Queue& queue) {
  const int64_t vector_blocks = ceil_div(job.vectors(), kVectorTiles * kTileVectors);
  const int64_t row_blocks = ceil_div(job.rows, kBlockRows);
  const int64_t wanted_splits = ceil_div(kWantedBlocks, vector_blocks * row_blocks);
  constexpr int kMaxSteps = kMaxCodesPerSplit * kBits / 8 / kStepBytes;
  const int64_t steps = clamp(ceil_div(job.steps(), wanted_splits), kMinStepsPerSplit, kMaxSteps);
  const int64_t blocks = vector_blocks * row_blocks * ceil_div(job.steps(), steps);
  return enqueue(multiply_codes<kBits, kVectorTiles>, blocks, kThreads,
                 2 * kStageBytes<kBits, kVectorTiles>, queue, job,
                 CodeGrid{vector_blocks, row_blocks, steps});
}

}  // namespace

cudaError_t code_products(const CodeJob& job, const Queue& queue) {
  return with_bits(job.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    const int64_t tiles = ceil_div(job.vectors(), kTileVectors);
    if (tiles == 1) return launch<kBits, 1>(job, queue);
    if (tiles == 2) return launch<kBits, 2>(job, queue);
    if (tiles <= 4) return launch<kBits, 4>(job, queue);
    return launch<kBits, 8>(job, queue);
  });
}

}  // namespace sjlt::cuda
