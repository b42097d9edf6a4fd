// Elementary functions on vectors, good to about two units in the last place.
#pragma once

#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {

// These add up to ln 2. The first has so few bits that its products with exponents are exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Returns e^x for x <= 88, as 2^n e^r with |r| <= ln 2 / 2. Results that would be subnormal are
// zero.
FASTSB_INLINE Vec exp_negative(Vec x) {
  constexpr float kRound = 12582912.0f;  // Adding 1.5 * 2^23 leaves round(x) in the low bits.
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRound)), n = shifted - kRound;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Vec series = splat(1.0f / 5040);
  FASTSB_UNROLL
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(c));
  }
  return x < -87.0f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
}

// Returns e^x, which is infinite past 88.
FASTSB_INLINE Vec exp(Vec x) { return x > 88.0f ? splat(__builtin_inff()) : exp_negative(x); }

// Returns ln x for normal x > 0, as n ln 2 + 2 atanh((m - 1) / (m + 1)) with m in [sqrt(1/2), sqrt
// 2).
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

// Returns sigmoid(x) (1 - sigmoid(x)), without the cancellation in 1 - sigmoid(x).
FASTSB_INLINE Vec sigmoid_slope(Vec x) {
  const Vec e = exp_negative(-abs(x));
  return e / ((1.0f + e) * (1.0f + e));
}

struct Normal {
  Vec cdf, density;
};

// The standard normal's tail is e^(-x^2 / 2) k P(k) with k = 1 / (1 + 0.3 |x|). P is a
// least-squares fit, to a relative error of 2e-7.
FASTSB_INLINE Normal standard_normal(Vec x) {
  const Vec e = exp_negative(x * x * -0.5f), k = 1.0f / fma(abs(x), splat(0.3f), splat(1));
  Vec p = splat(0.0366494879f);
  FASTSB_UNROLL
  for (float c : {-0.161174476f, 0.213040173f, -0.0596949309f, 0.131668046f, 0.098993361f,
                  0.120898284f, 0.119620062f}) {
    p = fma(p, k, splat(c));
  }
  const Vec tail = e * (k * p);
  return {x > 0.0f ? 1.0f - tail : tail, e * 0.39894228f};
}

// Holds the two probabilities of a logit, each without cancellation.
struct Odds {
  Vec e, likelier;  // These are e^-|x| and 1 / (1 + e).
  Ints positive;

  FASTSB_INLINE Odds(Vec x, Vec e) : e(e), likelier(1.0f / (1.0f + e)), positive(x > 0.0f) {}
  FASTSB_INLINE explicit Odds(Vec x) : Odds(x, exp_negative(-abs(x))) {}
  FASTSB_INLINE Vec on() const { return positive ? likelier : e * likelier; }
  FASTSB_INLINE Vec off() const { return positive ? e * likelier : likelier; }
  FASTSB_INLINE Vec slope() const { return e * likelier * likelier; }
  FASTSB_INLINE Vec entropy(Vec x) const { return fma(abs(x), e * likelier, log(1.0f + e)); }
};

// Writes each logit's `Odds::e`, in an array padded to whole vectors. One long chain of dependent
// operations leaves the processor idle, where short loops like this let it overlap several vectors.
FASTSB_INLINE void fill_odds(const float* logits, Index n, float* e) {
  for (Index i = 0; i < n; i += kLanes) store(e + i, exp_negative(-abs(load(logits + i))));
}

// Returns the standard normal quantile sqrt(2) erfinv(x) at x = 2 u - 1, given w = -ln(1 - x^2), by
// the polynomials of Giles (2010). One value in 300 needs the second.
FASTSB_INLINE Vec normal_quantile(Vec x, Vec w) {
  Vec p = splat(2.81022636e-08f);
  FASTSB_UNROLL
  for (float c : {3.43273939e-07f, -3.5233877e-06f, -4.39150654e-06f, 0.00021858087f,
                  -0.00125372503f, -0.00417768164f, 0.246640727f, 1.50140941f}) {
    p = fma(p, w - 2.5f, splat(c));
  }
  if (__builtin_expect(any(w >= 5.0f), 0)) {
    const Vec root = sqrt(w) - 3.0f;
    Vec tail = splat(-0.000200214257f);
    for (float c : {0.000100950558f, 0.00134934322f, -0.00367342844f, 0.00573950773f,
                    -0.0076224613f, 0.00943887047f, 1.00167406f, 2.83297682f}) {
      tail = fma(tail, root, splat(c));
    }
    p = w >= 5.0f ? tail : p;
  }
  return p * (x * 1.41421356f);
}

// Returns the sum of n values, of an array padded to whole vectors.
FASTSB_INLINE double total(const float* values, Index n) {
  double all = 0;
  for (Index i = 0; i < n;) {
    Vec part{};
    for (int step = 0; step < 8 && i < n; ++step, i += kLanes) {
      part += first_lanes(load(values + i), n - i);
    }
    all += sum(part);
  }
  return all;
}

}  // namespace fastsb::FASTSB_ISA
