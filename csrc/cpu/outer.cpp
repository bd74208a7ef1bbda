// Projects a product of few tokens without storing it: each run of entries is formed as it is
// added.
#include <memory>

#include "cpu/runs.h"

namespace sjlt::cpu {
namespace {

// From one token's copy to the next. An odd number of cache lines spreads them over the cache.
int64_t token_stride(const OuterJob& job) {
  return round_up(job.features() + kOverrun, kOverrun) | kOverrun;
}

// As (tokens, features), with the job's factor in the rows.
template <class T>
void copy_sample(const OuterJob& job, int64_t sample, Sum<T>* target) {
  const auto factor = static_cast<Sum<T>>(job.factor);
  for (int64_t token = 0; token < job.tokens; ++token) {
    const T* row = job.rows.at<T>(sample, token);
    const T* column = job.columns.at<T>(sample, token);
    for (int32_t i = 0; i < job.height; ++i) *target++ = factor * widen(row[i * job.rows.stride]);
    for (int32_t j = 0; j < job.width; ++j) *target++ = widen(column[j * job.columns.stride]);
    target = std::fill_n(target, token_stride(job) - job.features(), 0);
  }
}

// Forms kVectors vectors of one line of the product. It reads and writes past the line's end.
template <class Isa, int kVectors, class S>
void form_vectors(const S* row, const S* column, int64_t tokens, int64_t stride, S* entries) {
  constexpr int64_t kLanes = Isa::kBytes / sizeof(S);
  using Values = Vector<S, kLanes>;
  Values sums[kVectors]{};
  for (int64_t token = 0; token < tokens; ++token, row += stride, column += stride) {
#pragma GCC unroll 4
    for (int n = 0; n < kVectors; ++n) {
      Values values;
      load_sums<Isa>(column + n * kLanes, values);
      sums[n] += values * *row;
    }
  }
#pragma GCC unroll 4
  for (int n = 0; n < kVectors; ++n) memcpy(entries + n * kLanes, &sums[n], sizeof(Values));
}

template <class Isa, class S>
void form_run(const OuterJob& job, const S* factors, const Run& run, S* entries) {
  constexpr int kLanes = Isa::kBytes / sizeof(S);
  constexpr int kChains = 4;  // so that one addition need not wait for the last
  const int64_t tokens = job.tokens;
  const int64_t stride = token_stride(job);
  const auto entry = static_cast<int32_t>(run.entry);
  const S* row = factors + entry / job.width;
  int32_t first = entry % job.width;
  for (int32_t left = run.count; left > 0; ++row) {
    const int32_t count = std::min(left, job.width - first);
    const S* column = factors + job.height + first;
    int32_t i = 0;
    for (; i + (kChains - 1) * kLanes < count; i += kChains * kLanes)
      form_vectors<Isa, kChains>(row, column + i, tokens, stride, entries + i);
    for (; i < count; i += kLanes)
      form_vectors<Isa, 1>(row, column + i, tokens, stride, entries + i);
    entries += count;
    left -= count;
    first = 0;
  }
}

}  // namespace

void add_outer(const OuterJob& job, const Seed& seed, const Threads& threads) {
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t size = job.tokens * token_stride(job);  // of a sample
    const std::unique_ptr<Sum<T>[]> factors(new Sum<T>[job.samples * size]);
    const int64_t samples = ceil_div(int64_t{1} << 16, size);
    threads.run(ceil_div(job.samples, samples), [&](int64_t task) {
      const int64_t end = std::min(job.samples, (task + 1) * samples);
      for (int64_t sample = task * samples; sample < end; ++sample)
        copy_sample<T>(job, sample, factors.get() + sample * size);
    });
    const auto fill = [&](auto isa, int64_t sample, const Run& run, Sum<T>* entries) {
      form_run<decltype(isa)>(job, factors.get() + sample * size, run, entries);
    };
    add_runs(SeededMatrix(job.tiling, seed), job.samples, static_cast<Sum<T>*>(job.out), threads,
             fill);
  });
}

}  // namespace sjlt::cpu
