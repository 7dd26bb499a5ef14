// Run-time choice of instruction set.
//
// The build compiles each cpu/*.cpp once per set. Code between PK_ISA_BEGIN and PK_ISA_END targets that set
// and lives in a namespace of its name. Everything else, the standard library's templates included, stays
// baseline code, so the linker cannot hand a wide instruction to a narrow machine. Only the chosen copy
// registers its ops.
#pragma once

#include <string>

#include "os.h"

#define PK_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define PK_TARGET_PUSH(features) \
  PK_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PK_TARGET_POP PK_PRAGMA(clang attribute pop)
#else
#define PK_TARGET_PUSH(features) PK_PRAGMA(GCC push_options) PK_PRAGMA(GCC target(features))
#define PK_TARGET_POP PK_PRAGMA(GCC pop_options)
#endif

// clang-format off
#if defined(PK_ISA_AVX512)
#define PK_ISA avx512
#define PK_ISA_BEGIN \
  PK_TARGET_PUSH("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma,f16c,bmi,bmi2,popcnt") namespace pk::avx512 {
#define PK_ISA_END } PK_TARGET_POP
#elif defined(PK_ISA_AVX2)
#define PK_ISA avx2
#define PK_ISA_BEGIN PK_TARGET_PUSH("avx2,fma,f16c,bmi,bmi2,popcnt") namespace pk::avx2 {
#define PK_ISA_END } PK_TARGET_POP
#else
#define PK_ISA baseline
#define PK_ISA_BEGIN namespace pk::baseline {
#define PK_ISA_END }
#endif
// clang-format on

// Follows PK_ISA_END, with a body of PK_CPU_OP(name) lines.
#define PK_REGISTER_CPU_OPS STABLE_TORCH_LIBRARY_IMPL(points_kernels, CPU, library)
#define PK_CPU_OP(name)                    \
  if (pk::active_isa() == pk::Isa::PK_ISA) \
  library.impl(#name, pk::called_by_torch<TORCH_BOX(&pk::PK_ISA::name)>)

namespace pk {

enum class Isa { baseline, avx2, avx512 };

// The widest set that was built, that this machine has and that POINTS_KERNELS_CPU_ISA allows.
Isa active_isa();

// Whether the active set is avx512, on a processor that also has AVX512_BF16.
bool has_bf16_dot_products();

// Throws if POINTS_KERNELS_CPU_ISA names no set. The Python module calls it from outside the library.
[[gnu::visibility("default")]] std::string active_isa_name();

// Whether the build is for a wider set than the active one, which it then holds only unoptimised.
[[gnu::visibility("default")]] bool runs_fallback_kernels();

}  // namespace pk
