// Lets fit.py ask the planner for its estimates. That script supplies a costs.h with variables.
#include "cuda/plan/planner.h"

namespace {

using namespace sjlt;
using namespace sjlt::cuda;

template <class Plan>
int write_costs(const Planner& planner, const int64_t* indices, int64_t count, double* cycles) {
  Candidates<Plan> all;
  add_candidates(planner, all);
  for (int64_t i = 0; i < count; ++i) cycles[i] = all[indices[i] % all.size()].cycles;
  return static_cast<int>(all.size());
}

}  // namespace

struct Call {
  int64_t batch, d, k, c, dtype, dim, transposed, tables, deterministic;
  int64_t sample_stride, stride, address;
};

// Returns the number of candidates.
extern "C" int estimate(const Call* call, const Device* device, const int64_t* indices,
                        int64_t count, double* cycles) {
  const int64_t size = call->transposed ? call->d : call->k;
  const bool along_rows = call->dim == 1 || call->batch == 1;
  const Job job{{reinterpret_cast<void*>(call->address), 0, call->sample_stride, call->stride},
                nullptr,
                {nullptr, size * call->batch, along_rows ? size : 1, along_rows ? 1 : call->batch},
                1,
                call->batch,
                call->d,
                static_cast<int32_t>(call->k),
                static_cast<int32_t>(call->c),
                static_cast<DType>(call->dtype),
                false};
  Planner planner(job, 0, *device);
  if (call->deterministic) planner.sorts = Sorts::kAlways;
  const auto write =
      call->tables
          ? (call->transposed ? write_costs<TransposeTablesPlan> : write_costs<ProjectTablesPlan>)
          : (call->transposed ? write_costs<TransposePlan> : write_costs<ProjectPlan>);
  return write(planner, indices, count, cycles);
}
