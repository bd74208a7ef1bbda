// What the CUDA back end offers to the bindings.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

#include "core/block_sums.h"
#include "core/convolution.h"
#include "core/cross_entropy.h"
#include "core/factored.h"
#include "core/feature_sums.h"
#include "core/rounding.h"
#include "core/scoring.h"
#include "cuda/plan/factored.h"
#include "cuda/plan/list.h"
#include "cuda/plan/outer.h"
#include "cuda/plan/plans.h"
#include "cuda/plan/sparse.h"
#include "cuda/plan/term_list.h"

namespace sjlt::cuda {

struct Queue {
  cudaStream_t stream;
  int shared_per_block;
  bool is_hopper;
};

struct Launch {
  Job job;
  void* scratch;  // the plan's scratch_bytes of device memory
  Queue queue;
};

// A copy of pieces into one (samples, columns) matrix, where their offsets place them and zeros
// fill their gaps. Either its rows are contiguous, or its columns are aligned packs of 16 bytes.
struct Join {
  View out;
  int64_t first_sample;  // of the pieces
  int64_t samples;
  DType dtype;
};

// The type of the plan says which operation runs.
cudaError_t run(const Launch& launch, const ProjectPlan& chosen, const Seed& seed);
cudaError_t run(const Launch& launch, const ProjectPlan& chosen, const std::vector<Piece>& pieces,
                const Seed& seed);
// The pieces have contiguous samples, and follow one another from the seed's offset on.
cudaError_t run(const Launch& launch, const StreamedListPlan& plan,
                const std::vector<TypedPiece>& list, const Seed& seed);
cudaError_t run(const Launch& launch, const ProjectPairedPlan& plan, const Seed& seed);
cudaError_t run(const Launch& launch, const TransposePlan& chosen, const Seed& seed);
cudaError_t run(const Launch& launch, const TransposePairedPlan& plan, const Seed& seed);
cudaError_t run(const Launch& launch, const ColumnPlan& plan, const Tables& tables);
cudaError_t run(const Launch& launch, const ScatterStagedPlan& plan, const Tables& tables,
                const std::vector<Piece>& pieces);
cudaError_t run(const Launch& launch, const SortedStagedPlan& plan, const Tables& tables,
                std::vector<Piece> pieces);
cudaError_t run(const Launch& launch, const SortedDirectPlan& plan, const Tables& tables);
cudaError_t run(const Launch& launch, const SortedWidePlan& plan, const Tables& tables,
                const std::vector<Piece>& pieces);
cudaError_t run(const Launch& launch, const TransposeTablesPlan& chosen, const Tables& tables);
cudaError_t run(const Launch& launch, const SmallPlan& plan, const Matrix& matrix);
cudaError_t run(const Launch& launch, const FactoredPlan& plan, const FactoredJob& factors,
                const Seed& seed);
// The scratch space starts as (d + 1, k) zeros. `multiply` finds the signs in its first d rows, and
// writes the output. If the plan has sums, it writes those instead, unscaled and in the same
// layout.
cudaError_t run(const Launch& launch, const DensePlan& plan, const Matrix& matrix, void* sums,
                const std::function<void()>& multiply);

// Copies these columns of the pieces into (samples, count), and leaves others of the `width` alone.
cudaError_t gather_columns(const std::vector<Piece>& pieces, const int64_t* columns, int64_t count,
                           int64_t width, int64_t samples, DType dtype, void* out,
                           const Queue& queue);

// With one position, each row's features are contiguous, and start and end at multiples of
// kWordBytes.
cudaError_t feature_sums(const FeatureSumsJob& job, const Queue& queue);

cudaError_t add_terms(const TermsJob& job, const std::vector<Term>& terms, const Seed& seed,
                      const TermsPlan& plan, void* scratch, const Queue& queue);
cudaError_t add_outer(const OuterJob& job, const Seed& seed, const OuterPlan& plan, void* scratch,
                      const Queue& queue);

// A label that is neither a class nor ignored fails an assertion.
cudaError_t cross_entropies(const CrossEntropyJob& job, const Queue& queue);
cudaError_t cross_entropy_gradients(const CrossEntropyJob& job, const Queue& queue);

cudaError_t depthwise_sums(const DepthwiseJob& job, DType dtype, const Queue& queue);

// As (samples, positions, features), for one group, with no padding, and fewer than 2³¹ channels
// over all positions. Each pixel's channels are contiguous, and start and end at multiples of
// kWordBytes.
cudaError_t patches_by_position(const PatchJob& job, const Queue& queue);
// As (samples, groups, features, positions), for fewer than 2³¹ positions.
cudaError_t patches_by_feature(const PatchJob& job, const Queue& queue);

// One group of rows with at most 32 tiles, c = 1, no offset and no float64. Rows are aligned as
// above, in both the input and the output. `factors` is null, or such a row that multiplies each.
cudaError_t project_short_rows(const Job& job, const void* factors, const Seed& seed,
                               const Queue& queue);

cudaError_t copy_matrices(const std::vector<Copy>& copies, DType dtype, const Queue& queue);
// Up to kMaxPieces pieces with contiguous samples, in the order of their columns.
cudaError_t join_pieces(const std::vector<Piece>& pieces, const Join& join, const Queue& queue);

cudaError_t block_sums(const BlockSumsJob& job, const Queue& queue);
cudaError_t round_rows(const RoundingJob& job, const Queue& queue);
cudaError_t to_digits(const DigitJob& job, const Queue& queue);
cudaError_t code_products(const CodeJob& job, const Queue& queue);
cudaError_t float_products(const FloatJob& job, const Queue& queue);

// Writes the seeded matrix as (d, c) tables.
cudaError_t write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                         const Queue& queue);

// Sets `flawed` if the pattern is malformed. Given null, it fails an assertion instead.
cudaError_t check_pattern(const Pattern& pattern, const IndexCopies& copies, bool* flawed,
                          const Queue& queue);

// The functions below stay within their memory whatever the pattern holds.
cudaError_t project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink,
                          const LinePlan& plan, void* scratch, const Queue& queue);
cudaError_t scatter_entries(const SparseJob& job, const Matrix& matrix, const ScatterSink& sink,
                            const Queue& queue);

// Operands have unit stride, and rows that are aligned to 16 bytes and padded to that with zeros.
cudaError_t sample_product(const SampledJob& job, const std::optional<PanelPlan>& panels,
                           const Queue& queue);

}  // namespace sjlt::cuda
