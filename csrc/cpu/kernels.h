// What the CPU back end offers to the bindings. Results never depend on the number of threads, and
// only those of sample_product, float_products, add_outer, round_rows and the cross-entropy depend
// on the instruction set.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/block_sums.h"
#include "core/cross_entropy.h"
#include "core/job.h"
#include "core/matrix.h"
#include "core/outer.h"
#include "core/rounding.h"
#include "core/scoring.h"
#include "core/sparse.h"
#include "core/term_list.h"

namespace sjlt::cpu {

// The caller's thread pool. `run` calls body(0) to body(tasks - 1), and passes on exceptions.
struct Threads {
  int count;
  void (*run)(int64_t tasks, const std::function<void(int64_t)>& body);
};

// One tensor of a list, which holds these columns of a job.
struct ListPiece {
  View in;
  int64_t begin;
  int64_t end;
  DType dtype;  // the job's, or a narrower one
};

struct CsrEntries {
  Indices positions;
  void* values;
  DType dtype;
};

// A (height, width) CSR result, whose number of entries is not known beforehand.
struct CsrSink {
  bool samples_are_lines;  // of the input
  bool samples_first;      // the result is (samples, k), and not (k, samples)
  int64_t height;
  int64_t width;
  int64_t* starts;
  // Each is called once.
  std::function<void*(size_t bytes)> scratch;
  std::function<CsrEntries(int64_t entries)> allocate;
};

// If there are pieces, they replace the job's input, whose strides must be {0, 0, 1}. They run from
// column 0 to d in order, and any columns between them are zero.
void project(const Job& job, const Seed& seed, const Threads& threads,
             const std::vector<ListPiece>& pieces = {});
void transpose(const Job& job, const Seed& seed, const Threads& threads);
// These throw std::out_of_range for a row outside [0, k).
void project(const Job& job, const Tables& tables, const Threads& threads);
void transpose(const Job& job, const Tables& tables, const Threads& threads);

void add_terms(const TermsJob& job, const std::vector<Term>& terms, const Seed& seed,
               const Threads& threads);
void add_outer(const OuterJob& job, const Seed& seed, const Threads& threads);

// It throws std::out_of_range for a label that is neither a class nor ignored.
void cross_entropies(const CrossEntropyJob& job, const Threads& threads);
void cross_entropy_gradients(const CrossEntropyJob& job, const Threads& threads);

// Writes the seeded matrix as (d, c) tables.
void write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices, int8_t* signs,
                  const Threads& threads);

void block_sums(const BlockSumsJob& job, const Threads& threads);
void round_rows(const RoundingJob& job, const Threads& threads);
void to_digits(const DigitJob& job, const Threads& threads);
void code_products(const CodeJob& job, const Threads& threads);
void float_products(const FloatJob& job, const Threads& threads);

// The functions below need a well-formed pattern.
bool is_well_formed(const Pattern& pattern, const Threads& threads);
void project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink,
                   const Threads& threads);
void scatter_entries(const SparseJob& job, const Matrix& matrix, const ScatterSink& sink,
                     const Threads& threads);
void project_to_csr(const SparseJob& job, const Matrix& matrix, const CsrSink& sink,
                    const Threads& threads);
// Operands have unit stride.
void sample_product(const SampledJob& job, const Threads& threads);

// The instruction sets that this processor has, ending with the one used by default.
std::vector<std::string> instruction_sets();
// For tests and benchmarks.
void use_instruction_set(const std::string& name);

}  // namespace sjlt::cpu
