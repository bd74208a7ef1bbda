#include "cuda/plan/planner.h"

namespace sjlt::cuda {
namespace {

constexpr int kMaxBlocksPerSm = 16;

double cube(double value) { return value * value * value; }

}  // namespace

bool Planner::has_packs() const {
  const int pack = 16 / bytes();
  return pieces == 1 && job.in.sample_stride == 1 && job.samples % pack == 0 &&
         job.in.stride % pack == 0 && job.in.group_stride % pack == 0 &&
         reinterpret_cast<uintptr_t>(job.in.data) % 16 == 0;
}

int Planner::resident_blocks(const Grid& grid, int registers) const {
  if (grid.shared_bytes > device.shared_per_block) return 0;
  const int shared = std::min(grid.shared_bytes + kReservedSharedBytes, device.shared_per_sm);
  return std::min({kMaxBlocksPerSm, device.threads_per_sm / grid.threads,
                   kRegistersPerSm / (registers * grid.threads), device.shared_per_sm / shared});
}

void Planner::cover_tiles(TiledGrid& grid, int alignment, int step) const {
  const TileRange tiles = tiling.cover(alignment);
  grid.interleaved = interleaved;
  grid.first_tile = tiles.first;
  grid.tiles = tiles.count;
  // At most: each piece starts aligned, and ends with a whole step.
  if (pieces > 1) grid.tiles += int64_t{pieces} * (alignment + step);
}

double Planner::cycles(const Grid& grid, int resident, const Work& work) const {
  using namespace cost;
  const double num_sms = device.num_sms;
  const auto all = static_cast<double>(grid.blocks);
  // The slowest resource sets the time of blocks that run together, but overlap is never perfect,
  // so norms take the place of a maximum.
  const auto wave = [&](double blocks) {
    if (blocks == 0) return 0.0;
    const double together = rounds(blocks, num_sms);
    const double warps = rounds(together * grid.threads, kWarp * kSchedulersPerSm);
    const double core = cube(warps * work.ops * kCyclesPerIssue) + cube(together * work.busy) +
                        cube(work.ops * kCyclesPerOpOfOneWarp + work.wait);
    const double memory =
        cube(work.memory_bytes * blocks / all / num_sms / memory_bytes_per_cycle());
    return std::cbrt(std::hypot(core, memory));
  };
  const double capacity = resident * num_sms;
  const double first =
      kLaunchCycles + std::floor(all / capacity) * wave(capacity) + wave(std::fmod(all, capacity));
  if (grid.scratch_bytes == 0) return first;
  const auto scratch_bytes = static_cast<double>(grid.scratch_bytes);
  return first + (kSecondLaunchCycles + scratch_bytes / num_sms / kScratchBytesPerCycle);
}

}  // namespace sjlt::cuda
