// The seeded transpose of one sample in 16 bits, or of a few that are interleaved. A thread takes
// kColumns neighbouring columns of a tile, and reads y as pairs, each in one cell with its signs.
//
// A pair may start at any row, so a band has a cell for each. Those of even rows come first, and
// the band's first rows are repeated after its last, so a thread's cells always follow one another.
// Shared memory holds:
//
//   | results 0 | results 1 | the cells of each 16 tiles | each cell's rows | sign words | shifts |
#include "cuda/common/pairs.cuh"
#include "cuda/transpose/results.cuh"

namespace sjlt::cuda {
namespace {

struct alignas(8) Cell {
  uint32_t pair;
  uint32_t signs;
};

struct Divisors {
  SmallDivisor lanes;
  SmallDivisor k;
  SmallDivisor cells;
};

// A chunk is the tiles whose signs are held at a time. All threads of a block call each method.
class Chunks {
 public:
  __device__ Chunks(const TransposePairedPlan& plan, const SeededMatrix& matrix)
      : plan_(plan), matrix_(matrix) {}

  __device__ int samples() const { return static_cast<int>(plan_.interleaved); }
  __device__ int tiles() const { return plan_.chunk_words * kTilesPerSignWord; }
  __device__ int size() const { return matrix_.c * plan_.band_cells; }
  __device__ Cell* cells(int place) const {
    return at<Cell>(plan_.cells_offset) + place / kTilesPerPairWord * size();
  }
  __device__ uint32_t* shifts(int band) const {
    return at<uint32_t>(plan_.shifts_offset) + band * tiles();
  }

  __device__ void write_pairs(const Job& job, const Slice& slice) const {
    for (int i = threadIdx.x; i < size(); i += blockDim.x) {
      uint32_t band = i;
      const uint32_t index = peel(band, plan_.band_cells / 2);
      const uint32_t parity = peel(band, 2);
      uint32_t pair = 0;
      uint32_t both_rows = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t row = (2 * index + parity + half) % (matrix_.height(band) * samples());
        const int sample = peel(row, samples());
        row += matrix_.first_row(band);
        pair |= uint32_t{*job.in.at<uint16_t>(slice.group, slice.sample + sample, row)}
                << 16 * half;
        both_rows |= row << 16 * half;
      }
      rows()[i] = both_rows;
      for (int place = 0; place < tiles(); place += kTilesPerPairWord) cells(place)[i].pair = pair;
    }
  }

  __device__ void write_sign_words(uint64_t tile, SmallDivisor k) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.chunk_words * matrix_.k; i += blockDim.x) {
      const int word = k.divide(i);
      sign_words()[i] = matrix_.sign_word(tile + word * kTilesPerSignWord, i - word * matrix_.k);
    }
  }

  __device__ void write_cell_signs(SmallDivisor cell_count) const {
#pragma unroll 2
    for (int i = threadIdx.x; i < plan_.chunk_words * size(); i += blockDim.x) {
      const int word = cell_count.divide(i);
      const int cell = i - word * size();
      const uint32_t both_rows = rows()[cell];
      const uint32_t low = sign_words()[word * matrix_.k + (both_rows & 0xffff)];
      const uint32_t high = sign_words()[word * matrix_.k + (both_rows >> 16)];
      Cell* own = cells(0) + 2 * word * size() + cell;
      own[0].signs = pair_signs(low, high, 0);
      own[size()].signs = pair_signs(low, high, kTilesPerPairWord);
    }
  }

  __device__ void write_shifts(uint64_t tile) const {
    const int tile_bits = __ffs(tiles()) - 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < tiles() * matrix_.c; i += blockDim.x)
      shifts(0)[i] = matrix_.shift(tile + (i & (tiles() - 1)), i >> tile_bits) * samples();
  }

 private:
  template <class Value>
  __device__ static Value* at(int offset) {
    return reinterpret_cast<Value*>(shared_memory() + offset);
  }
  __device__ uint32_t* rows() const { return at<uint32_t>(plan_.rows_offset); }
  __device__ uint32_t* sign_words() const { return at<uint32_t>(plan_.signs_offset); }

  const TransposePairedPlan& plan_;
  const SeededMatrix& matrix_;
};

