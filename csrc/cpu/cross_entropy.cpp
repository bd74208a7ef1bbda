// The cross-entropy of each row of logits, and its gradient. A row stays in the cache between the
// passes over it.
#include <algorithm>
#include <stdexcept>

#include "cpu/exp.h"
#include "cpu/kernels.h"

namespace sjlt::cpu {
namespace {

template <class Isa, class T>
class Row {
 public:
  using S = Sum<T>;

  Row(const T* logits, int64_t classes) : logits_(logits), classes_(classes) {}

  Normaliser<S> normaliser() const {
    const S largest = largest_logit();
    double total = 0;  // so that a long row loses no small terms
    for (int64_t first = 0; first < classes_; first += kBlock) {
      Values sums{};
      for_each_vector(first, first + kBlock, [&](int64_t /*position*/, Values& values) {
        values -= largest;
        exponentiate<S, kLanes>(values);
        sums += values;
      });
      total += sum_of_lanes<S, kLanes>(sums);
    }
    return {largest, static_cast<S>(std::log(total))};
  }

  void write_gradient(const Normaliser<S> normaliser, int64_t label, S weight, T* gradient) const {
    alignas(64) S block[kBlock];
    for (int64_t first = 0; first < classes_; first += kBlock) {
      for_each_vector(first, first + kBlock, [&](int64_t position, Values& values) {
        values = normaliser.log_probability(values);
        exponentiate<S, kLanes>(values);
        memcpy(block + (position - first), &values, sizeof values);
      });
      const int64_t count = std::min(kBlock, classes_ - first);
      if (is_below(label - first, count)) block[label - first] -= 1;
      for (int64_t i = 0; i < count; ++i) gradient[first + i] = narrow<T>(weight * block[i]);
    }
  }

 private:
  static constexpr int kLanes = Isa::kBytes / sizeof(S);
  static constexpr int64_t kBlock = 512;
  static constexpr S kInfinity = std::numeric_limits<S>::infinity();
  using Values = Vector<S, kLanes>;

  // Calls body(position, values). Past the row's end, the values are -inf.
  template <class Body>
  void for_each_vector(int64_t position, int64_t end, const Body& body) const {
    end = std::min(end, classes_);
    for (; position + kLanes <= end; position += kLanes) {
      Values values{};
      load_sums<Isa>(logits_ + position, values);
      body(position, values);
    }
    if (position == end) return;
    T last[kLanes];
    std::fill_n(last, kLanes, narrow<T>(-kInfinity));
    std::copy(logits_ + position, logits_ + end, last);
    Values values{};
    load_sums<Isa>(last, values);
    body(position, values);
  }

  // It skips NaNs, which show in the sum.
  S largest_logit() const {
    Values largest = Values{} - kInfinity;
    for_each_vector(0, classes_, [&](int64_t /*position*/, const Values& values) {
      largest = values > largest ? values : largest;
    });
    S lanes[kLanes];
    memcpy(lanes, &largest, sizeof lanes);
    return *std::max_element(lanes, lanes + kLanes);
  }

  const T* logits_;
  int64_t classes_;
};

[[noreturn, gnu::noinline]] void refuse_label(int64_t label, int64_t classes) {
  throw std::out_of_range("Target " + std::to_string(label) + " is out of bounds for " +
                          std::to_string(classes) + " classes. Only -100 is ignored");
}

template <class Isa, class T>
void write_loss(const CrossEntropyJob& job, int64_t number) {
  const int64_t label = job.labels[number];
  job.normaliser<T>(number) = {};
  job.loss<T>(number) = 0;
  if (label == kIgnoredLabel) return;
  if (!is_below(label, job.classes)) refuse_label(label, job.classes);
  const T* logits = job.row<T>(number);
  const auto normaliser = Row<Isa, T>(logits, job.classes).normaliser();
  job.normaliser<T>(number) = normaliser;
  job.loss<T>(number) = -normaliser.log_probability(widen(logits[label]));
}

template <class Isa, class T>
void write_gradient(const CrossEntropyJob& job, int64_t number) {
  const int64_t label = job.labels[number];
  T* gradient = job.gradient<T>(number);
  if (label == kIgnoredLabel) {
    std::fill_n(gradient, job.classes, T{});
    return;
  }
  const Row<Isa, T> row(job.row<T>(number), job.classes);
  row.write_gradient(job.normaliser<T>(number), label, job.loss<T>(number), gradient);
}

// Calls body(isa, element, number) for each row.
template <class Body>
void for_each_row(const CrossEntropyJob& job, const Threads& threads, const Body& body) {
  const int64_t rows = ceil_div(int64_t{1} << 16, job.classes + 32);
  with_dtype(job.dtype, [&](auto element) {
    threads.run(ceil_div(job.rows, rows), [&](int64_t task) {
      const int64_t end = std::min(job.rows, (task + 1) * rows);
      with_simd([&](auto isa) {
        for (int64_t number = task * rows; number < end; ++number) body(isa, element, number);
      });
    });
  });
}

}  // namespace

void cross_entropies(const CrossEntropyJob& job, const Threads& threads) {
  for_each_row(job, threads, [&](auto isa, auto element, int64_t number) {
    write_loss<decltype(isa), decltype(element)>(job, number);
  });
}

void cross_entropy_gradients(const CrossEntropyJob& job, const Threads& threads) {
  for_each_row(job, threads, [&](auto isa, auto element, int64_t number) {
    write_gradient<decltype(isa), decltype(element)>(job, number);
  });
}

}  // namespace sjlt::cpu
