// A vector of rows' negative log-likelihoods. Each replaces the outputs by `weight` times its
// gradient, and returns the unweighted terms.
#pragma once

#include "simd/math.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

// Without its normalising term.
FASTSB_INLINE Vec gaussian_terms(Rows out, Rows y, Index outputs, Vec weight, float precision) {
  Vec squares{};
  for (Index o = 0; o < outputs; ++o) {
    const Vec error = load(out(o)) - load(y(o));
    squares = fma(error, error, squares);
    store(out(o), error * (weight * precision));
  }
  return squares * (0.5f * precision);
}

FASTSB_INLINE Vec categorical_terms(Rows out, Vec label, Index classes, Vec weight) {
  Vec most = load(out(0)), total{}, own{};
  for (Index o = 1; o < classes; ++o) most = load(out(o)) > most ? load(out(o)) : most;
  for (Index o = 0; o < classes; ++o) {
    const Vec logit = load(out(o)) - most, e = exp_negative(logit);
    own = label == static_cast<float>(o) ? logit : own, total += e;
    store(out(o), e);
  }
  for (Index o = 0; o < classes; ++o) {
    const Vec p = load(out(o)) / total;
    store(out(o), weight * (label == static_cast<float>(o) ? p - 1.0f : p));
  }
  return log(total) - own + (total - total);  // the logarithm alone would hide a NaN
}

// The output is the log scale of a Student t with 4 degrees of freedom.
FASTSB_INLINE Vec residual_scale_terms(float* out, Vec y, Vec weight) {
  const Vec log_scale = load(out), t = 2.0f * (log(abs(y) * 0.5f + 1e-4f) - log_scale);
  const Odds odds(t);
  store(out, weight * (1.0f - 5.0f * odds.on()));
  return log_scale + 2.5f * ((t > 0.0f ? t : Vec{}) + log(1.0f + odds.e));
}

}  // namespace fastsb::FASTSB_ISA
