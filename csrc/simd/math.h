// Elementary functions on vectors, good to about two units in the last place.
#pragma once

#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {

// ln 2 in two parts; the first has few enough bits that its products with exponents are exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// e^x for x <= 0, as 2^n e^r with |r| <= ln 2 / 2. Results that would be subnormal are zero.
FASTSB_INLINE Vec exp_negative(Vec x) {
  constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: adding it leaves round(x) in the low bits
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRound)), n = shifted - kRound;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Vec series = splat(1.0f / 5040);
  FASTSB_UNROLL
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(c));
  }
  return x < -87.0f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
}

// ln x for normal x > 0, as n ln 2 + 2 atanh((m - 1) / (m + 1)) with m in [sqrt(1/2), sqrt 2).
FASTSB_INLINE Vec log(Vec x) {
  constexpr int kSqrtHalfBits = 0x3f3504f3;
  const Ints offset = (Ints)x - kSqrtHalfBits;
  const Vec n = __builtin_convertvector(offset >> 23, Vec);
  const Vec m = (Vec)((offset & 0x7fffff) + kSqrtHalfBits);
  const Vec s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
  Vec series = splat(2.0f / 9);
  FASTSB_UNROLL
  for (float c : {2.0f / 7, 2.0f / 5, 2.0f / 3}) series = fma(series, s2, splat(c));
  return fma(n, splat(kLn2High), fma(series * s2, s, fma(n, splat(kLn2Low), s + s)));
}

FASTSB_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(-abs(x));
  return (x > 0.0f ? splat(1) : e) / (1.0f + e);
}

// sigmoid(x) (1 - sigmoid(x)), without the cancellation in 1 - sigmoid(x).
FASTSB_INLINE Vec sigmoid_slope(Vec x) {
  const Vec e = exp_negative(-abs(x));
  return e / ((1.0f + e) * (1.0f + e));
}

}  // namespace fastsb::FASTSB_ISA
