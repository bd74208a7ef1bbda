// Runs jobs on PyTorch's current device and stream, with scratch space from its allocator.
// The cuda_*.cpp files define it. setup.py leaves files of that name out of a CPU-only build.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "core/block_sums.h"
#include "core/convolution.h"
#include "core/cross_entropy.h"
#include "core/factored.h"
#include "core/feature_sums.h"
#include "core/outer.h"
#include "core/rounding.h"
#include "core/scoring.h"
#include "core/sparse.h"
#include "core/term_list.h"
#include "cuda/plan/plans.h"

namespace sjlt::bindings {

struct CudaBackend {
  static const cuda::Device& limits_of(c10::DeviceIndex index);
  // For tests, before any thread starts: plans all later calls as for another GPU.
  static void pretend_limits(const cuda::Device& limits);

  static void run(const Job& job, const Seed& seed, bool transposed);
  static void run(const Job& job, const Tables& tables, bool transposed);
  static void write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs);
  // Raises an IndexError for a row outside [0, k). See the definition for when it looks.
  static void check_rows(const at::Tensor& indices, int64_t k);

  static void project_list(const Job& job, const std::vector<Piece>& pieces, const Seed& seed);
  // For pieces with contiguous samples. Returns false, having done nothing, if no kernel suits.
  static bool project_list(const Job& job, const std::vector<Piece>& pieces, const Tables& tables);
  // Whether that would copy so many pieces, which makes a thin one cost no more than its bytes.
  static bool copies_list(const Job& job, size_t pieces);
  // For pieces with contiguous samples that follow one another from the seed's offset on.
  static void stream_list(const Job& job, const std::vector<TypedPiece>& pieces, const Seed& seed);
  static void copy_matrices(const std::vector<Copy>& copies, DType dtype);
  // Copies pieces with contiguous samples to the columns of `out` that their offsets name.
  static void join_pieces(const std::vector<Piece>& pieces, const at::Tensor& out);
  static void gather_columns(const std::vector<Piece>& pieces, const at::Tensor& columns,
                             int64_t width, const at::Tensor& out);
  static void project_factored(const Job& job, const FactoredJob& factors, const Seed& seed);
  static void project_short_rows(const Job& job, const void* factors, const Seed& seed);
  static void feature_sums(const FeatureSumsJob& job);
  static void depthwise_sums(const DepthwiseJob& job, DType dtype);
  static void patches(const PatchJob& job, bool by_position);
  // rows.mT @ columns for float32 in TF32, whatever PyTorch's setting for products is. Each factor
  // must be contiguous along one of its last two dimensions, and not overlap itself.
  static at::Tensor products_in_tf32(const at::Tensor& rows, const at::Tensor& columns);
  static void add_terms(const TermsJob& job, const std::vector<Term>& terms, const Seed& seed);
  static void add_outer(const OuterJob& job, const Seed& seed);
  static void cross_entropies(const CrossEntropyJob& job);
  static void cross_entropy_gradients(const CrossEntropyJob& job);

  static void block_sums(const BlockSumsJob& job);
  static void round_rows(const RoundingJob& job);
  static void to_digits(const DigitJob& job);
  static void code_products(const CodeJob& job);
  static void float_products(const FloatJob& job);

  // Whether the pattern is well formed. If it is not, `work` may or may not have run.
  static bool with_checked(const Pattern& pattern, const std::function<void()>& work,
                           const IndexCopies& copies);
  static void project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink);
  static void scatter_entries(const SparseJob& job, const Matrix& matrix, const ScatterSink& sink);
  // A ([groups,] rows, inner) tensor in the form that sample_product reads, copied if need be.
  static at::Tensor as_operand(const at::Tensor& rows);
  static void sample_product(const SampledJob& job);
};

}  // namespace sjlt::bindings
