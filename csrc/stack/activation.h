// A layer's parameters, and what follows its product for one value.
#pragma once

#include "simd/math.h"
#include "stack/plan.h"

namespace fastsb::FASTSB_ISA {

FASTSB_INLINE Vec leaky(Vec x, float slope) { return x > 0.0f ? x : x * slope; }

struct Activated {
  Vec value, derivative;
};

FASTSB_INLINE Activated activate(Vec x, Activation kind, float slope) {
  if (kind == Activation::kGelu) {
    const Normal normal = standard_normal(x);
    return {x * normal.cdf, fma(x, normal.density, normal.cdf)};
  }
  if (kind == Activation::kSilu) {
    const Odds odds(x);
    return {x * odds.on(), fma(x, odds.slope(), odds.on())};
  }
  return {leaky(x, slope), x > 0.0f ? splat(1) : splat(slope)};
}

FASTSB_INLINE Vec apply_cutoff(Vec z, float cutoff) { return abs(z) <= cutoff ? Vec{} : z; }

FASTSB_INLINE float value_or(const float* values, Index i, float fallback) {
  return values ? values[i] : fallback;
}

FASTSB_INLINE float inverse_std(float var) { return 1 / std::sqrt(var + kNormEpsilon); }

// Describes one layer. Without batch statistics it has the running ones, or none.
struct Layer {
  LayerArrays values, grads;
  const float *mean, *var;
  bool batch_stats;
};

// Layer k of a stack, whose layers have `width` units and `size` weights each.
inline Layer layer_of(const LayerArrays& values, const LayerArrays& grads, const Norm& norm,
                      Index k, Index width, Index size) {
  const auto at = [k](float* array, Index step) { return array ? array + k * step : nullptr; };
  const auto slice = [&](const LayerArrays& all) {
    return LayerArrays{at(all.weight, size), at(all.bias, width), at(all.gain, width),
                       at(all.shift, width)};
  };
  const RunningStats fixed = norm.fixed ? norm.running : RunningStats{};
  return {slice(values), slice(grads), at(fixed.mean, width), at(fixed.var, width),
          norm.on && !norm.fixed};
}

// Describes what follows one unit's activation: gain * (a - mean) * inverse_std + shift.
struct Affine {
  float mean, inverse_std, gain, shift;

  FASTSB_INLINE Vec operator()(Vec a) const {
    return fma(a - mean, splat(gain * inverse_std), splat(shift));
  }
};

// Sets the moments of the layers that do not measure their own.
inline void set_fixed_moments(const StackPlan& plan, const Layer* layers, float* moments) {
  for (const Node& node : plan.nodes) {
    if (node.is_leaf() || layers[node.layer].batch_stats) continue;
    const Layer& layer = layers[node.layer];
    const UnitList live = plan.live(node);
    for (Index i = 0; i < live.size; ++i) {
      float* own = moments + kMoments * (node.activations.begin + i);
      own[kMean] = value_or(layer.mean, live[i], 0), own[kVariance] = 0;
      own[kInverseStd] = layer.var ? inverse_std(layer.var[live[i]]) : 1;
    }
  }
}

}  // namespace fastsb::FASTSB_ISA