// A thread that takes whole tiles shares no shifts, and hashes its own.
template <class T, int kColumns, bool kTakesWholeTiles>
__global__ void __launch_bounds__(kWideThreads, 1)
    transpose_paired_kernel(const __grid_constant__ Job job,
                            const __grid_constant__ TransposePairedPlan plan,
                            const __grid_constant__ Tiling tiling, Seed seed,
                            const __grid_constant__ Divisors divisors, float scale) {
  wait_for_earlier_kernels();
  const Slice slice(blockIdx.x, job, plan, 1);
  const SeededMatrix matrix(tiling, seed);
  const Chunks chunks(plan, matrix);
  const int samples = chunks.samples();
  const int width = matrix.width * samples;
  // A chunk's work is numbered by tile, and then by lane.
  const auto place_of = [&](int number) {
    return kTakesWholeTiles ? number : divisors.lanes.divide(number);
  };
  const auto position_of = [&](int number) {
    return kTakesWholeTiles ? 0 : (number - place_of(number) * plan.lanes) * kColumns;
  };
  const auto column_of = [&](int number) { return place_of(number) * width + position_of(number); };
  chunks.write_pairs(job, slice);

  const int64_t done = slice.split * plan.tiles_per_split;
  const uint64_t end_tile = plan.first_tile + min(done + plan.tiles_per_split, plan.tiles);
  int buffer = 0;
#pragma unroll 1
  for (uint64_t tile = plan.first_tile + done; tile < end_tile; tile += chunks.tiles()) {
    // The last turn's barrier has kept all threads from reading what this overwrites.
    chunks.write_sign_words(tile, divisors.k);
    if constexpr (!kTakesWholeTiles) chunks.write_shifts(tile);
    __syncthreads();
    chunks.write_cell_signs(divisors.cells);
    __syncthreads();

    // Columns count from the chunk's first, which keeps them in 32 bits.
    const int64_t origin = matrix.first_column(tile) * samples;
    const int low = clamp(-origin, 0, chunks.tiles() * width);
    const int high = min(matrix.d * samples - origin, int64_t{chunks.tiles() * width});
    T* out = job.out.at<T>(slice.group, slice.sample) + origin;
#pragma unroll 1
    for (int first = 0; column_of(first) < high; first += plan.turn, buffer ^= plan.result_bytes) {
      const int lead = lead_of(out + column_of(first));
      const int base = column_of(first) - lead;
      auto* results = reinterpret_cast<T*>(shared_memory() + buffer);
      const int last = min(first + plan.turn, chunks.tiles() * plan.lanes);
#pragma unroll 1
      for (int number = first + threadIdx.x; number < last; number += blockDim.x) {
        const int place = place_of(number);
        const int position = position_of(number);
        const Cell* band_cells = chunks.cells(place);
        float sums[kColumns] = {};
#pragma unroll 2
        for (int band = 0; band < matrix.c; ++band, band_cells += plan.band_cells) {
          const uint32_t row = kTakesWholeTiles
                                   ? matrix.shift(tile + place, band) * samples
                                   : matrix.rotate(position, chunks.shifts(band)[place],
                                                   matrix.height(band) * samples);
          const Cell* own = band_cells + row % 2 * (plan.band_cells / 2U) + row / 2;
#pragma unroll
          for (int p = 0; p < kColumns / 2; ++p) {
            const Cell cell = own[p];
            add_pair<T>(sums + 2 * p, cell.pair, cell.signs, place);
          }
        }
        T* target = results + column_of(number) - base;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const T value = narrow<T>(sums[i] * scale);
          if (i < width - position) target[i] = value;
        }
      }
      __syncthreads();
      const int end = min(column_of(last), high) - base;
      store_results(out + base, results, min(max(low - base, lead), end), end, threadIdx.x,
                    blockDim.x);
    }
  }
}

template <class T>
cudaError_t transpose(const Launch& launch, const TransposePairedPlan& plan, const Seed& seed) {
  const Job& job = launch.job;
  const Divisors divisors{SmallDivisor(plan.lanes), SmallDivisor(job.k),
                          SmallDivisor(job.c * plan.band_cells)};
  return with_variant<kPaired>(plan.variant, [&](auto constant) {
    constexpr int kColumns = decltype(constant)::value.items;
    return run_plan(plan.lanes == 1 ? transpose_paired_kernel<T, kColumns, true>
                                    : transpose_paired_kernel<T, kColumns, false>,
                    launch, plan, tiling_of(job, seed), seed, divisors,
                    static_cast<float>(job.scale()));
  });
}

}  // namespace

cudaError_t run(const Launch& launch, const TransposePairedPlan& plan, const Seed& seed) {
  return launch.job.dtype == DType::kFloat16 ? transpose<Half>(launch, plan, seed)
                                             : transpose<BFloat16>(launch, plan, seed);
}

}  // namespace sjlt::cuda
