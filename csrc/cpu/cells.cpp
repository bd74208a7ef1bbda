#include "cpu/cells.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <vector>

namespace sjlt::cpu {
namespace {

// Read at once, so that the check finds them in the cache.
constexpr int64_t kBytesPerRead = 1 << 18;
// A gap up to this size between two wanted cells is read too, as that costs less than another call.
constexpr int64_t kMaxSkippedBytes = 1 << 14;

// Returns false if the file ends too soon.
bool read_exactly(int descriptor, void* out, int64_t bytes, int64_t offset) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t size =
        pread(descriptor, static_cast<char*>(out) + done, bytes - done, offset + done);
    if (size == 0) return false;
    if (size < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    done += std::max<ssize_t>(size, 0);
  }
  return true;
}

// Reads `count` consecutive cells, and returns whether they are intact.
bool read_span(const ShardFile& file, int64_t first, int64_t count, uint8_t* out) {
  const int64_t bytes = count * file.cell_bytes;
  const int64_t start = file.cells_start + first * file.cell_bytes;
  if (!file.checksums_start) return read_exactly(file.descriptor, out, bytes, start);

  std::vector<uint32_t> checksums(count + 1);
  const int64_t table = *file.checksums_start + 4 * first;
  if (!read_exactly(file.descriptor, checksums.data(), 4 * (count + 1), table)) return false;
  uint32_t crc = checksums.front();
  for (int64_t done = 0; done < bytes; done += kBytesPerRead) {
    const int64_t size = std::min(kBytesPerRead, bytes - done);
    if (!read_exactly(file.descriptor, out + done, size, start + done)) return false;
    crc = crc32(out + done, size, crc);
  }
  return crc == checksums.back();
}

// How many of the first numbers one span should cover. Only a short span may have gaps.
int64_t numbers_in_span(const int64_t* numbers, int64_t count, int64_t cell_bytes) {
  int64_t taken = 1;
  for (; taken < count; ++taken) {
    const int64_t cells = numbers[taken] - numbers[0] + 1;
    const int64_t skipped = numbers[taken] - numbers[taken - 1] - 1;
    const bool has_gaps = cells > taken + 1;
    if (skipped * cell_bytes > kMaxSkippedBytes) break;
    if (has_gaps && cells * cell_bytes > kBytesPerRead) break;
  }
  return taken;
}

}  // namespace

bool read_cells(const ShardFile& file, const int64_t* numbers, int64_t count, uint8_t* out) {
  std::vector<uint8_t> span;
  while (count > 0) {
    const int64_t taken = numbers_in_span(numbers, count, file.cell_bytes);
    const int64_t cells = numbers[taken - 1] - numbers[0] + 1;
    if (cells == taken) {
      if (!read_span(file, numbers[0], cells, out)) return false;
    } else {
      span.resize(kBytesPerRead);
      if (!read_span(file, numbers[0], cells, span.data())) return false;
      for (int64_t i = 0; i < taken; ++i) {
        const uint8_t* cell = &span[(numbers[i] - numbers[0]) * file.cell_bytes];
        std::memcpy(out + i * file.cell_bytes, cell, file.cell_bytes);
      }
    }
    numbers += taken;
    count -= taken;
    out += taken * file.cell_bytes;
  }
  return true;
}

}  // namespace sjlt::cpu
