// Products of 1-bit rows with queries, by tables. See bit_lookup.cpp.
#pragma once

#include "cpu/packed_products.h"

namespace sjlt::cpu {

// Adds the products of as many of the job's first queries as suit it, and returns their number.
// Unless that is zero, it has visited the rows.
int64_t look_up_bit_products(const CodeJob& job, const RowVisitor& visitor, const Threads& threads);

}  // namespace sjlt::cpu
