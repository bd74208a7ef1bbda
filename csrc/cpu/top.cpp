// It collects the scores that beat the worst one kept, and now and then drops the worse half.
#include "cpu/top.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace sjlt::cpu {
namespace {

constexpr int64_t kPlaces = int64_t{1} << kSpareBits;

int64_t key_of(double score, int64_t place) {
  const double size = std::fabs(score);
  int64_t bits;
  std::memcpy(&bits, &size, sizeof bits);
  const int64_t rounded = (bits + kPlaces / 2) & -kPlaces;
  return (score < 0 ? -rounded : rounded) - place;
}

int64_t place_of(int64_t key) { return -key & (kPlaces - 1); }

void find_places(const double* scores, int64_t width, int64_t top, int64_t* places) {
  std::vector<int64_t> keys(std::min(width, 2 * top));
  const auto worst_kept = keys.begin() + top - 1;
  auto end = keys.begin();
  double threshold = std::numeric_limits<double>::quiet_NaN();  // which lets every score pass
  for (int64_t place = 0; place < width; ++place) {
    if (scores[place] <= threshold) continue;
    if (end == keys.end()) {
      std::nth_element(keys.begin(), worst_kept, end, std::greater<>());
      threshold = scores[place_of(*worst_kept)];
      end = worst_kept + 1;
    }
    *end++ = key_of(scores[place], place);
  }
  std::nth_element(keys.begin(), worst_kept, end, std::greater<>());
  std::sort(keys.begin(), worst_kept, std::greater<>());
  std::transform(keys.begin(), worst_kept + 1, places, place_of);
}

}  // namespace

void top_places(const TopJob& job, const Threads& threads) {
  threads.run(job.queries, [&](int64_t query) {
    find_places(job.scores + query * job.width, job.width, job.top, job.places + query * job.top);
  });
}

}  // namespace sjlt::cpu
