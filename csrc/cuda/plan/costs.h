// The fitted constants of the planner. They only rank plans: a wrong one costs time, and never
// gives a wrong result. They are fitted to the H100 times of the candidates that this records:
//
//     python -m benchmarks.tune forward transpose columns tables sweep --json plans.jsonl
//
// A name ends in its unit:
//     Ops    instructions of one thread
//     Busy   cycles for which a block keeps the load/store unit busy
//     Wait   cycles of latency that a block's own work does not hide
//     Waste  extra memory traffic, as a share of the input
#pragma once

namespace sjlt::cuda::cost {

constexpr double kMemoryEfficiency = 0.928;  // of the device's peak bandwidth
constexpr double kScratchBytesPerCycle = 5.5;
constexpr double kCyclesPerIssue = 1.2;
constexpr double kCyclesPerOpOfOneWarp = 2.3;
constexpr double kLaunchCycles = 4800;
constexpr double kSecondLaunchCycles = 7400;
constexpr double kStoredByteBusy = 1.4;  // for each warp
constexpr double kStagedValueOps = 39;   // to move one between global and shared memory

namespace project_direct {
constexpr double kSetupOps = 240, kTileOps = 69, kLoadOps = 8;
constexpr double kLoadBusy = 2.4, kScatteredStoreBusy = 5.5;
constexpr double kSetupWait = 900, kStepWait = 850;
// Bands miss each other's data in the cache when there are more rows than running threads, and
// when they drift apart. Half of the drift has set in after kDriftTiles.
constexpr double kPassesPerWave = 1.85, kRereadWaste = 0.1, kDriftWaste = 0.15, kDriftTiles = 256;
constexpr double kAlongRowsWaste = 0.1, kAcrossSamplesWaste = 0.02, kScatteredLaneWaste = 0.0005;
constexpr double kLostBytesPerRead = 6.5;
}  // namespace project_direct

namespace project_staged {
constexpr double kSetupOps = 450, kStepOps = 145, kTileOps = 19, kRouteOps = 128;
constexpr double kRowOps = 1.4, kWrappedRowOps = 6.2, kHashOps = 30, kStoreOps = 19;
constexpr double kDivisionOps = 20, kScatteredStoreBusy = 2, kApartWaste = 0.8;
constexpr double kLoadBusy = 0.24, kRouteBusy = 4, kCopyBusy = 14;
constexpr double kCopiedBytesPerCycle = 32, kPackedBytesPerCycle = 9.4;
// Bank conflicts, where bands do not have whole warps: extra loads for each byte of an element.
constexpr double kConflictsPerByte = 1.3, kConflictLanes = 24;
constexpr double kSetupWait = 1400, kStepWait = 430, kBufferWait = 275, kPackedWaitPerBusy = 0.45;
constexpr double kFirstStepBytesPerCycle = 18;
// Memory serves many requests at once less well. These wastes are for each kFlightBytes on an SM.
constexpr double kFlightBytes = 128 << 10, kFlightWaste = 0.076, kFlightRereadWaste = 0.045;
constexpr double kRereadWaste = 0.18, kLostBytesPerCopy = 24;
// Blocks that share cache lines drift apart, fully so over an input of kDriftBytes.
constexpr double kPackedWaste = 0.28, kPackedTeamsWaste = 0.3, kDriftWaste = 0.4, kDriftBytes = 4e9;
}  // namespace project_staged

namespace transpose_direct {
constexpr double kSetupOps = 140, kStoreOps = 38, kAddOps = 14;
constexpr double kSeededEntryOps = 112, kTableEntryOps = 15;
constexpr double kSeededLoadBusy = 8, kTableLoadBusy = 160, kEntryWait = 900;
constexpr double kTableMissShare = 0.5;  // of the blocks of samples, that read the tables anew
}  // namespace transpose_direct

namespace transpose_staged {
constexpr double kSetupOps = 130, kSignWordOps = 11, kTurnOps = 48, kSampleOps = 3;
constexpr double kStoreOps = 6.4, kBandOps = 22, kEntryOps = 5.6;
constexpr double kLoadBusy = 0.67, kWideRowConflicts = 1.9;  // the second is a factor
constexpr double kSetupWait = 1200, kRowWait = 820, kChunkWait = 320;
constexpr double kLostBytesPerRaggedStore = 2.6;
}  // namespace transpose_staged

namespace transpose_spread {
constexpr double kSetupOps = 410, kRowOps = 25, kLoadOps = 6.4, kTileOps = 26;
constexpr double kStoreOps = 3, kWrappedStoreOps = 12;
constexpr double kSetupWait = 750, kTileWaste = 0.003, kLostBytesPerStore = 5;
}  // namespace transpose_spread

namespace transpose_streamed {
constexpr double kSetupOps = 201, kTurnOps = 88.6, kBandOps = 103, kWrappedOps = 82,
                 kLoadBusy = 1.51;
constexpr double kSetupWait = 800, kBandWait = 955, kRereadWaste = 0.503, kWaste = 0.296;
constexpr double kRoundCycles = 5130, kSignCycles = 1.51;
}  // namespace transpose_streamed

namespace transpose_packed {
constexpr double kSetupOps = 138, kSeededEntryOps = 117, kTableEntryOps = 127, kTurnOps = 33.4;
constexpr double kEntryOps = 8.52, kStoreOps = 5.49, kUnalignedStoreOps = 38.6, kLineBusy = 1.03;
constexpr double kSetupWait = 1950, kTurnWait = 750, kRereadWaste = 0.559, kWaste = 0.0401;
constexpr double kLostBytesPerStore = 54.3, kRoundCycles = 10600, kCopyWaste = 2.48;
}  // namespace transpose_packed

namespace scatter_direct {
constexpr double kOps = 200, kAtomicBusy = 3.3, kWait = 900;
constexpr double kUncachedWaste = 1, kUncachedBytes = 1e9;  // for sums that leave the cache
constexpr double kContendedRows = 1024;  // with so few, atomics take twice as long
}  // namespace scatter_direct

namespace tables_staged {
constexpr double kGatherEntryOps = 20.4, kGatherAddOps = 1.1, kGatherStoreOps = 26.4;
constexpr double kScatterEntryOps = 68, kScatterAddOps = 25;
constexpr double kLostBytesPerRaggedStore = 5.72, kTableRereadWaste = 0.085,
                 kStridedByteBusy = 0.05;
constexpr double kGatherWordBusy = 4.5, kScatterByteBusy = 2.7, kTurnWait = 1210;
// A thread reads a column's entries one by one, and past kCachedEntries they leave the cache.
constexpr double kCachedEntryBusy = 1.04, kUncachedEntryBusy = 1.73;
constexpr int kCachedEntries = 8;
}  // namespace tables_staged

namespace small {
constexpr double kListingCycles = 3960, kEntryCycles = 3.4, kSetupOps = 146, kCellOps = 12,
                 kLoadOps = 4;
constexpr double kTurnOps = 54.6, kStoreOps = 14.5, kListOps = 15.4, kTermOps = 4.48;
constexpr double kLineBusy = 1.77, kElementBusy = 1.41, kTermBusy = 1.03;
constexpr double kSetupWait = 681, kLoadWait = 1230, kTurnWait = 683, kListWait = 566;
constexpr double kWaste = 0.0491, kRaggedWaste = 0.766;
}  // namespace small

namespace sort {
constexpr double kRoundCycles = 4000, kSetupWait = 5000, kTileOps = 300;
constexpr double kEntryOps = 60, kKeyBitOps = 4, kRowOps = 12, kCountOps = 2.5;
constexpr double kEntryBusy = 0.7, kEntryWait = 2.5, kKeyBitWait = 0.5;
}  // namespace sort

namespace sorted_staged {
constexpr double kSetupOps = 300, kStoreOps = 12, kTileOps = 100, kColumnOps = 10, kRowOps = 14;
constexpr double kEntryOps = 6, kAddOps = 1;
constexpr double kRowBusy = 3, kWordBusy = 0.9, kCellBusy = 1, kConflictBusy = 1.8;
constexpr double kInterleaveBusy = 1, kCopiedBytesPerCycle = 100;
constexpr double kSetupWait = 3000, kTileWait = 1200, kEntryWait = 30;
constexpr double kWarpSumSteps = 5, kFirstTileBytesPerCycle = 20;
constexpr double kWaste = 0.05, kRereadWaste = 0.4, kRecordWaste = 0.1;
}  // namespace sorted_staged

namespace sorted_direct {
constexpr double kSetupOps = 200, kTileOps = 25, kEntryOps = 25, kLoadOps = 4, kLoadBusy = 1.5;
constexpr double kSetupWait = 1500, kTileWait = 500, kStepWait = 1400, kScatteredStoreBusy = 2;
constexpr double kWaste = 0.03, kLostBytesPerRead = 16, kRereadWaste = 0.55, kRunsCycles = 5000;
}  // namespace sorted_direct

namespace sparse {
// The line kernel hashes a line again for each kRowsPerPass rows of S. Past kFreePasses, that
// counts against the k sums per sample that a scatter would have to clear and convert.
constexpr int kRowsPerPass = 8192, kFreePasses = 3;
constexpr double kMinPanelUses = 3;  // of a row in shared memory, for the sampled product
}  // namespace sparse

}  // namespace sjlt::cuda::cost
