// Products of packed rows with many queries, by tables. See batch_lookup.cpp.
#pragma once

#include "cpu/packed_products.h"

namespace sjlt::cpu {

// Adds the products of as many of the job's first queries as suit it, and returns their number.
// Unless that is zero, it has visited the rows.
int64_t look_up_batch_products(const CodeJob& job, const RowVisitor& visitor,
                               const Threads& threads);

}  // namespace sjlt::cpu
