// The element-wise functions of a network, each with its derivative.
#pragma once

#include "network/network.h"
#include "simd/gemm.h"
#include "stack/activation.h"

namespace fastsb::FASTSB_ISA {

// Returns e^x - 1 for x <= 0, without the cancellation near zero.
FASTSB_INLINE Vec expm1_negative(Vec x) {
  Vec series = splat(1.0f / 5040);
  FASTSB_UNROLL
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f}) {
    series = fma(series, x, splat(c));
  }
  return x > -0.35f ? series * x : exp_negative(x) - 1.0f;
}

// Returns ln(1 + e^x), given the odds of x. The last term restores what rounding 1 + e lost.
FASTSB_INLINE Vec softplus(Vec x, const Odds& odds) {
  const Vec sum = 1.0f + odds.e;
  return (x > 0.0f ? x : Vec{}) + fma(odds.e - (sum - 1.0f), odds.likelier, log(sum));
}

FASTSB_INLINE Activated tanh(Vec x) {
  const Vec m = expm1_negative(-2.0f * abs(x)), size = -m / (2.0f + m);
  return {x < 0.0f ? -size : size, fma(-size, size, splat(1))};
}

FASTSB_INLINE Vec clamp(Vec x, float low, float high) {
  return x < low ? splat(low) : x > high ? splat(high) : x;
}

// Unlike `log`, it also takes subnormal numbers, zero, negative numbers and infinity.
FASTSB_INLINE Vec log_of_any(Vec x) {
  constexpr float kScale = 0x1p24f, kLogScale = 16.6355323f, kInfinity = __builtin_inff();
  const Ints is_tiny = x < 0x1p-100f;
  const Vec usual = log(is_tiny ? x * kScale : x) - (is_tiny ? splat(kLogScale) : Vec{});
  return x == 0.0f ? splat(-kInfinity) : (x > 0.0f) & (x < kInfinity) ? usual : sqrt(x);
}

template <Function F>
FASTSB_INLINE Activated apply(Vec x, float a, float b) {
  switch (F) {
    case Function::kAffine:
      return {fma(x, splat(a), splat(b)), splat(a)};
    case Function::kLeakyRelu:
      return activate(x, Activation::kLeakyRelu, a);
    case Function::kClamp:
      return {clamp(x, a, b), (x > a) & (x < b) ? splat(1) : Vec{}};
    case Function::kElu: {
      const Vec t = x * b, m = t > 0.0f ? exp(t) - 1.0f : expm1_negative(t);
      return {x > 0.0f ? x : a * m, x > 0.0f ? splat(1) : (a * b) * (m + 1.0f)};
    }
    case Function::kSoftplus: {
      const Vec t = x * a;
      const Odds odds(t);
      return {t > b ? x : softplus(t, odds) / a, t > b ? splat(1) : odds.on()};
    }
    case Function::kGelu:
      return activate(x, Activation::kGelu, 0);
    case Function::kGeluTanh: {
      // The usual (1 + tanh t) / 2 is the sigmoid of 2 t.
      constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
      const Odds odds(x * fma(x * x, splat(kCubic), splat(kLinear)));
      const Vec steepness = fma(x * x, splat(3 * kCubic), splat(kLinear));
      return {x * odds.on(), fma(x * odds.slope(), steepness, odds.on())};
    }
    case Function::kSilu:
      return activate(x, Activation::kSilu, 0);
    case Function::kMish: {
      const Odds odds(x);
      const Activated gate = tanh(softplus(x, odds));
      return {x * gate.value, fma(x * odds.on(), gate.derivative, gate.value)};
    }
    case Function::kTanh:
      return tanh(x);
    case Function::kSigmoid: {
      const Odds odds(x);
      return {odds.on(), odds.slope()};
    }
    case Function::kLogSigmoid: {
      const Odds odds(-x);
      return {-softplus(-x, odds), odds.on()};
    }
    case Function::kSoftsign: {
      const Vec inverse = 1.0f / (1.0f + abs(x));
      return {x * inverse, inverse * inverse};
    }
    case Function::kHardswish:
      return {x * clamp(x + 3.0f, 0, 6) / 6.0f, x <= -3.0f ? Vec{}
                                                : x < 3.0f ? x / 3.0f + 0.5f
                                                           : splat(1)};
    case Function::kHardsigmoid:
      return {clamp(x + 3.0f, 0, 6) / 6.0f, abs(x) < 3.0f ? splat(1.0f / 6) : Vec{}};
    case Function::kClip:
      return {clamp(x, a, b), (x >= a) & (x <= b) ? splat(1) : Vec{}};
    case Function::kThreshold:
      return {x <= a ? splat(b) : x, x <= a ? Vec{} : splat(1)};
    case Function::kHardshrink:
      return {abs(x) <= a ? Vec{} : x, abs(x) <= a ? Vec{} : splat(1)};
    case Function::kLog:
      return {log_of_any(x), 1.0f / x};
    case Function::kSqrt: {
      const Vec root = sqrt(x);
      return {root, 0.5f / root};
    }
    case Function::kReciprocal: {
      const Vec inverse = 1.0f / x;
      return {inverse, -inverse * inverse};
    }
    case Function::kExp:
      break;
  }
  const Vec power = exp(x);
  return {power, power};
}

// Calls body with `function` as a compile-time constant, so that each has a loop of its own.
template <class Body>
void with_function(Function function, Body body) {
  constexpr int kCount = static_cast<int>(Function::kExp) + 1;
  with_constant<kCount>(static_cast<int>(function) + 1, [&](auto number) {
    body(std::integral_constant<Function, static_cast<Function>(decltype(number)::value - 1)>{});
  });
}

}  // namespace fastsb::FASTSB_ISA
