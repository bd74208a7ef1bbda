#include "cuda/planner.h"

#include <algorithm>

namespace sjlt::cuda {
namespace {

constexpr double kMemoryBytesPerCycle = 12;
constexpr double kCacheBytesPerCycle = 24;
constexpr double kInstructionsPerCycle = 100;
constexpr double kMemoryLatency = 1800;
constexpr double kSecondLaunchCycles = 5000;

constexpr int kRegistersPerMultiprocessor = 65536;
constexpr int kBlocksPerMultiprocessor = 16;
constexpr int kReservedSharedBytes = 1024;
constexpr int kSectorBytes = 32;

}  // namespace

double Planner::sector_use(const View& view) const {
  const int64_t step = clamp(view.stride * bytes(), bytes(), kSectorBytes);
  return bytes() / static_cast<double>(step);
}

bool Planner::packable() const {
  const int pack = 16 / bytes();
  return job.in.sample_stride == 1 && job.samples % pack == 0 &&
         job.in.stride % pack == 0 && job.in.group_stride % pack == 0 &&
         reinterpret_cast<uintptr_t>(job.in.data) % 16 == 0;
}

void Planner::cover_tiles(Plan& plan, int alignment) const {
  plan.first_tile = tiling.tile_of(0) / alignment * alignment;
  plan.tiles = static_cast<int64_t>(tiling.tile_of(job.d - 1) + 1 - plan.first_tile);
}

void Planner::split(Plan& plan, int64_t size, int64_t wanted, int64_t grain) {
  plan.split_size = round_up(ceil_div(size, wanted), grain);
  plan.splits = ceil_div(size, plan.split_size);
}

std::vector<int64_t> Planner::split_choices(int64_t blocks, int resident, bool partial_sums) const {
  const int64_t most = partial_sums ? std::max<int64_t>(1, kMaxPartialBytes * 2 / partial_bytes(2))
                                    : INT32_MAX;
  std::vector<int64_t> choices{1};
  for (const int64_t waves : {1, 2, 4, 8}) {
    const int64_t splits = std::min(most, waves * resident * device.multiprocessors / blocks);
    if (splits > choices.back()) choices.push_back(splits);
  }
  return choices;
}

int64_t Planner::partial_bytes(int64_t splits) const {
  return splits > 1 ? splits * job.projected_elements() * sum_bytes(job.dtype) : 0;
}

int Planner::resident_blocks(const Plan& plan, int registers) const {
  if (plan.shared_bytes > device.shared_per_block) return 0;
  return std::min({kBlocksPerMultiprocessor, device.threads_per_multiprocessor / plan.threads,
                   kRegistersPerMultiprocessor / (registers * plan.threads),
                   device.shared_per_multiprocessor /
                       std::min(plan.shared_bytes + kReservedSharedBytes,
                                device.shared_per_multiprocessor)});
}

void Planner::offer(Plan plan, int resident, const Work& work) {
  if (plan.blocks > INT32_MAX) return;
  const auto blocks = static_cast<double>(plan.blocks);
  const double multiprocessors = device.multiprocessors;
  const double scratch = 2 * static_cast<double>(plan.scratch_bytes);
  const double memory = (long_bytes() + short_bytes()) / multiprocessors / kMemoryBytesPerCycle;
  const double per_multiprocessor = std::ceil(blocks / multiprocessors);
  const double waves = std::ceil(per_multiprocessor / resident);
  const double busy = per_multiprocessor / blocks *
                      std::max({work.instructions / kInstructionsPerCycle, work.shared_cycles,
                                work.cache_bytes / kCacheBytesPerCycle});
  const double waiting = waves * (work.cache_bytes / blocks / work.bytes_in_flight * kMemoryLatency +
                                  work.serial_cycles);
  plan.cost = std::pow(std::pow(memory, 4) + std::pow(busy, 4) + std::pow(waiting, 4), 0.25) +
              scratch / multiprocessors / kCacheBytesPerCycle +
              (plan.scratch_bytes > 0 ? kSecondLaunchCycles : 0);
  plans.push_back(plan);
}

}  // namespace sjlt::cuda
