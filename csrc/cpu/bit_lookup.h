// Products of 1-bit rows with queries, by tables. See bit_lookup.cpp.
#pragma once

#include "cpu/kernels.h"

namespace sjlt::cpu {

// Adds the products of as many of the job's first queries as suit it, and returns their number.
int64_t look_up_bit_products(const CodeJob& job, const Threads& threads);

}  // namespace sjlt::cpu
