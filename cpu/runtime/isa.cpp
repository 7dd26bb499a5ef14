#include "isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "check.h"

namespace pk {
namespace {

constexpr const char* kVariable = "POINTS_KERNELS_CPU_ISA";
constexpr std::string_view kNames[] = {"baseline", "avx2", "avx512"};

struct Processor {
  Isa widest = Isa::baseline;
  bool has_bf16 = false;
};

#ifdef __x86_64__
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// All zeros where the processor has no such leaf.
Leaf cpuid(unsigned number, unsigned subleaf = 0) {
  Leaf leaf;
  __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

// Which registers the operating system saves when it switches threads.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Not through __builtin_cpu_supports, which always says no in the build for Windows.
Processor ask_processor() {
  constexpr unsigned kYmmRegisters = 0x06;
  constexpr unsigned kZmmRegisters = 0xe6;
  if (!has_all(cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_POPCNT) ||
      !has_all(cpuid(7).ebx, bit_AVX2 | bit_BMI | bit_BMI2) || !has_all(saved_registers(), kYmmRegisters)) {
    return {};
  }
  if (!has_all(cpuid(7).ebx, bit_AVX512F | bit_AVX512VL | bit_AVX512DQ | bit_AVX512BW) ||
      !has_all(saved_registers(), kZmmRegisters)) {
    return {Isa::avx2};
  }
  // Intel's processors multiply bfloat16 with this instruction at half the rate of their float32.
  const bool is_amd = cpuid(0).ebx == signature_AMD_ebx;
  return {Isa::avx512, is_amd && has_all(cpuid(7, 1).eax, bit_AVX512BF16)};
}
#else
Processor ask_processor() { return {}; }
#endif

// Static initialisers call this, so it cannot throw. An unknown name gives a value past the last set instead.
Isa cap() {
  const char* name = std::getenv(kVariable);
  if (!name || !*name) {
    return Isa::avx512;
  }
  return static_cast<Isa>(std::find(std::begin(kNames), std::end(kNames), name) - std::begin(kNames));
}

Isa best_isa() {
  static const Isa isa = std::min(ask_processor().widest, cap());
  return isa;
}

}  // namespace

Isa active_isa() {
#ifdef PK_ONLY_ISA  // the build has this set and the baseline, and no other
  return best_isa() >= Isa::PK_ONLY_ISA ? Isa::PK_ONLY_ISA : Isa::baseline;
#else
  return best_isa();
#endif
}

bool has_bf16_dot_products() {
  static const bool has = active_isa() == Isa::avx512 && ask_processor().has_bf16;
  return has;
}

std::string active_isa_name() {
  require(cap() <= Isa::avx512, kVariable, "expected baseline, avx2 or avx512, got ", std::getenv(kVariable));
  return std::string(kNames[static_cast<int>(active_isa())]);
}

bool runs_fallback_kernels() {
#ifdef PK_ONLY_ISA
  return active_isa() != Isa::PK_ONLY_ISA;
#else
  return false;
#endif
}

}  // namespace pk
