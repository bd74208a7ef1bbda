// Rounds queries to fixed point, and writes their digits.
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace sjlt::cpu {

void to_digits(const DigitJob& job, const Threads& threads) {
  threads.run(job.count, [&](int64_t query) {
    with_simd([job, query](auto /*isa*/) {
      int64_t sum = 0;
      for (int64_t first = 0; first < job.vector_bytes(); first += kStepBytes) {
        for (int byte = 0; byte < kStepBytes; ++byte) sum += job.write(query, first + byte, byte);
      }
      job.sums[query] += static_cast<double>(sum);
    });
  });
}

}  // namespace sjlt::cpu
