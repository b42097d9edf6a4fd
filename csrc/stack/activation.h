// Element-wise pieces of the layer, shared by the forward, backward and prediction kernels.
#pragma once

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

  FASTSB_INLINE Vec operator()(Vec a) const {
    return fma(a - mean, splat(gain * inverse_std), splat(shift));
  }
};

}  // namespace fastsb::FASTSB_ISA
