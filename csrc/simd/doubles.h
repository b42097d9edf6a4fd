// Vectors of doubles and their elementary functions, good to about 1e-13.
#pragma once

#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {

constexpr int kWideLanes = kLanes / 2;
using Wide = double __attribute__((vector_size(4 * kLanes)));
using Longs = std::uint64_t __attribute__((vector_size(4 * kLanes)));

FASTSB_INLINE Wide wide(double x) { return x - Wide{}; }

// Loads the first n lanes, and sets the others to zero.
template <class T>
FASTSB_INLINE Wide load_wide(const T* p, Index n) {
  Wide v{};
  for (int i = 0; i < kWideLanes; ++i) v[i] = i < n ? p[i] : 0;
  return v;
}

template <class T>
FASTSB_INLINE void store_wide(T* p, Wide v, Index n) {
  for (int i = 0; i < kWideLanes && i < n; ++i) p[i] = static_cast<T>(v[i]);
}

// The result of comparing two vectors of doubles.
using WideMask = decltype(Wide{} < Wide{});

FASTSB_INLINE bool any(WideMask holds) { return any((Ints)holds); }

FASTSB_INLINE Wide abs(Wide x) { return (Wide)((Longs)x << 1 >> 1); }

FASTSB_INLINE Wide sqrt(Wide x) {
  FASTSB_UNROLL
  for (int i = 0; i < kWideLanes; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
}

constexpr double kLn2 = 0.6931471805599453;

// Represents e^x = scale (1 + rest), with scale a power of two. x is clamped to where that is
// finite.
struct Exponential {
  Wide scale, rest;

  explicit Exponential(Wide x) {
    constexpr double kRound = 0x1.8p52;  // Adding this leaves round(x) in the low bits.
    x = x < -700.0 ? wide(-700) : x > 700.0 ? wide(700) : x;
    const Wide shifted = x * (1 / kLn2) + kRound, r = x - (shifted - kRound) * kLn2;
    scale = (Wide)(((Longs)shifted + 1023) << 52), rest = Wide{};
    FASTSB_UNROLL
    for (int n = 11; n > 0; --n) rest = (rest + 1.0) * (r * (1.0 / n));
  }
};

inline Wide exp(Wide x) {
  const Exponential e(x);
  return e.scale * e.rest + e.scale;
}

inline Wide expm1(Wide x) {
  const Exponential e(x);
  return e.scale * e.rest + (e.scale - 1.0);
}

// Returns ln x for normal x > 0, by the method of the float version. NaN stays NaN.
inline Wide log(Wide x) {
  constexpr std::uint64_t kSqrtHalf = 0x3fe6a09e667f3bcd, kOne = 0x3ff0000000000000;
  const Longs offset = (Longs)x + (kOne - kSqrtHalf);
  const Wide n = (Wide)((offset >> 52) | (Longs)wide(0x1p52)) - (0x1p52 + 1023);
  const Wide m = (Wide)((offset & 0xfffffffffffff) + kSqrtHalf), s = (m - 1.0) / (m + 1.0);
  Wide series{};
  FASTSB_UNROLL
  for (int k = 15; k > 0; k -= 2) series = series * (s * s) + 2.0 / k;
  return n * kLn2 + series * s + (x - x);
}

// ln(1 + x) for x >= 0. The second term restores what rounding 1 + x lost.
inline Wide log1p(Wide x) {
  const Wide y = 1.0 + x;
  return log(y) + (x - (y - 1.0)) / y;
}

// cos(2 pi u) for u in [0, 1], as the sine of an angle of at most a quarter turn.
inline Wide cos_of_turn(Wide u) {
  const Wide angle = (abs(u - 0.5) - 0.25) * 6.283185307179586, square = angle * angle;
  Wide series = wide(1);
  FASTSB_UNROLL
  for (int n = 18; n > 0; n -= 2) series = 1.0 - series * (square * (1.0 / (n * (n + 1))));
  return angle * series;
}

// Returns ln(1 - e^x) for x < 0.
inline Wide log1mexp(Wide x) {
  const Wide e = exp(x), y = x > -kLn2 ? -expm1(x) : 1.0 - e;
  // The second term restores what the rounding of y lost.
  return log(y) + (x > -kLn2 ? Wide{} : ((1.0 - y) - e) / y);
}

}  // namespace fastsb::FASTSB_ISA
