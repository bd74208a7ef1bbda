// zlib's CRC-32, by carry-less multiplication where the processor has it, and else by tables.
//
// The CRC is the remainder of the data as a polynomial. So a block may be replaced by its product
// with xⁿ modulo the divisor, added to the block n bits later. That folds any data into one block.
#include <array>

#include "cpu/cells.h"
#include "cpu/simd.h"

namespace sjlt::cpu {
namespace {

// Polynomials are reflected: the top bit is the constant term.
constexpr uint32_t kDivisor = 0xedb88320;

constexpr uint32_t times_power_of_x(uint32_t value, int exponent) {
  for (int i = 0; i < exponent; ++i) value = value >> 1 ^ (value % 2 == 1 ? kDivisor : 0);
  return value;
}

// Table n gives the remainder of a byte that n more bytes follow.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      remainder = times_power_of_x(remainder, 8);
      table[byte] = remainder;
    }
  }
  return tables;
}();

uint32_t remainder_by_tables(const uint8_t* data, int64_t bytes, uint32_t remainder) {
  for (; bytes >= 8; bytes -= 8, data += 8) {
    uint64_t word = 0;
    memcpy(&word, data, 8);
    word ^= remainder;
    remainder = 0;
    for (int i = 0; i < 8; ++i) remainder ^= kTables[7 - i][word >> 8 * i & 0xff];
  }
  for (int i = 0; i < bytes; ++i) {
    remainder = remainder >> 8 ^ kTables[0][(remainder ^ data[i]) & 0xff];
  }
  return remainder;
}

#ifdef __x86_64__
constexpr int kBlockBytes = 256;

// The factor that moves 64 bits on by `bits`. A reflected product gains one power of x by itself.
constexpr int64_t factor_for(int bits) {
  return static_cast<int64_t>(uint64_t{times_power_of_x(1U << 31, bits - 1)} << 32);
}
constexpr int64_t kLowFactor = factor_for(8 * kBlockBytes + 64);
constexpr int64_t kHighFactor = factor_for(8 * kBlockBytes);

// Each moves one vector of a block on to the next block.
struct NarrowFolder {
  using Part = Vector<long long, 2>;

  [[gnu::target("avx2,pclmul")]] static void move_on(Part& part) {
    const __m128i factors = _mm_set_epi64x(kHighFactor, kLowFactor);
    part = _mm_clmulepi64_si128(part, factors, 0x00) ^ _mm_clmulepi64_si128(part, factors, 0x11);
  }
  template <class Kernel>
  [[gnu::target("avx2,pclmul"), gnu::flatten]] static uint32_t run(const Kernel& kernel) {
    return kernel();
  }
};

struct WideFolder {
  using Part = Vector<long long, 8>;

  [[gnu::target("avx512f,vpclmulqdq")]] static void move_on(Part& part) {
    const __m512i factors = _mm512_set4_epi64(kHighFactor, kLowFactor, kHighFactor, kLowFactor);
    part = _mm512_clmulepi64_epi128(part, factors, 0x00) ^
           _mm512_clmulepi64_epi128(part, factors, 0x11);
  }
  template <class Kernel>
  [[gnu::target("avx512f,vpclmulqdq"), gnu::flatten]] static uint32_t run(const Kernel& kernel) {
    return kernel();
  }
};

// There must be at least one block.
template <class Folder>
uint32_t remainder_by_folding(const uint8_t* data, int64_t bytes, uint32_t remainder) {
  using Part = typename Folder::Part;
  constexpr int kParts = kBlockBytes / sizeof(Part);
  return Folder::run([&] {
    Part block[kParts];
    memcpy(block, data, kBlockBytes);
    block[0] ^= Part{remainder};
    int64_t done = kBlockBytes;
    for (; done + kBlockBytes <= bytes; done += kBlockBytes) {
#pragma GCC unroll 16
      for (int i = 0; i < kParts; ++i) {
        Part next;
        memcpy(&next, data + done + i * sizeof next, sizeof next);
        Folder::move_on(block[i]);
        block[i] ^= next;
      }
    }
    uint8_t folded[kBlockBytes];
    memcpy(folded, block, kBlockBytes);
    const uint32_t of_blocks = remainder_by_tables(folded, kBlockBytes, 0);
    return remainder_by_tables(data + done, bytes - done, of_blocks);
  });
}
#endif

}  // namespace

uint32_t crc32(const uint8_t* data, int64_t bytes, uint32_t crc) {
#ifdef __x86_64__
  const int active = bytes >= kBlockBytes ? active_instruction_set() : 0;
  if (active == 2 && __builtin_cpu_supports("vpclmulqdq")) {
    return ~remainder_by_folding<WideFolder>(data, bytes, ~crc);
  }
  if (active >= 1 && __builtin_cpu_supports("pclmul")) {
    return ~remainder_by_folding<NarrowFolder>(data, bytes, ~crc);
  }
#endif
  return ~remainder_by_tables(data, bytes, ~crc);
}

}  // namespace sjlt::cpu
