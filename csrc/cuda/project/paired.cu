// The seeded projection of one sample in 16 bits, or of a few that are interleaved. With so few
// samples to share them, addresses and signs are most of the work. So a thread owns kRows
// neighbouring rows, which take neighbouring columns of each tile, and reads those as pairs.
//
// Where the columns wrap around, the thread reads a seam instead: a copy of the tile's last columns
// and then its first. In a taller band, zeros lie between them. Shared memory holds:
//
//   | buffer 0 | buffer 1 | each tile's seams | each band's shifts | the rows' sign words |
//
//   a tile's seams:   | last | first | last | zeros | first |
#include "cuda/common/pairs.cuh"
#include "cuda/common/sink.cuh"

namespace sjlt::cuda {
namespace {

constexpr int kBytes = 2;
constexpr int kCopyElements = 16 / kBytes;

// A step is the tiles that one buffer holds. All threads of a block call each method.
template <int kRows>
class Steps {
 public:
  static constexpr int kRowBytes = kRows * kBytes;

  __device__ Steps(const ProjectPairedPlan& plan, const SeededMatrix& matrix, const uint16_t* in,
                   int first_band)
      : plan_(plan), matrix_(matrix), in_(in), first_band_(first_band) {}

  __device__ int samples() const { return static_cast<int>(plan_.interleaved); }
  __device__ int width() const { return matrix_.width * samples(); }
  __device__ int bands() const { return min(plan_.bands, matrix_.c - first_band_); }
  __device__ int zero_bytes() const { return min(samples(), kRows) * kBytes; }

  // The shared address of the step's first column, which is its global address modulo 16.
  __device__ uint32_t origin(uint64_t tile, int buffer) const {
    const auto lead = reinterpret_cast<uintptr_t>(in_ + first_column(tile)) % 16;
    return shared_address() + buffer * plan_.buffer_bytes + lead;
  }
  __device__ uint32_t seam(int place, bool is_taller) const {
    return shared_address() + plan_.seams_offset + place * plan_.seam_pitch +
           (is_taller ? 2 * kRowBytes : 0);
  }
  // In bytes.
  __device__ uint32_t* shifts(int slot) const {
    return shared_at<uint32_t>(shared_address() + plan_.shifts_offset) +
           slot * (plan_.step_tiles + 1);
  }
  __device__ uint32_t* sign_words(int place) const {
    return shared_at<uint32_t>(shared_address() + plan_.signs_offset) +
           place / kTilesPerSignWord * plan_.sign_rows;
  }

  __device__ void clear_seams() const {
    for (int i = threadIdx.x; i < plan_.step_tiles * plan_.seam_pitch / 4; i += blockDim.x)
      shared_at<uint32_t>(seam(0, false))[i] = 0;
  }

  // Columns outside the input become zeros.
  __device__ void start_copies(uint64_t tile, int buffer) const {
    const uint32_t own_origin = origin(tile, buffer);
    const int lead = own_origin % 16 / kBytes;
    const int64_t column = first_column(tile) - lead;
    const int count = round_up(lead + plan_.step_tiles * width(), kCopyElements);
    const int low = clamp(-column, 0, count);
    const int high = clamp(matrix_.d * samples() - column, 0, count);
    const uint16_t* source = in_ + column;
#pragma unroll 1
    for (int i = kCopyElements * threadIdx.x; i < count; i += kCopyElements * blockDim.x) {
      const uint32_t target = own_origin + (i - lead) * kBytes;
      if (i >= low && i + kCopyElements <= high) {
        start_copy(target, reinterpret_cast<const char*>(source + i));
        continue;
      }
      Pack<uint16_t, kCopyElements> values;
#pragma unroll
      for (int j = 0; j < kCopyElements; ++j)
        values[j] = i + j >= low && i + j < high ? source[i + j] : 0;
      *shared_at<Pack<uint16_t, kCopyElements>>(target) = values;
    }
    end_copy_batch();
  }

