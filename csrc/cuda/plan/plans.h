// Launch plans: which kernel runs a job, and in what shape. This is host code with no CUDA in it,
// so it is built and tested everywhere.
#pragma once

#include <vector>

#include "core/job.h"
#include "core/matrix.h"
#include "cuda/plan/variants.h"

namespace sjlt::cuda {

struct Device {
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_per_multiprocessor;
  int shared_per_block;
};

enum class Operation : uint8_t { kProject, kTranspose, kProjectTables, kTransposeTables };

// A direct kernel works straight on global memory, and takes any job. A staged kernel keeps the
// side that it reuses in shared memory. The spread kernel is a transpose for c = 1.
enum class Kernel : uint8_t { kDirect, kStaged, kSpread };

// The bytes of a window's tile pitch that lie beyond its wrap, so that the aligned copies of
// neighbouring windows never overlap.
constexpr int kWindowSlack = 64;
// Each sample's part of a buffer starts with this many bytes that no copy touches.
constexpr int kZeroBytes = 32;

// How the staged projection lays a job over a block. See project_staged.cuh.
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
  // Routes and spans take 16 bytes each, and are written a round ahead of the buffers.
  SJLT_INLINE int tables() const { return stages + round; }
  SJLT_INLINE int table_bytes() const { return 16 * (routes() + spans()); }
  // Shared memory starts with the buffers and the tables, and ends with the copy barriers.
  SJLT_INLINE int tables_offset() const { return buffers * buffer_bytes; }
  SJLT_INLINE int ring_bytes() const { return tables_offset() + tables() * table_bytes(); }
  SJLT_INLINE int barrier_bytes() const { return 8 * stages; }
};

struct Plan {
  Kernel kernel = Kernel::kDirect;
  Variant variant{};
  int threads = 0;
  int shared_bytes = 0;
  int64_t blocks = 0;
  int lanes = 1;              // threads side by side: on samples if direct, else on rows or columns
  int parts = 1;              // blocks that share the k rows of a sample
  int64_t sample_blocks = 1;  // per group
  int64_t splits = 1;         // blocks that share the d columns of a sample
  int64_t split_size = 0;     // in tiles for the seeded matrix, in columns for tables
  uint64_t first_tile = 0;    // of the first split
  int64_t tiles = 0;          // from first_tile to the end of the input
  int chunk_words = 0;        // staged transpose: sign words per row that are held at a time
  int band_pitch = 0;   // staged transpose: rows held per band, if its first ones are repeated
  int staged_rows = 0;  // staged transpose: rows held in all
  int replicas = 1;     // staged scatter: copies of the sums, to spread contention
  int64_t flush_columns = 0;  // staged scatter: columns after which the sums start again from zero
  Staging staging{};
  int64_t scratch_bytes = 0;
  double cost = 0;  // estimated time in multiprocessor cycles

  // A seeded projection starts at a multiple of one, and takes the other's tiles at each step.
  int tile_alignment() const {
    return kernel == Kernel::kDirect ? kDirectTilesInFlight : staging.run;
  }
  int tiles_per_step() const {
    return kernel == Kernel::kDirect ? kDirectTilesInFlight : staging.tiles();
  }
};

// Pieces travel among the kernel's parameters, which have room for 32 KB.
constexpr int kMaxPieces = 256;

// Every plan worth considering. Each gives the right result. For a list, the job has the strides of
// the first piece and the columns of all.
std::vector<Plan> candidate_plans(Operation operation, const Job& job, uint64_t offset,
                                  const Device& device, int pieces = 1);

// The cheapest candidate. It depends only on the arguments' sizes, strides and alignment.
Plan choose_plan(Operation operation, const Job& job, uint64_t offset, const Device& device,
                 int pieces = 1);

// For tests and tuning: take this candidate, modulo their number, or the cheapest if negative.
void force_plan(int index);

}  // namespace sjlt::cuda
