// Element-wise pieces of the layer, shared by the forward, backward and prediction kernels.
#pragma once

#include "simd/transpose.h"
#include "simd/vec.h"
#include "stack/plan.h"

namespace fastsb::FASTSB_ISA {

FASTSB_INLINE Vec leaky(Vec x, float slope) { return x > 0.0f ? x : x * slope; }

FASTSB_INLINE Vec apply_cutoff(Vec z, float cutoff) { return abs(z) <= cutoff ? Vec{} : z; }

FASTSB_INLINE float value_or(const float* values, Index i, float fallback) {
  return values ? values[i] : fallback;
}

FASTSB_INLINE float inverse_std(float var) { return 1 / std::sqrt(var + kNormEpsilon); }

// What follows the LeakyReLU of one unit: gain * (a - mean) * inverse_std + shift.
struct Affine {
  float mean, inverse_std, gain, shift;

  FASTSB_INLINE Affine(const StackInputs& in, Index parameter, float mean, float inverse_std)
      : mean(mean),
        inverse_std(inverse_std),
        gain(value_or(in.gain, parameter, 1)),
        shift(value_or(in.shift, parameter, 0)) {}

  // With the running statistics, or with none.
  Affine(const StackInputs& in, Index parameter)
      : Affine(in, parameter, value_or(in.mean, parameter, 0),
               in.var ? FASTSB_ISA::inverse_std(in.var[parameter]) : 1) {}

  FASTSB_INLINE Vec standardise(Vec a) const { return (a - mean) * inverse_std; }
  FASTSB_INLINE Vec operator()(Vec a) const {
    return fma(a - mean, splat(gain * inverse_std), splat(shift));
  }
};

// Calls body(b, trim) for each vector of a row of `batch` values, padding included. trim(v) zeroes
// the lanes of v that are padding. State and gradient rows always hold zeros there.
template <class Body>
FASTSB_INLINE void for_vectors(Range span, Index batch, Body body) {
  Index b = span.begin;
  for (const Index whole = std::min(span.end, batch) - kLanes; b <= whole; b += kLanes) {
    body(b, [](Vec v) FASTSB_LAMBDA { return v; });
  }
  for (; b < span.end; b += kLanes) {
    body(b, [&](Vec v) FASTSB_LAMBDA { return first_lanes(v, batch - b); });
  }
}

struct TwoSums {
  double first = 0, second = 0;
};

// As for_vectors, for a body(b, trim, first, second) that adds to two accumulators. They are
// emptied into doubles at intervals, so the error does not grow with the batch.
template <class Body>
FASTSB_INLINE TwoSums sum_vectors(Index columns, Index batch, Body body) {
  constexpr Index kSpan = 32 * kLanes;
  TwoSums total;
  for (Index begin = 0; begin < columns; begin += kSpan) {
    Vec first{}, second{};
    for_vectors({begin, std::min(begin + kSpan, columns)}, batch,
                [&](Index b, auto trim) FASTSB_LAMBDA { body(b, trim, first, second); });
    const Quad both = sums(first, second, first, second);
    total.first += both[0], total.second += both[1];
  }
  return total;
}

}  // namespace fastsb::FASTSB_ISA
