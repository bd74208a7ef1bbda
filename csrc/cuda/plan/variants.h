// The compiled shapes of each kernel. Planners choose from these lists and launchers instantiate
// them, so adding a line here is all that a new variant takes.
#pragma once

#include <array>

namespace sjlt::cuda {

// What one thread holds in registers.
struct Variant {
  int samples;          // counted in packs if `packed`
  int items = 1;        // rows in a projection, columns in a transpose or scatter
  bool packed = false;  // neighbouring samples move as packs of 16 bytes

  constexpr bool operator==(const Variant& other) const {
    return samples == other.samples && items == other.items && packed == other.packed;
  }
  constexpr bool has_one_sample() const { return samples == 1 && !packed; }
  constexpr int pack(int element_bytes) const { return packed ? 16 / element_bytes : 1; }
};

constexpr int kWarp = 32;
constexpr int kSectorBytes = 32;
constexpr int kReservedSharedBytes = 1024;  // for each block
constexpr int kSchedulersPerSm = 4;
constexpr int kRegistersPerSm = 65536;
constexpr int kDirectThreads = 128;
constexpr int kStagedThreads = 512;
constexpr int kWideThreads = 1024;  // staged transposes and scatters

constexpr int kDirectTilesInFlight = 4;
constexpr int kMaxStagedSamples = 8;

inline constexpr std::array kProjectDirect{Variant{1}, Variant{4}, Variant{1, 1, true},
                                           Variant{2, 1, true}};

// The registers per thread that the compiler is held to, so that the planner knows the occupancy.
constexpr int direct_registers(Variant variant, int element_bytes) {
  const int values = variant.samples * variant.pack(element_bytes);
  return values * element_bytes <= 16 ? 64 : (values <= 8 ? 80 : 128);
}

inline constexpr std::array kProjectStaged{
    Variant{1, 4},  Variant{1, 8}, Variant{1, 16},       Variant{2, 4},       Variant{2, 16},
    Variant{2, 32}, Variant{4, 4}, Variant{4, 8},        Variant{4, 16},      Variant{8, 2},
    Variant{8, 4},  Variant{8, 8}, Variant{1, 16, true}, Variant{2, 4, true}, Variant{2, 8, true}};

// Registers that a thread of the staged projection spends on sums, and on sums and signs.
constexpr int sum_registers(Variant variant, int element_bytes) {
  return variant.samples * variant.pack(element_bytes) * variant.items *
         (element_bytes == 8 ? 2 : 1);
}
constexpr bool fits_registers(Variant variant, int element_bytes) {
  return sum_registers(variant, element_bytes) <= 64;
}
// The tiles that a thread holds signs for. Two rows share a register where there are many.
constexpr int sign_bits(int rows) { return rows > 16 ? 16 : 32; }
// Blocks of kStagedThreads that the compiler must leave room for on one SM.
constexpr int staged_occupancy(Variant variant, int element_bytes) {
  return sum_registers(variant, element_bytes) + variant.items <= 24 ? 2 : 1;
}

// The registers per thread that the planner expects of these kernels.
constexpr int kWideRegisters = kRegistersPerSm / kWideThreads;
constexpr int kColumnRegisters = 40;
constexpr int kNarrowRegisters = 64;
constexpr int kSpreadRegisters = 80;
constexpr int streamed_registers(int element_bytes) { return element_bytes < 8 ? 80 : 128; }
constexpr int kPackedRegisters = 64;

inline constexpr std::array kTransposeDirect{Variant{1}, Variant{8}};

inline constexpr std::array kTransposeStaged{Variant{1, 1}, Variant{1, 8}, Variant{2, 8},
                                             Variant{4, 8}, Variant{8, 1}, Variant{8, 4}};

constexpr int transpose_threads(Variant variant, int element_bytes) {
  return sum_registers(variant, element_bytes) <= 16 ? kWideThreads : kStagedThreads;
}

// Its items are tiles.
inline constexpr std::array kTransposeNarrow{Variant{1, 1}, Variant{1, 2}, Variant{1, 4}};
constexpr bool fits_narrow(Variant variant, int element_bytes) {
  return sum_registers(variant, element_bytes) <= 4;  // for each of a thread's columns
}

inline constexpr std::array kTransposeSpread{Variant{1, 16}, Variant{4, 8}};

// The kernels that take 16-bit numbers as pairs. A word holds a pair's signs in so many tiles.
constexpr int kTilesPerPairWord = 16;
inline constexpr std::array kPaired{Variant{1, 6}, Variant{1, 8}, Variant{1, 10}, Variant{1, 14},
                                    Variant{1, 18}};

// The gathers from sorted tables. A staged thread has 32 registers of sums.
inline constexpr std::array kSortedStaged{Variant{1}, Variant{2}, Variant{4}, Variant{8}};
constexpr bool fits_cell(Variant variant, int element_bytes) {
  return variant.samples * element_bytes <= 16;
}
constexpr int sorted_rows(Variant variant, int element_bytes) {
  return 32 / sum_registers(variant, element_bytes);
}
inline constexpr std::array kSortedDirect{Variant{1, 8}, Variant{8, 2}, Variant{1, 4, true}};

constexpr int sorted_direct_registers(int samples, int element_bytes, bool is_ragged) {
  if (is_ragged) return 96;
  return samples < 8 ? 64 : (element_bytes < 8 ? 80 : 128);
}

inline constexpr std::array kSortedWide{Variant{1, 8}, Variant{8, 2}, Variant{1, 4, true},
                                        Variant{1, 8, true}};

constexpr int sorted_wide_registers(int entries, bool is_ragged) {
  return entries == 2 ? 128 : (is_ragged || entries > 4 ? 80 : 64);
}
// An unaligned pack takes twice the registers.
constexpr bool may_be_ragged(Variant variant) { return variant.packed && variant.items <= 4; }

inline constexpr std::array kGatherStaged{Variant{1, 2}, Variant{1, 4}, Variant{2, 2},
                                          Variant{2, 4}, Variant{4, 4}, Variant{8, 1},
                                          Variant{8, 4}};
constexpr bool fits_gather(Variant variant, int element_bytes) {
  return variant.samples * variant.items * element_bytes <= 64;
}

inline constexpr std::array kScatterStaged{Variant{1, 2}, Variant{1, 4}, Variant{2, 2},
                                           Variant{4, 1}};

}  // namespace sjlt::cuda
