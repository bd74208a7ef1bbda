// Products with a matrix that tables define, and the writing of those tables.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/sort.h>

#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_launch.h"

namespace sjlt::bindings {
namespace {

// PyTorch's sort, for tables that the sorting kernel cannot hold.
class WideSorter {
 public:
  WideSorter(const Tables& tables, int32_t k) : tables_(tables), k_(k) {}

  cuda::WideSorted operator()(int64_t first, int64_t columns) {
    const at::Tensor rows =
        at::from_blob(const_cast<int64_t*>(tables_.indices) + first * tables_.c,
                      {columns * tables_.c}, at::TensorOptions(at::kCUDA).dtype(at::kLong));
    at::Tensor sorted;
    std::tie(sorted, entries_) =
        at::sort(rows.clamp(-1, k_).to(at::kInt), /*stable=*/std::optional(true));
    starts_ = at::searchsorted(sorted, at::arange(int64_t{k_} + 1, sorted.options()));
    at::_assert_async(starts_[k_].sub(starts_[0]).eq(rows.numel()),
                      "sjlt: rand_indices holds an index outside [0, proj_dim)");
    return {starts_.const_data_ptr<int64_t>(), entries_.const_data_ptr<int64_t>()};
  }

 private:
  Tables tables_;
  int32_t k_;
  at::Tensor starts_;
  at::Tensor entries_;
};

// A lone piece starts at the tables' first column.
void project_under_tables(const Job& job, const std::vector<Piece>& pieces, const Tables& tables) {
  const Gpu& device = current_device();
  const auto run = [&](const auto& plan) {
    using Plan = std::decay_t<decltype(plan)>;
    if constexpr (std::is_same_v<Plan, cuda::SortedStagedPlan> ||
                  std::is_same_v<Plan, cuda::ScatterStagedPlan>) {
      launch(job, device, plan, tables, pieces);
    } else if constexpr (std::is_same_v<Plan, cuda::SortedDirectPlan>) {
      launch(job, device, plan, tables, WideSorter(tables, job.k));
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

void CudaBackend::write_tables(const Tiling& tiling, const Seed& seed, int64_t* indices,
                               int8_t* signs) {
  check_launch(cuda::write_tables(tiling, seed, indices, signs, current_device().queue()));
}

}  // namespace sjlt::bindings
