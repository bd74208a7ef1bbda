// Launch plans: one type for each kind of kernel, which says in what shape it runs. This folder is
// host code with no CUDA in it, so it is built and tested everywhere.
#pragma once

#include <variant>

#include "core/job.h"
#include "core/matrix.h"
#include "cuda/plan/variants.h"

namespace sjlt::cuda {

struct Device {
  int num_sms;
  int threads_per_sm;
  int shared_per_sm;  // bytes
  int shared_per_block;
  int clock_mhz;
  int memory_gb_per_second;  // at its peak
};

// What every plan has. Plans are kernel parameters, and the compiler loads neighbouring ints in
// pairs. So even the order of the fields can change a kernel's registers: `cuobjdump -res-usage`.
struct Grid {
  Variant variant{};
  int threads = 0;
  int shared_bytes = 0;
  int64_t blocks = 0;
  int64_t sample_blocks = 1;  // per group
  int64_t splits = 1;         // blocks that share the d columns of a sample
  int64_t scratch_bytes = 0;  // for partial sums, which a second kernel adds
};

// A grid over the tiles of the seeded matrix.
struct TiledGrid : Grid {
  uint64_t first_tile = 0;  // of the first split
  int64_t tiles = 0;        // from first_tile to the end of the input
  int64_t tiles_per_split = 0;
  // If above 1, so many interleaved samples are taken as one. See core/interleaved.h.
  int64_t interleaved = 1;
};

// A direct kernel works straight on global memory, and takes any job.
struct ProjectDirectPlan : TiledGrid {
  static constexpr const char* kName = "direct";
  int lanes = 1;  // threads side by side on the samples

  // It starts at a multiple of the first, and takes the second number of tiles at each step.
  static int tile_alignment() { return kDirectTilesInFlight; }
  static int tiles_per_step() { return kDirectTilesInFlight; }
};

// The bytes of a window's tile pitch that lie beyond its wrap, so that the aligned copies of
// neighbouring windows never overlap.
constexpr int kWindowSlack = 64;
// Each sample's part of a buffer starts with this many bytes that no copy touches.
constexpr int kZeroBytes = 32;
constexpr int kRingEntryBytes = 16;  // a route or a span
constexpr int kBarrierBytes = 8;

// How the staged projection lays a job over a block. project/stage_ring.cuh has a diagram.
struct Staging {
  int bands;         // per block
  int windows;       // per band; above 1, a block owns only some rows of one band
  int teams;         // groups of threads that own the same rows and take different tiles
  int run;           // consecutive tiles per team and stage; divides kTilesPerSignWord
  int stages;        // 2 or 3: one being summed, and the rest being copied
  int buffers;       // as many as stages, unless a block has fewer steps than that
  int round;         // stages whose tables are written together
  int row_step;      // between a thread's rows: kWarp if bands have whole warps, else all lanes
  int tile_pitch;    // bytes from one tile to the next in a buffer
  int sample_pitch;  // bytes from one sample to the next
  int buffer_bytes;
  // Multiples of the pitch. Read from the parameters, they ride along in each load instruction;
  // computed in the kernel, they cost an addition per load.
  int sample_offsets[kMaxStagedSamples];

  SJLT_INLINE int tiles() const { return teams * run; }
  SJLT_INLINE int routes() const { return tiles() * bands; }
  SJLT_INLINE int spans() const { return windows > 1 ? 2 * tiles() : 1; }
  // Routes and spans are written a round ahead of the buffers.
  SJLT_INLINE int tables() const { return stages + round; }
  SJLT_INLINE int table_bytes() const { return kRingEntryBytes * (routes() + spans()); }
  // Shared memory starts with the buffers and the tables, and ends with the copy barriers.
  SJLT_INLINE int tables_offset() const { return buffers * buffer_bytes; }
  SJLT_INLINE int ring_bytes() const { return tables_offset() + tables() * table_bytes(); }
  SJLT_INLINE int barrier_bytes() const { return kBarrierBytes * stages; }
};

// A staged kernel keeps the side that it reuses in shared memory.
struct ProjectStagedPlan : TiledGrid {
  static constexpr const char* kName = "staged";
  int lanes = 1;  // threads side by side on the rows of a band
  int parts = 1;  // blocks that share the k rows of a sample
  Staging staging{};

  int tile_alignment() const { return staging.run; }
  int tiles_per_step() const { return staging.tiles(); }
};

// project/paired.cu has a diagram of its shared memory.
struct ProjectPairedPlan : TiledGrid {
  static constexpr const char* kName = "paired";
  int lanes = 1;       // threads side by side on the rows of a band
  int bands = 1;       // per block
  int parts = 1;       // blocks that share the k rows of a sample
  int teams = 1;       // groups of threads that own the same rows and take different tiles
  int run = 1;         // consecutive tiles per team and step; divides kTilesPerPairWord
  int step_tiles = 1;  // of all teams; a power of two
  int sign_rows = 0;   // whose sign words a block holds
  int buffer_bytes = 0;
  int seam_pitch = 0;  // bytes from one tile's seams to the next one's
  int seams_offset = 0;
  int shifts_offset = 0;
  int signs_offset = 0;
};

// All its blocks run at once. The scratch space ends with a counter by which they keep pace.
struct ResidentPlan : TiledGrid {
  static constexpr const char* kName = "resident";
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;