  __device__ void write_seams(uint32_t origin) const {
    const int stride = blockDim.x / kRows;
    const int first_place = threadIdx.x / kRows;
    if (first_place >= stride) return;
    const int own = threadIdx.x % kRows * kBytes;
    const int tile_bytes = width() * kBytes;
#pragma unroll 2
    for (int place = first_place; place < plan_.step_tiles; place += stride) {
      const uint32_t source = origin + place * tile_bytes + own;
      const uint16_t first = *shared_at<uint16_t>(source);
      const uint16_t last = *shared_at<uint16_t>(source + tile_bytes - kRowBytes);
      *shared_at<uint16_t>(seam(place, false) + own) = last;
      *shared_at<uint16_t>(seam(place, false) + own + kRowBytes) = first;
      if (matrix_.taller == 0) continue;
      *shared_at<uint16_t>(seam(place, true) + own) = last;
      *shared_at<uint16_t>(seam(place, true) + own + kRowBytes + zero_bytes()) = first;
    }
  }

  __device__ void write_shifts(uint64_t tile) const {
    const int tile_bits = __ffs(plan_.step_tiles) - 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.step_tiles * bands(); i += blockDim.x) {
      const int place = i & (plan_.step_tiles - 1);
      const int slot = i >> tile_bits;
      shifts(slot)[place] = matrix_.shift(tile + place, first_band_ + slot) * samples() * kBytes;
    }
  }

  __device__ void write_signs(uint64_t tile, SmallDivisor sign_rows) const {
    const int words = ceil_div(plan_.step_tiles, kTilesPerSignWord);
#pragma unroll 1
    for (int i = threadIdx.x; i < words * plan_.sign_rows; i += blockDim.x) {
      const int word = sign_rows.divide(i);
      const int row = matrix_.first_row(first_band_) + i - word * plan_.sign_rows;
      sign_words(0)[i] = matrix_.sign_word(tile + word * kTilesPerSignWord, row);
    }
  }

 private:
  __device__ int64_t first_column(uint64_t tile) const {
    return matrix_.first_column(tile) * samples();
  }

