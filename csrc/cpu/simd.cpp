#include "cpu/simd.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "cpu/kernels.h"

namespace sjlt::cpu {
namespace {

std::atomic<int>& active() {
  static std::atomic<int> index{static_cast<int>(instruction_sets().size()) - 1};
  return index;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"portable"};
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.emplace_back("avx2");
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    names.emplace_back("avx512");
  }
#endif
  return names;
}

int active_instruction_set() { return active(); }

bool uses_vnni() {
#ifdef __x86_64__
  return active_instruction_set() == 2 && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

void use_instruction_set(const std::string& name) {
  const std::vector<std::string> names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("this processor cannot run " + name);
  active() = static_cast<int>(found - names.begin());
}

}  // namespace sjlt::cpu
