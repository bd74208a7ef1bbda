// The heads and weights are read during the scan of the codes, whose prefetches also bring them.
#include "cpu/packed_products.h"

#include <memory>

#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

template <class Isa>
double weights_product(const BFloat16* weights, const double* in_basis, int64_t count) {
  constexpr int kLanes = Isa::kBytes / 8;
  constexpr int kSums = 4;
  using Doubles = Vector<double, kLanes>;
  Doubles sums[kSums] = {};
  int64_t done = 0;
  for (; done + int64_t{kSums} * kLanes <= count; done += int64_t{kSums} * kLanes) {
    Doubles widened[kSums];
#pragma GCC unroll 2
    for (int i = 0; i < kSums; i += 2) {
      Vector<float, 2 * kLanes> floats;
      load_sums<Isa>(weights + done + int64_t{i} * kLanes, floats);
      Isa::to_doubles(floats, widened[i], widened[i + 1]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kSums; ++i) {
      Doubles factors;
      memcpy(&factors, in_basis + done + int64_t{i} * kLanes, sizeof factors);
      sums[i] += widened[i] * factors;
    }
  }
  double total = sum_of_lanes<double, kLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; done < count; ++done) total += widen(weights[done]) * in_basis[done];
  return total;
}

}  // namespace

void packed_products(const PackedJob& job, const Threads& threads) {
  const CodeJob& codes = job.codes;
  const std::unique_ptr<float[]> scales(new float[codes.rows]);
  const std::unique_ptr<double[]> with_weights(new double[codes.queries * codes.rows]);

  const auto read_heads = [&](int64_t first_row, int64_t last_row) {
    with_simd([&](auto isa) {
      for (int64_t row = first_row; row < last_row; ++row) {
        const uint8_t* head = job.rows + row * codes.row_stride;
        memcpy(&job.norms[row], head, sizeof(double));
        memcpy(&scales[row], head + sizeof(double), sizeof(float));
        const auto* weights = reinterpret_cast<const BFloat16*>(head + kHeadBytes);
        for (int64_t query = 0; query < codes.queries; ++query) {
          with_weights[query * codes.rows + row] = weights_product<decltype(isa)>(
              weights, job.in_basis + query * job.directions, job.directions);
        }
      }
    });
  };
  code_products(codes, RowVisitor{codes.codes - job.rows, read_heads}, threads);

  threads.run(codes.queries, [&](int64_t query) {
    double* out = codes.out + query * codes.rows;
    const double* others = &with_weights[query * codes.rows];
    const double start = job.starts[query];
    const double factor = job.factors[query];
    for (int64_t row = 0; row < codes.rows; ++row) {
      out[row] = (out[row] + start) * factor * scales[row] + others[row];
    }
  });
}

}  // namespace sjlt::cpu