  // Of a thread. Each is a pack of samples, and their sums take 64 bytes.
  SJLT_INLINE static constexpr int rows(int element_bytes) { return element_bytes == 2 ? 2 : 4; }

  int lanes = 1;  // threads side by side on the samples
  int blocks_per_band = 1;
};

// The direct transpose and the direct scatter, in which a thread owns one column.
struct ColumnPlan : Grid {
  static constexpr const char* kName = "direct";
  int lanes = 1;  // threads side by side on the samples
};

struct TransposeStagedPlan : TiledGrid {
  static constexpr const char* kName = "staged";
  int chunk_words = 0;       // sign words per row that are held at a time
  int band_pitch = 0;        // rows held per band, if its first ones are repeated
  int staged_rows = 0;       // rows held in all
  alignas(8) int lanes = 1;  // threads side by side on the columns of a tile
};

// transpose/narrow.cuh has a diagram of its shared memory.
struct TransposeNarrowPlan : TiledGrid {
  static constexpr const char* kName = "narrow";
  static constexpr int kColumns = 8;  // that a thread takes at a time
  int cells_offset = 0;
  int rows_offset = 0;
  int warp_bytes = 0;
};

// transpose/paired.cu has a diagram of its shared memory.
struct TransposePairedPlan : TiledGrid {
  static constexpr const char* kName = "paired";
  int lanes = 1;        // threads side by side on the columns of a tile
  int chunk_words = 1;  // sign words per row that are held at a time; a power of two
  int band_cells = 0;
  int turn = 0;          // lanes, of all tiles, whose results are stored together
  int result_bytes = 0;  // of a turn
  int cells_offset = 0;
  int rows_offset = 0;
  int signs_offset = 0;
  int shifts_offset = 0;
};

struct TransposeSpreadPlan : TiledGrid {
  static constexpr const char* kName = "spread";
  int parts = 1;  // warps that share the k rows of a sample
};

// It runs in rounds. The scratch space holds the signs of a round's tiles, a bit for each row.
struct TransposeStreamedPlan : TiledGrid {
  static constexpr const char* kName = "streamed";
  static constexpr int kColumns = 16;  // that a thread takes at a time
  static constexpr int kChunkRows = kWarp * 32;

  int parts = 1;   // warps that share a tile
  int turns = 1;   // of a warp
  int chunks = 1;  // of kChunkRows signs, for each tile and band

  SJLT_INLINE int64_t words_per_tile(int c) const { return int64_t{c} * chunks * kWarp; }
};

// A transpose that reads y as packs of neighbouring samples. It runs in rounds of so many samples
// that the cache holds them. Unless y has that form already, they are copied to the scratch space.
struct TransposePackedPlan : Grid {
  static constexpr const char* kName = "packed";
  static constexpr int kThreads = 256;
  static constexpr int kEntryBytes = 8;

  int lanes = 1;    // threads side by side on the packs
  int columns = 0;  // of a block
  int64_t samples_per_round = 0;
};

struct ScatterStagedPlan : Grid {
  static constexpr const char* kName = "staged";
  int parts = 1;  // blocks that share the k rows of a sample
  int64_t columns_per_split = 0;
  int replicas = 1;           // copies of the sums, to spread contention
  int64_t flush_columns = 0;  // after so many, the sums start again from zero
};

struct GatherStagedPlan : Grid {
  static constexpr const char* kName = "staged";
  int64_t columns_per_split = 0;
};

// How the tables are sorted by row, a tile of columns at a time. tables/sorted.cuh has a diagram.
struct Sorting {
  static constexpr int kMaxEntries = 1 << 15;  // of a tile, so that 16 bits serve
  static constexpr int kMaxRows = 1 << 16;
  static constexpr int kHeaderBytes = 16;
  static constexpr int kScanBytes = 4 * kWarp;

  int columns;      // of a tile
  int start_bytes;  // of the rows' starts
  int word_bytes;
  int even_limit;        // the most entries that a row of an even tile has
  int long_row;          // with so many entries in one row, a tile's runs are summed apart
  bool numbers_entries;  // also in even tiles
  int threads = 0;
  int stretches = 1;  // of a tile's entries, that are placed side by side; a power of two

