// Runs jobs on PyTorch's threads. Most of its functions mirror those of CudaBackend.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/packed_products.h"
#include "cpu/top.h"

namespace sjlt::bindings {

struct CpuBackend {
  template <class Form>
  static void run(const Job& job, const Form& matrix, bool transposed) {
    transposed ? cpu::transpose(job, matrix, threads()) : cpu::project(job, matrix, threads());
  }
  static void project_list(const Job& job, const std::vector<cpu::ListPiece>& pieces,
                           const Seed& seed) {
    cpu::project(job, seed, threads(), pieces);
  }
  static void write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices,
                           int8_t* signs) {
    cpu::write_tables(tiling, seed, indices, signs, threads());
  }
  // The kernels check each row that they use.
  static void check_rows(const at::Tensor& /*indices*/, int64_t /*k*/) {}

  static void add_terms(const TermsJob& job, const std::vector<Term>& terms, const Seed& seed) {
    cpu::add_terms(job, terms, seed, threads());
  }
  static void add_outer(const OuterJob& job, const Seed& seed) {
    cpu::add_outer(job, seed, threads());
  }
  static void cross_entropies(const CrossEntropyJob& job) { cpu::cross_entropies(job, threads()); }
  static void cross_entropy_gradients(const CrossEntropyJob& job) {
    cpu::cross_entropy_gradients(job, threads());
  }

  static void block_sums(const BlockSumsJob& job) { cpu::block_sums(job, threads()); }
  static void round_rows(const RoundingJob& job) { cpu::round_rows(job, threads()); }
  static void to_digits(const DigitJob& job) { cpu::to_digits(job, threads()); }
  static void code_products(const CodeJob& job) { cpu::code_products(job, threads()); }
  static void packed_products(const cpu::PackedJob& job) { cpu::packed_products(job, threads()); }
  static void top_places(const cpu::TopJob& job) { cpu::top_places(job, threads()); }
  static void float_products(const FloatJob& job) { cpu::float_products(job, threads()); }

  static bool with_checked(const Pattern& pattern, const std::function<void()>& work,
                           const IndexCopies& copies) {
    if (!cpu::is_well_formed(pattern, threads())) return false;
    if (copies.minor.data != nullptr) {
      copy(pattern.major, copies.major, pattern.lines + 1);
      copy(pattern.minor, copies.minor, pattern.entries);
    }
    work();
    return true;
  }
  static void project_lines(const SparseJob& job, const Matrix& matrix, const LineSink& sink) {
    cpu::project_lines(job, matrix, sink, threads());
  }
  static void scatter_entries(const SparseJob& job, const Matrix& matrix, const ScatterSink& sink) {
    cpu::scatter_entries(job, matrix, sink, threads());
  }
  static void project_to_csr(const SparseJob& job, const Matrix& matrix, const cpu::CsrSink& sink) {
    cpu::project_to_csr(job, matrix, sink, threads());
  }
  static at::Tensor as_operand(const at::Tensor& rows) {
    return rows.stride(-1) == 1 ? rows : rows.contiguous();
  }
  static void sample_product(const SampledJob& job) { cpu::sample_product(job, threads()); }

 private:
  static void copy(Indices source, Indices target, int64_t count) {
    std::memcpy(target.data, source.data, count * (source.wide ? 8 : 4));
  }
  static void run_tasks(int64_t tasks, const std::function<void(int64_t)>& body) {
    // Tasks differ in size, so each thread takes the next one that is free.
    std::atomic<int64_t> next{0};
    try {
      at::parallel_for(0, tasks, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
        for (int64_t task = next++; task < tasks; task = next++) body(task);
      });
    } catch (const std::out_of_range& error) {
      TORCH_CHECK_INDEX(false, error.what());
    }
  }
  static cpu::Threads threads() { return {at::get_num_threads(), run_tasks}; }
};

}  // namespace sjlt::bindings
