#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

// Per multiprocessor.
constexpr int kRegisters = 65536;
constexpr int kMaxBlocks = 16;
constexpr int kSchedulers = 4;
constexpr int kReservedSharedBytes = 1024;  // for each block
constexpr double kMemoryBytesPerCycle = 11.9;
constexpr double kScratchBytesPerCycle = 5.5;

constexpr double kCyclesPerIssue = 1.2;
constexpr double kCyclesPerInstructionOfOneWarp = 2.3;
constexpr double kLaunchCycles = 4800;
constexpr double kSecondLaunchCycles = 7400;

double cube(double value) { return value * value * value; }

}  // namespace

int Planner::resident_blocks(const Plan& plan, int registers) const {
  if (plan.shared_bytes > device.shared_per_block) return 0;
  const int shared =
      std::min(plan.shared_bytes + kReservedSharedBytes, device.shared_per_multiprocessor);
  return std::min({kMaxBlocks, device.threads_per_multiprocessor / plan.threads,
                   kRegisters / (registers * plan.threads),
                   device.shared_per_multiprocessor / shared});
}

void Planner::cover_tiles(Plan& plan, int alignment) const {
  const TileRange tiles = tiling.cover(alignment);
  plan.first_tile = tiles.first;
  plan.tiles = tiles.count;
  // At most: each piece starts aligned, and ends with a whole step.
  if (pieces > 1) plan.tiles += int64_t{pieces} * (alignment + plan.tiles_per_step());
}

void Planner::offer(Plan plan, int resident, const Work& work) {
  if (plan.blocks > INT32_MAX) return;
  const double multiprocessors = device.multiprocessors;
  // The slowest resource sets the time of blocks that run together, but overlap is never perfect,
  // so norms take the place of a maximum.
  const auto wave = [&](double blocks) {
    if (blocks == 0) return 0.0;
    const double together = rounds(blocks, multiprocessors);
    const double warps = rounds(together * plan.threads, kWarp * kSchedulers);
    const double core = cube(warps * work.instructions * kCyclesPerIssue) +
                        cube(together * work.load_cycles) +
                        cube(work.instructions * kCyclesPerInstructionOfOneWarp + work.wait_cycles);
    const double memory = cube(work.memory_bytes * blocks / static_cast<double>(plan.blocks) /
                               multiprocessors / kMemoryBytesPerCycle);
    return std::cbrt(std::hypot(core, memory));
  };
  const double capacity = resident * multiprocessors;
  const auto blocks = static_cast<double>(plan.blocks);
  plan.cost = kLaunchCycles + std::floor(blocks / capacity) * wave(capacity) +
              wave(std::fmod(blocks, capacity));
  if (plan.scratch_bytes > 0) {
    plan.cost += kSecondLaunchCycles +
                 static_cast<double>(plan.scratch_bytes) / multiprocessors / kScratchBytesPerCycle;
  }
  plans.push_back(plan);
}

}  // namespace sjlt::cuda
