// The fitted constants of the planner. They only rank plans: a wrong one costs time, and never
// gives a wrong result. They are for an H100. benchmarks/fit.py refits them to measured times.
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
constexpr double kSetupOps = 384, kTileOps = 56.2, kLoadOps = 13.8;
constexpr double kLoadBusy = 0.964, kScatteredStoreBusy = 5.17;
constexpr double kSetupWait = 471, kStepWait = 520;
// Bands miss each other's data in the cache when there are more rows than running threads, and
// when they drift apart. Half of the drift has set in after kDriftTiles.
constexpr double kPassesPerWave = 1.04, kRereadWaste = 0.0357, kDriftWaste = 0.486,
                 kDriftTiles = 991;
constexpr double kAlongRowsWaste = 0.119, kAcrossSamplesWaste = 0.0343,
                 kScatteredLaneWaste = 0.000443;
constexpr double kLostBytesPerRead = 2.91;
}  // namespace project_direct

namespace project_staged {
constexpr double kSetupOps = 332, kStepOps = 162, kTileOps = 27.4, kRouteOps = 84.8;
constexpr double kRowOps = 0.886, kWrappedRowOps = 4.57, kHashOps = 37.6, kStoreOps = 18.9;
constexpr double kDivisionOps = 19.6, kScatteredStoreBusy = 4.53, kApartWaste = 0.633;
constexpr double kLoadBusy = 0.11, kRouteBusy = 4.8, kCopyBusy = 14.5;
constexpr double kCopiedBytesPerCycle = 41.2, kPackedPieceBusy = 0.744;
// Bank conflicts, where bands do not have whole warps: extra loads for each byte of an element.
constexpr double kConflictsPerByte = 2.92, kConflictLanes = 14.7, kSharedBankBusy = 0.445;
constexpr double kSetupWait = 540, kStepWait = 722, kBufferWait = 216, kPackedWaitPerBusy = 1.5;
constexpr double kFirstStepBytesPerCycle = 9.35;
// Memory serves many requests at once less well. These wastes are for each kFlightBytes on an SM.
constexpr double kFlightBytes = 128 << 10, kFlightWaste = 0.0979, kFlightRereadWaste = 0.109;
constexpr double kRereadWaste = 0.148, kLostBytesPerCopy = 11.3;
// Blocks that share cache lines drift apart, fully so over an input of kDriftBytes.
constexpr double kUnusedLineWaste = 2;
constexpr double kPackedWaste = 0.404, kPackedTeamsWaste = 0.557, kDriftWaste = 0.233,
                 kDriftBytes = 4e9;
}  // namespace project_staged

namespace project_paired {
constexpr double kSetupOps = 371, kStoreOps = 58.3, kStepOps = 117, kCopyOps = 10.7,
                 kSeamOps = 11.5;
constexpr double kHashOps = 76.2, kSignOps = 4.51, kTileOps = 25.1, kRowOps = 5.22;
constexpr double kLoadBusy = 0.447, kConflicts = 1.77, kSeamBusy = 7.14, kSignBusy = 1.83;
constexpr double kSetupWait = 2510, kTeamWait = 19.8, kStepWait = 2330,
                 kFirstStepBytesPerCycle = 7.85;
constexpr double kWaste = 0.22, kRereadWaste = 0.381;
}  // namespace project_paired

namespace transpose_paired {
constexpr double kSetupOps = 138, kPairOps = 84.4, kChunkOps = 93.3, kHashOps = 66.3,
                 kCellOps = 25.1;
constexpr double kTurnOps = 111, kStoreOps = 8.76, kBandOps = 26.5, kHashingBandOps = 67.1,
                 kTermOps = 3.52;
constexpr double kCellBusy = 6.92, kStoreBusy = 1.22, kLoadBusy = 0.973, kConflicts = 1.76;
constexpr double kSetupWait = 998, kPairWait = 965, kChunkWait = 691, kTurnWait = 488;
constexpr double kWaste = 0.136;
}  // namespace transpose_paired

namespace transpose_direct {
constexpr double kSetupOps = 179, kStoreOps = 53.2, kAddOps = 17.8;
constexpr double kSeededEntryOps = 109, kTableEntryOps = 14.7;
constexpr double kSeededLoadBusy = 8.02, kTableLoadBusy = 99.4, kEntryWait = 742;
constexpr double kTableMissShare = 0.505;  // of the blocks of samples, that read the tables anew
}  // namespace transpose_direct