  SJLT_INLINE int record_bytes() const { return kHeaderBytes + start_bytes + word_bytes; }
  // tables/sort.cu has a diagram of the sort's shared memory.
  SJLT_INLINE int counts_offset() const {
    return 2 * word_bytes + round_up(word_bytes / 16 + 4, 16) + kScanBytes;
  }
  int shared_bytes() const { return counts_offset() + stretches * start_bytes; }
};

// A projection that sorts the tables and then gathers, in rounds that bound the scratch space. That
// holds the partial sums, and then the round's sorted tiles.
struct SortedGrid : Grid {
  Sorting sorting{};
  int64_t columns_per_round = 0;
  int64_t partial_bytes = 0;
};

// Its shared memory holds the input as it is copied, then the cells, the runs' sums, a sorted tile
// and two barriers.
struct SortedStagedPlan : SortedGrid {
  static constexpr const char* kName = "sorted staged";
  static constexpr int kRun = 128;  // sorted entries that a warp sums for a long row
  int parts = 1;                    // blocks that share the k rows of a sample
  int part_rows = 0;
  int lanes = kWarp;     // of a warp, that own rows
  int sample_pitch = 0;  // bytes from one sample's copy to the next, or 0 if they are interleaved
  int cells_offset = 0;
  int runs_offset = 0;
  int record_offset = 0;
};

// A gather from sorted tables that reads its terms from global memory.
struct SortedGather : SortedGrid {
  // A row with so many entries in a tile is summed beforehand, in aligned runs of that length.
  static constexpr int kRun = 256;
  // Sums pass between threads in shared memory, which has room for those of so many.
  static constexpr int kHeldThreads = kDirectThreads + kWarp;

  int lanes = 1;            // threads side by side on the samples
  bool is_ragged = false;   // the packs are not aligned
  int64_t runs_offset = 0;  // of the runs' sums in the scratch space, or 0 for none
};

struct SortedDirectPlan : SortedGather {
  static constexpr const char* kName = "sorted direct";
};

// The scratch space for sorting a wide tile. A radix sort needs all of it. Sorted tiles that are
// merged take the place of all that lies before the words.
//
//   | the sort's own space | rows | other rows | other words | words | flags | starts |
struct WideSorting {
  static constexpr int64_t kBytesPerEntry = 17;

  int64_t array_bytes;
  int64_t work_bytes;
  int64_t start_bytes;
  int row_bits = 1;

  WideSorting(int64_t columns, int c, int k)
      : array_bytes(round_up(4 * columns * c, 256)),
        work_bytes(round_up(array_bytes / 4, 256) + (256 << 10)),
        start_bytes(round_up(4 * (int64_t{k} + 2), 256)) {
    while (int64_t{1} << row_bits < k) ++row_bits;
  }
  int64_t array_offset(int number) const { return work_bytes + number * array_bytes; }
  int64_t words_offset() const { return array_offset(3); }
  int64_t flags_offset() const { return array_offset(4); }
  int64_t bytes() const { return flags_offset() + start_bytes; }
};

// Each round is one wide tile.
struct SortedWidePlan : SortedGather {
  static constexpr const char* kName = "sorted wide";
  int block_rows = 1;
  int row_blocks = 1;   // that share the k rows of a sample
  bool merges = false;  // sorted tiles, rather than take a radix sort
  // If not 0, contiguous samples are first copied into packs, so many at a time.
  int64_t copied_samples = 0;
  int64_t copy_offset = 0;
};

// Either operation, for a matrix whose input fits in shared memory for many samples at once.
// The scratch space lists the terms of each output, and then has their counts.
struct SmallPlan : Grid {
  static constexpr const char* kName = "small";
  static constexpr int kLineBytes = 128;
  static constexpr int kTermsPerLoad = 4;
  static constexpr int kEntryBytes = 8;

  bool transposed = false;
  int pitch = 0;  // from one output's terms to the next one's
  int outputs_per_split = 0;
  int blocks_ahead = 0;  // of the one whose input a block prefetches, or 0 for none
};

// Either operation, as a product with the whole matrix, which the scratch space holds.
struct DensePlan : Grid {
  static constexpr const char* kName = "dense";
  bool transposed = false;
  int samples_per_warp = kWarp;  // that is searched for NaNs
  bool has_sums = false;         // the product goes to the scratch space too, unrounded
  bool copies_signs = false;     // into the other order, for which cuBLAS has a quicker kernel
};

// The kernels that can run each operation.
using ProjectPlan = std::variant<ProjectDirectPlan, ProjectStagedPlan, ProjectPairedPlan,
                                 ResidentPlan, SmallPlan, DensePlan>;
using TransposePlan = std::variant<ColumnPlan, TransposePackedPlan, TransposeStagedPlan,
                                   TransposeNarrowPlan, TransposePairedPlan, TransposeSpreadPlan,
                                   TransposeStreamedPlan, SmallPlan, DensePlan>;
using ProjectTablesPlan = std::variant<ColumnPlan, ScatterStagedPlan, SortedStagedPlan,
                                       SortedDirectPlan, SortedWidePlan, SmallPlan, DensePlan>;
using TransposeTablesPlan =
    std::variant<ColumnPlan, TransposePackedPlan, GatherStagedPlan, SmallPlan, DensePlan>;

inline const Grid& grid_of(const Grid& plan) { return plan; }
template <class... Kinds>
const Grid& grid_of(const std::variant<Kinds...>& plan) {
  return std::visit([](const Grid& grid) -> const Grid& { return grid; }, plan);
}

// A list's pieces travel among the kernel's parameters, which have room for 32 KB.
constexpr int kMaxPieces = 256;
// Under tables a lone tensor takes the same kernel, whose launch must stay cheap.
constexpr int kMaxPiecesPerRound = 64;

}  // namespace sjlt::cuda
