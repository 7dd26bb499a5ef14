#include "isa.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "check.h"

namespace pk {
namespace {

constexpr const char* kVariable = "POINTS_KERNELS_CPU_ISA";
constexpr std::string_view kNames[] = {"baseline", "avx2", "avx512"};

Isa widest_supported() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with these also has F16C, BMI and POPCNT.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
    return avx512 ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::baseline;
}

// Static initialisers call this, so it cannot throw. An unknown name gives a value past the last set instead.
Isa cap() {
  const char* name = std::getenv(kVariable);
  if (!name || !*name) {
    return Isa::avx512;
  }
  return static_cast<Isa>(std::find(std::begin(kNames), std::end(kNames), name) - std::begin(kNames));
}

}  // namespace

Isa active_isa() {
  static const Isa isa = std::min(widest_supported(), cap());
  return isa;
}

std::string active_isa_name() {
  require(cap() <= Isa::avx512, kVariable, "expected baseline, avx2 or avx512, got ", std::getenv(kVariable));
  return std::string(kNames[static_cast<int>(active_isa())]);
}

}  // namespace pk