namespace transpose_staged {
constexpr double kSetupOps = 130, kSignWordOps = 11, kTurnOps = 48, kSampleOps = 3;
constexpr double kShiftOps = 50, kStoreOps = 6.4, kBandOps = 22, kEntryOps = 5.6;
constexpr double kLoadBusy = 0.67, kWideRowConflicts = 1.9;  // the second is a factor
constexpr double kSetupWait = 1200, kRowWait = 820, kChunkWait = 320;
constexpr double kLostBytesPerRaggedStore = 2.6;
}  // namespace transpose_staged

namespace transpose_narrow {
constexpr double kSetupOps = 43.9, kRowOps = 22.5, kTurnOps = 125, kHashOps = 47.9, kStepOps = 64.5,
                 kBandOps = 70.1;
constexpr double kStoreBusy = 43.2, kLeastStores = 1.91, kLoadBusy = 4.11, kConflicts = 2.63;
constexpr double kSetupWait = 3070, kRowWait = 3930, kUnevenEnds = 0.148, kWaste = 0.468;
}  // namespace transpose_narrow

namespace transpose_spread {
constexpr double kSetupOps = 410, kRowOps = 25, kLoadOps = 6.4, kTileOps = 26;
constexpr double kStoreOps = 3, kWrappedStoreOps = 12;
constexpr double kSetupWait = 750, kTileWaste = 0.003, kLostBytesPerStore = 5;
}  // namespace transpose_spread

namespace transpose_streamed {
constexpr double kSetupOps = 204, kTurnOps = 86.7, kBandOps = 84.1, kWrappedOps = 67.3,
                 kLoadBusy = 1.47;
constexpr double kSetupWait = 745, kBandWait = 1160, kRereadWaste = 0.466, kWaste = 0.13;
constexpr double kRoundCycles = 4900, kSignCycles = 1.2;
}  // namespace transpose_streamed

namespace transpose_packed {
constexpr double kSetupOps = 126, kSeededEntryOps = 114, kTableEntryOps = 97.1, kTurnOps = 29.2;
constexpr double kEntryOps = 9.82, kStoreOps = 6.28, kUnalignedStoreOps = 32.5, kLineBusy = 1.99;
constexpr double kSetupWait = 2310, kTurnWait = 1150, kRereadWaste = 0.503, kWaste = 0.0346;
constexpr double kLostBytesPerStore = 60.7, kRoundCycles = 13600, kCopyWaste = 1.39;
}  // namespace transpose_packed

namespace scatter_direct {
constexpr double kOps = 188, kAtomicBusy = 3.12, kScatteredLoadBusy = 0.607, kWait = 916;
constexpr double kUncachedWaste = 1, kUncachedBytes = 1e9;  // for sums that leave the cache
constexpr double kContendedRows = 1160;  // with so few, atomics take twice as long
}  // namespace scatter_direct

namespace tables_staged {
constexpr double kGatherEntryOps = 13.1, kGatherAddOps = 0.781, kGatherStoreOps = 11.8;
constexpr double kScatterEntryOps = 74.3, kScatterAddOps = 34.4;
constexpr double kLostBytesPerRaggedStore = 4.03, kTableRereadWaste = 0.0284,
                 kStridedByteBusy = 0.00466;
constexpr double kStridedWaste = 0.925, kDriftWaste = 0.334, kDriftEntries = 442000;
constexpr double kGatherWordBusy = 4.91, kScatterByteBusy = 3.09, kTurnWait = 1530;
// A thread reads a column's entries one by one, and past kCachedEntries they leave the cache.
constexpr double kCachedEntryBusy = 0.869, kUncachedEntryBusy = 2.09;
constexpr int kCachedEntries = 8;
}  // namespace tables_staged

namespace small {
constexpr double kListingCycles = 2720, kEntryCycles = 8.38, kSetupOps = 173, kCellOps = 10.7,
                 kLoadOps = 3.92;
constexpr double kTurnOps = 41.9, kStoreOps = 15.1, kListOps = 17.4, kTermOps = 3.2;
constexpr double kLineBusy = 1.79, kElementBusy = 1.86, kTermBusy = 0.724;
constexpr double kSetupWait = 732, kLoadWait = 982, kTurnWait = 473, kListWait = 783;
constexpr double kWaste = 0.0451, kRaggedWaste = 0.395;
}  // namespace small

