// Reads cells from a shard of a sketch store, and checks them. docs/store-format.md has the layout.
#pragma once

#include <cstdint>
#include <optional>

namespace sjlt::cpu {

struct ShardFile {
  int descriptor;
  int64_t cell_bytes;
  int64_t cells_start;
  std::optional<int64_t> checksums_start;  // of the running CRC before each cell and after the last
};

// Copies the cells with these numbers, which must rise, to `out`. Returns whether they are intact.
// Throws std::system_error if the system cannot read.
bool read_cells(const ShardFile& file, const int64_t* numbers, int64_t count, uint8_t* out);

// zlib's CRC-32, continued from `crc`.
uint32_t crc32(const uint8_t* data, int64_t bytes, uint32_t crc);

}  // namespace sjlt::cpu
