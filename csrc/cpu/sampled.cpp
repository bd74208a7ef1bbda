// The sampled product: a dot product for each entry.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

template <class Isa, class T>
Sum<T> dot(const T* a, const T* b, int64_t size) {
  constexpr int kLanes = Isa::kBytes / sizeof(Sum<T>);
  constexpr int64_t kChains = 2;  // so that one addition need not wait for the last
  using Values = Vector<Sum<T>, kLanes>;
  Values even{};
  Values odd{};
  const auto add = [&](Values& sums, int64_t i) {
    Values left;
    Values right;
    load_sums<Isa>(a + i, left);
    load_sums<Isa>(b + i, right);
    sums += left * right;
  };
  int64_t i = 0;
  for (; i + kChains * kLanes <= size; i += kChains * kLanes) {
    add(even, i);
    add(odd, i + kLanes);
  }
  even += odd;
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) even[lane] += even[lane + half];
  }
  Sum<T> sum = even[0];
  for (; i < size; ++i) sum += widen(a[i]) * widen(b[i]);
  return sum;
}

template <class Isa, class T>
void sample_entries(const SampledJob& job, int64_t group, int64_t entry, int64_t end) {
  const Pattern& pattern = job.pattern;
  T* out = static_cast<T*>(job.out) + group * pattern.entries;
  for (int64_t line = pattern.line_of(entry); entry < end; ++line) {
    for (const int64_t stop = std::min(end, pattern.start(line + 1)); entry < stop; ++entry) {
      out[entry] = narrow<T>(
          dot<Isa>(job.a.at<T>(group, line), job.b.at<T>(group, pattern.minor[entry]), job.inner));
    }
  }
}

}  // namespace

void sample_product(const SampledJob& job, const Threads& threads) {
  const int64_t entries = job.pattern.entries;
  const int64_t share = ceil_div(int64_t{1} << 19, job.inner + 32);
  const int64_t tasks = ceil_div(entries, share);
  with_dtype(job.dtype, [&](auto element) {
    threads.run(job.groups * tasks, [&](int64_t task) {
      const int64_t begin = task % tasks * share;
      with_simd([&](auto isa) {
        sample_entries<decltype(isa), decltype(element)>(job, task / tasks, begin,
                                                         std::min(entries, begin + share));
      });
    });
  });
}

}  // namespace sjlt::cpu
