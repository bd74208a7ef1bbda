// Adds the projections of some terms to sums in place.
#include "cpu/runs.h"

namespace sjlt::cpu {

void add_terms(const TermsJob& job, const std::vector<Term>& terms, const Seed& seed,
               const Threads& threads) {
  for (const Term& term : terms) {
    with_dtype(term.dtype, [&](auto element) {
      using T = decltype(element);
      const auto factor = static_cast<Sum<T>>(term.factor);
      const auto fill = [&](auto /*isa*/, int64_t sample, const Run& run, Sum<T>* entries) {
        const T* values =
            static_cast<const T*>(term.data) + sample * term.sample_stride + run.entry;
        for (int32_t i = 0; i < run.count; ++i) entries[i] = factor * widen(values[i]);
      };
      add_runs(SeededMatrix(job.tiling(term), seed), job.samples, static_cast<Sum<T>*>(job.out),
               threads, fill);
    });
  }
}

}  // namespace sjlt::cpu
