// Products with a matrix that tables define, and the writing of those tables.
#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_launch.h"

namespace sjlt::bindings {
namespace {

// A lone piece starts at the tables' first column.
void project_under_tables(const Job& job, const std::vector<Piece>& pieces, const Tables& tables) {
  const Gpu& device = current_device();
  const auto run = [&](const auto& plan) {
    using Plan = std::decay_t<decltype(plan)>;
    if constexpr (std::is_same_v<Plan, cuda::SortedStagedPlan> ||
                  std::is_same_v<Plan, cuda::SortedWidePlan> ||
                  std::is_same_v<Plan, cuda::ScatterStagedPlan>) {
      launch(job, device, plan, tables, pieces);
    } else if constexpr (std::is_same_v<Plan, cuda::SmallPlan> ||
                         std::is_same_v<Plan, cuda::DensePlan>) {
      launch(job, device, plan, Matrix{tables});
    } else {
      launch(job, device, plan, tables);
    }
  };
  cuda::Planner planner = planner_for(job, 0, device, pieces.size());
  try {
    std::visit(run, cuda::choose_plan<cuda::ProjectTablesPlan>(planner));
  } catch (const c10::OutOfMemoryError&) {
    if (planner.sorts == cuda::Sorts::kAlways) throw;
    planner.sorts = cuda::Sorts::kNever;  // a scatter needs no memory for sorted tables
    std::visit(run, cuda::choose_plan<cuda::ProjectTablesPlan>(planner));
  }
}

}  // namespace

void CudaBackend::run(const Job& job, const Tables& tables, bool transposed) {
  if (transposed) return plan_and_launch<cuda::TransposeTablesPlan>(job, tables, 0);
  project_under_tables(job, {{job.in, job.d, 0}}, tables);
}

bool CudaBackend::project_list(const Job& job, const std::vector<Piece>& pieces,
                               const Tables& tables) {
  try {
    project_under_tables(job, pieces, tables);
  } catch (const std::length_error&) {
    return false;
  }
  return true;
}

bool CudaBackend::copies_list(const Job& job, size_t pieces) {
  try {
    return std::holds_alternative<cuda::SortedWidePlan>(
        cuda::choose_plan<cuda::ProjectTablesPlan>(planner_for(job, 0, current_device(), pieces)));
  } catch (const std::length_error&) {
    return false;
  }
}

void CudaBackend::write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices,
                               int8_t* signs) {
  check_launch(cuda::write_tables(tiling, seed, indices, signs, current_device().queue()));
}

}  // namespace sjlt::bindings
