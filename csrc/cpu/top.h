// The places of the highest scores. sjlt/attribution/_scoring/top.py defines their order.
#pragma once

#include "cpu/kernels.h"

namespace sjlt::cpu {

// The bits of a float64 that float32 lacks. In a key, they hold the score's place instead.
constexpr int kSpareBits = 29;

struct TopJob {
  const double* scores;  // (queries, width), with no NaN
  int64_t queries;
  int64_t width;    // at most 2^kSpareBits
  int64_t top;      // from 1 to the width
  int64_t* places;  // (queries, top), the best first
};

void top_places(const TopJob& job, const Threads& threads);

}  // namespace sjlt::cpu