namespace dense {  // products are those of each SM
constexpr double kLaunchesCycles = 22000, kEntryCycles = 1.2, kSampleCycles = 4.6, kWaste = 0.08;
constexpr double kProductsPerCycle = 1200, kDoubleProductsPerCycle = 80, kRaggedWaste = 1.8;
constexpr double kUnalignedWaste = 0.293, kUnalignedStoreWaste = 0.9,
                 kUnalignedProductsPerCycle = 325;
constexpr double kDoubleTransposeWaste = 0.412, kSplitCycles = 9690, kSplitWaste = 0.211;
}  // namespace dense

namespace resident {
constexpr double kTileCycles = 520, kHalfTileCycles = 280, kSlabCycles = 8000, kWaste = 0.05;
}  // namespace resident

namespace sort {
constexpr double kRoundCycles = 3710, kSetupWait = 4340, kTileOps = 224;
constexpr double kEntryOps = 180, kKeyBitOps = 4.95, kRowOps = 12.2, kCountOps = 2.4;
constexpr double kEntryBusy = 0.731, kEntryWait = 5.46, kKeyBitWait = 0.774;
}  // namespace sort

namespace sorted_staged {
constexpr double kSetupOps = 229, kStoreOps = 15.5, kTileOps = 214, kColumnOps = 5.38,
                 kRowOps = 34.2;
constexpr double kEntryOps = 7.79, kAddOps = 1.45;
constexpr double kRowBusy = 2.52, kWordBusy = 0.951, kCellBusy = 0.523, kConflictBusy = 1.58;
constexpr double kInterleaveBusy = 1.33, kCopiedBytesPerCycle = 102;
constexpr double kSetupWait = 1480, kTileWait = 3670, kEntryWait = 92.4;
constexpr double kWarpSumSteps = 3.9, kFirstTileBytesPerCycle = 9.6;
constexpr double kWaste = 0.0492, kRereadWaste = 0.631, kRecordWaste = 0.0961;
}  // namespace sorted_staged

namespace sorted_direct {
constexpr double kSetupOps = 108, kTileOps = 17.3, kEntryOps = 32.7, kLoadOps = 11.2,
                 kLoadBusy = 1.02;
constexpr double kSetupWait = 3350, kTileWait = 306, kStepWait = 374, kScatteredStoreBusy = 1.99;
constexpr double kWaste = 0.0211, kLostBytesPerRead = 47.2, kRereadWaste = 0.318,
                 kRunsCycles = 7080;
constexpr double kRaggedOps = 21.9, kRaggedBusy = 8.35;
}  // namespace sorted_direct

namespace sorted_wide {  // wastes are shares of the bytes read, copied or stored
constexpr double kSortCycles = 87500, kEntryCycles = 2.89, kDigitCycles = 17400,
                 kEntryDigitCycles = 1.25;
constexpr double kTileSortShare = 0.864, kMergeCycles = 56000, kMergedEntryCycles = 0.544,
                 kMergedRowCycles = 1.4;
constexpr double kRunsCycles = 2160, kCopyCycles = 4730;
constexpr double kSetupOps = 298, kStoreOps = 14.7, kEntryOps = 22.3, kRaggedEntryOps = 69.4,
                 kSpread = 1.99;
constexpr double kSetupWait = 726, kStepWait = 150;
constexpr double kCachedWaste = 0.364, kMissedWaste = 0.609, kHalfMissedBytes = 33700000;
constexpr double kLostBytesPerRead = 58.7, kLostBytesPerRaggedRead = 56;
constexpr double kStoredWaste = 0.31, kAddedWaste = 2.21, kScatteredLaneWaste = 0.235;
constexpr double kCopyWaste = 2.45, kFinishWaste = 1.75;
}  // namespace sorted_wide

namespace sparse {
// The line kernel hashes a line again for each kRowsPerPass rows of S. Past kFreePasses, that
// counts against the k sums per sample that a scatter would have to clear and convert.
constexpr int kRowsPerPass = 8192, kFreePasses = 3;
constexpr double kMinPanelUses = 3;  // of a row in shared memory, for the sampled product
}  // namespace sparse

}  // namespace sjlt::cuda::cost