  const ProjectPairedPlan& plan_;
  const SeededMatrix& matrix_;
  const uint16_t* in_;
  int first_band_;
};

// Adds the sums of all teams in a fixed order, and stores them.
template <class T, int kRows>
__device__ __forceinline__ void store_sums(const Job& job, const ProjectPairedPlan& plan,
                                           const Tiling& tiling, const Slice& slice, int first_band,
                                           const float (&sums)[kRows], const Sink<T>& sink) {
  auto* all = reinterpret_cast<float*>(shared_memory());
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows; ++r) all[threadIdx.x * kRows + r] = sums[r];
  __syncthreads();
  const int team_rows = plan.bands * plan.lanes * kRows;
  for (int i = threadIdx.x; i < team_rows; i += blockDim.x) {
    uint32_t slot = i;
    uint32_t row = peel(slot, plan.lanes * kRows);
    const int sample = peel(row, static_cast<int>(plan.interleaved));
    const int band = first_band + slot;
    if (band >= tiling.c || row >= tiling.height(band)) continue;
    float total = 0;
    for (int team = 0; team < plan.teams; ++team) total += all[team * team_rows + i];
    sink.store(slice.split,
               job.out.index(slice.group, slice.sample + sample, tiling.first_row(band) + row),
               total);
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kWideThreads, 1)
    project_paired_kernel(const __grid_constant__ Job job,
                          const __grid_constant__ ProjectPairedPlan plan,
                          const __grid_constant__ Tiling tiling, Seed seed, SmallDivisor samples,
                          SmallDivisor sign_rows, const __grid_constant__ Sink<T> sink) {
  constexpr int kPairs = kRows / 2;
  constexpr int kRowBytes = kRows * kBytes;
  wait_for_earlier_kernels();
  uint32_t block = blockIdx.x;
  const int first_band = peel(block, plan.parts) * plan.bands;
  const Slice slice(block, job, plan, 1);
  const SeededMatrix matrix(tiling, seed);
  const Steps<kRows> steps(plan, matrix, job.in.at<uint16_t>(slice.group, slice.sample),
                           first_band);

  int team = threadIdx.x;
  const int row = peel(team, plan.lanes) * kRows;
  const int slot = peel(team, plan.bands);
  const int band = first_band + slot;
  const int wrap = matrix.height(band) * steps.samples() * kBytes;
  const bool is_active = team < plan.teams && band < matrix.c && row * kBytes < wrap;
  const bool is_taller = band < matrix.taller;
  const int first_place = team * plan.run;
  const int tile_bytes = steps.width() * kBytes;

  const int64_t done = slice.split * plan.tiles_per_split;
  uint64_t tile = plan.first_tile + done;
  const int count = ceil_div(min(plan.tiles_per_split, plan.tiles - done), plan.step_tiles);
  float sums[kRows] = {};
  uint32_t signs[kPairs];
  steps.start_copies(tile, 0);
  steps.clear_seams();
#pragma unroll 1
  for (int step = 0; step < count; ++step, tile += plan.step_tiles) {
    wait_for_copies(0);
    __syncthreads();
    if (step + 1 < count) steps.start_copies(tile + plan.step_tiles, (step + 1) % 2);
    const uint32_t origin = steps.origin(tile, step % 2);
    steps.write_seams(origin);
    steps.write_shifts(tile);
    if (step == 0 || tile % kTilesPerSignWord == 0) steps.write_signs(tile, sign_rows);
    __syncthreads();
    if (!is_active) continue;

    if (step == 0 || tile % kTilesPerPairWord == 0) {
      const uint32_t* words =
          steps.sign_words(first_place) + matrix.first_row(band) - matrix.first_row(first_band);
      int own = row;
      asm volatile("" : "+r"(own));  // or the compiler keeps each row's address in a register
#pragma unroll
      for (int p = 0; p < kPairs; ++p, own += 2) {
        signs[p] = pair_signs(words[samples.divide(own)], words[samples.divide(own + 1)],
                              tile + first_place);
      }
    }
    const uint32_t* shifts = steps.shifts(slot);
    const int zeros_to_wrap = (is_taller ? steps.zero_bytes() : 0) - wrap;
#pragma unroll 1
    for (int i = 0; i < plan.run; ++i) {
      // Teams that share a warp start at different tiles, and so in different banks.
      const int place = first_place + ((i + team) & (plan.run - 1));
      const uint32_t unwrapped = row * kBytes - shifts[place];
      const int first = add_then_min(unwrapped, wrap, unwrapped);
      const int in_seam = max(min(first - tile_bytes, 0), first + zeros_to_wrap) + kRowBytes;
      const uint32_t address = first + kRowBytes <= tile_bytes
                                   ? origin + place * tile_bytes + first
                                   : steps.seam(place, is_taller) + in_seam;
      const uint32_t* words = shared_at<uint32_t>(address & ~3U);
#pragma unroll
      for (int p = 0; p < kPairs; ++p) {
        const uint32_t pair = __funnelshift_r(words[p], words[p + 1], 8 * address);
        add_pair<T>(sums + 2 * p, pair, signs[p], tile + place);
      }
    }
  }
  store_sums(job, plan, tiling, slice, first_band, sums, sink);
}

template <class T>
cudaError_t project(const Launch& launch, const ProjectPairedPlan& plan, const Seed& seed) {
  return with_variant<kPaired>(plan.variant, [&](auto constant) {
    return run_projection<T>(project_paired_kernel<T, decltype(constant)::value.items>, launch,
                             plan, tiling_of(launch.job, seed), seed,
                             SmallDivisor(plan.interleaved), SmallDivisor(plan.sign_rows));
  });
}

}  // namespace

cudaError_t run(const Launch& launch, const ProjectPairedPlan& plan, const Seed& seed) {
  return launch.job.dtype == DType::kFloat16 ? project<Half>(launch, plan, seed)
                                             : project<BFloat16>(launch, plan, seed);
}

}  // namespace sjlt::cuda
