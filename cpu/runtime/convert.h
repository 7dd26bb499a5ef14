// Moves features between memory, in any float dtype, and vectors of the type that they are summed in.
#pragma once

#include "simd.h"
#include "tensor.h"

PK_ISA_BEGIN

using Halves = Vec<uint16_t, kLanes<float>>;

PK_INLINE Vec<float> widen(Halves raw, Half) {
#if defined(PK_ISA_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(raw));
#elif defined(PK_ISA_AVX2)
  return _mm256_cvtph_ps(__m128i(raw));
#else
  Vec<float> wide;
  for (int lane = 0; lane < kLanes<float>; ++lane) {
    wide[lane] = Half(raw[lane], Half::from_bits());
  }
  return wide;
#endif
}

PK_INLINE Halves narrow(Vec<float> wide, Half) {
#if defined(PK_ISA_AVX512)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT));
#elif defined(PK_ISA_AVX2)
  return Halves(_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
#else
  Halves raw;
  for (int lane = 0; lane < kLanes<float>; ++lane) {
    raw[lane] = Half(wide[lane]).x;
  }
  return raw;
#endif
}

PK_INLINE Vec<float> widen(Halves raw, BFloat16) {
#if defined(PK_ISA_AVX512)  // GCC would split the portable form into halves
  const auto extended = Vec<uint32_t>(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(raw)));
#elif defined(PK_ISA_AVX2)
  const auto extended = Vec<uint32_t>(_mm256_cvtepu16_epi32(__m128i(raw)));
#else
  const auto extended = __builtin_convertvector(raw, Vec<uint32_t>);
#endif
  return Vec<float>(extended << 16);
}

// The nearest bfloat16, in the upper half of each lane. The lower halves are left as they fall.
PK_INLINE Vec<uint32_t> rounded_in_upper_halves(Vec<float> wide) {
  constexpr uint32_t kQuietNan = 0x7fc00000;
  const auto raw = Vec<uint32_t>(wide);
  return wide == wide ? raw + 0x7fff + (raw >> 16 & 1) : splat(kQuietNan);
}

PK_INLINE Halves narrow(Vec<float> wide, BFloat16) {
  return __builtin_convertvector(rounded_in_upper_halves(wide) >> 16, Halves);
}

template <class T>
PK_INLINE Vec<acc_t<T>> load_wide(const T* from) {
  if constexpr (std::is_same_v<T, acc_t<T>>) {
    return load(from);
  } else {
    Halves raw;
    std::memcpy(&raw, from, sizeof raw);
    return widen(raw, T());
  }
}

template <class T>
PK_INLINE void store_narrow(T* to, Vec<acc_t<T>> value) {
  if constexpr (std::is_same_v<T, acc_t<T>>) {
    store(to, value);
  } else {
    const Halves raw = narrow(value, T());
    std::memcpy(static_cast<void*>(to), &raw, sizeof raw);
  }
}

// The nearest values that T can hold.
template <class T>
PK_INLINE Vec<acc_t<T>> rounded_to(Vec<acc_t<T>> value) {
  if constexpr (std::is_same_v<T, acc_t<T>>) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return Vec<float>(rounded_in_upper_halves(value) & 0xffff0000);
  } else {
    return widen(narrow(value, T()), T());
  }
}

// As above, but touching at most `count` elements. Spare lanes load as zero.
template <class T>
PK_INLINE Vec<acc_t<T>> load_wide(const T* from, int64_t count) {
  if (count >= kLanes<acc_t<T>>) [[likely]] {
    return load_wide(from);
  }
  T padded[kLanes<acc_t<T>>] = {};
#ifdef PK_ISA_AVX512
  const __m512i head = _mm512_maskz_loadu_epi8(_bzhi_u64(-1, count * sizeof(T)), from);
  std::memcpy(static_cast<void*>(padded), &head, sizeof padded);
#else
  PK_UNROLL
  for (int lane = 0; lane < kLanes<acc_t<T>>; ++lane) {
    if (lane < count) {
      padded[lane] = from[lane];
    }
  }
#endif
  return load_wide(padded);
}

template <class T>
PK_INLINE void store_narrow(T* to, Vec<acc_t<T>> value, int64_t count) {
  if (count >= kLanes<acc_t<T>>) [[likely]] {
    return store_narrow(to, value);
  }
  T padded[kLanes<T>] = {};
  store_narrow(padded, value);
#ifdef PK_ISA_AVX512
  _mm512_mask_storeu_epi8(to, _bzhi_u64(-1, count * sizeof(T)), _mm512_loadu_si512(padded));
#else
  PK_UNROLL
  for (int lane = 0; lane < kLanes<acc_t<T>>; ++lane) {
    if (lane < count) {
      to[lane] = padded[lane];
    }
  }
#endif
}

// Widens a row into scratch memory, zero-filling up to a whole vector.
template <class T>
PK_INLINE void widen_row(const T* from, int64_t count, acc_t<T>* to) {
  for (int64_t c = 0; c < count; c += kLanes<acc_t<T>>) {
    store(to + c, load_wide(from + c, count - c));
  }
}

// The reverse: `from` is readable up to a whole vector.
template <class T>
PK_INLINE void narrow_row(const acc_t<T>* from, int64_t count, T* to) {
  for (int64_t c = 0; c < count; c += kLanes<acc_t<T>>) {
    store_narrow(to + c, load(from + c), count - c);
  }
}

PK_ISA_END
