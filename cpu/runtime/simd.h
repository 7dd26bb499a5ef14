// The vector type that every CPU kernel is written over: the compiler's own, as wide as the instruction set.
// Arithmetic, comparison, `mask ? a : b` and `v[lane]` come with it; this file adds the rest.
// Vectors live only on the stack. Heap memory holds scalars and is reached by load and store.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "isa.h"

#define PK_INLINE [[gnu::always_inline]] inline
#define PK_UNROLL _Pragma("GCC unroll 16")
#define PK_NO_UNROLL _Pragma("GCC unroll 1")  // for a short loop whose body is long

PK_ISA_BEGIN

#if defined(PK_ISA_AVX512)
inline constexpr int kVectorBytes = 64;
inline constexpr int kVectorRegisters = 32;
#elif defined(PK_ISA_AVX2)
inline constexpr int kVectorBytes = 32;
inline constexpr int kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

// The integer whose lanes line up with T's.
template <class T>
using IntLike = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
PK_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // subtracting zero folds away, where adding it would not
}

template <class T>
PK_INLINE Vec<T> load(const T* from) {
  Vec<T> value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PK_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T, kLanes<T>>::unaligned*>(to) = value;
}

// Both return `b` if either is NaN.
template <class V>
PK_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
PK_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// Bit i is set where lane i of a comparison holds.
template <class Mask>
PK_INLINE uint32_t bits(Mask mask) {
  constexpr bool kNarrow = sizeof(mask[0]) == 4;
#if defined(PK_ISA_AVX512)
  return kNarrow ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(PK_ISA_AVX2)
  return kNarrow ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#elif defined(__x86_64__)
  return kNarrow ? _mm_movemask_ps(__m128(mask)) : _mm_movemask_pd(__m128d(mask));
#else
  uint32_t set = 0;
  for (int lane = 0; lane < (kNarrow ? 4 : 2); ++lane) {
    set |= mask[lane] & (1 << lane);
  }
  return set;
#endif
}

// a * b + c, fused where the machine can. Never for distances.
template <class V>
PK_INLINE V multiply_add(V a, V b, V c) {
#if defined(PK_ISA_AVX512)
  if constexpr (sizeof(a[0]) == 4) {
    return _mm512_fmadd_ps(a, b, c);
  }
  if constexpr (sizeof(a[0]) == 8) {
    return _mm512_fmadd_pd(a, b, c);
  }
#elif defined(PK_ISA_AVX2)
  if constexpr (sizeof(a[0]) == 4) {
    return _mm256_fmadd_ps(a, b, c);
  }
  if constexpr (sizeof(a[0]) == 8) {
    return _mm256_fmadd_pd(a, b, c);
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(a[0]) == 4) {
    return vfmaq_f32(c, a, b);
  }
  if constexpr (sizeof(a[0]) == 8) {
    return vfmaq_f64(c, a, b);
  }
#else
  return a * b + c;
#endif
}

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

template <class Pattern, class V, int... Lane>
PK_INLINE V shuffle_lanes(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane, sizeof...(Lane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(Lane, sizeof...(Lane))...});
#endif
}

// Lane i of the result is lane Pattern::source(i, lanes) of `a` followed by `b`.
template <class Pattern, class V>
PK_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

template <int First>
struct EveryOther {
  static constexpr int source(int lane, int) { return First + 2 * lane; }
};

// Takes a lane from each vector in turn, through their first or second halves.
template <int Half>
struct Alternate {
  static constexpr int source(int lane, int lanes) { return Half * lanes / 2 + lane / 2 + lane % 2 * lanes; }
};

template <int Distance>
struct Partner {
  static constexpr int source(int lane, int) { return lane ^ Distance; }
};

// The largest lane, in every lane.
template <class V, int Distance = kLanesOf<V> / 2>
PK_INLINE V max_of_lanes(V v) {
  v = max(v, shuffle<Partner<Distance>>(v, v));
  if constexpr (Distance > 1) {
    v = max_of_lanes<V, Distance / 2>(v);
  }
  return v;
}

template <class V, int Distance = kLanesOf<V> / 2>
PK_INLINE auto sum_of_lanes(V v) {
  v += shuffle<Partner<Distance>>(v, v);
  if constexpr (Distance > 1) {
    return sum_of_lanes<V, Distance / 2>(v);
  }
  return v[0];
}

template <class T>
PK_INLINE Vec<T> lane_numbers() {
  Vec<T> numbers;
  PK_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    numbers[lane] = lane;
  }
  return numbers;
}

template <int Block, bool Upper>
struct BlockExchange {
  static constexpr int source(int lane, int lanes) {
    return (lane & Block ? lanes + lane - Block : lane) + (Upper ? Block : 0);
  }
};

// Transposes a square of vectors by exchanging ever smaller off-diagonal blocks.
template <class V, int Block = kLanesOf<V> / 2>
PK_INLINE void transpose(V* rows) {
  PK_UNROLL
  for (int row = 0; row < kLanesOf<V>; ++row) {
    if (row & Block) {
      continue;
    }
    const V a = rows[row];
    const V b = rows[row + Block];
    rows[row] = shuffle<BlockExchange<Block, false>>(a, b);
    rows[row + Block] = shuffle<BlockExchange<Block, true>>(a, b);
  }
  if constexpr (Block > 1) {
    transpose<V, Block / 2>(rows);
  }
}

PK_ISA_END
