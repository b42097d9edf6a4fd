// The negative log-likelihoods of a vector of rows. Each writes `weight` times the gradient of the
// outputs, and `weight` times its terms.
#pragma once

#include "network/functions.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

struct ScoredRows {
  ListedRows out;
  Rows y, grad, terms;
  Index outputs;
  Vec weight;

  // Each output has a term of its own, which leaves out the normalising part.
  FASTSB_INLINE void gaussian(Index output, float precision) const {
    const Vec error = load(out(output)) - load(y(output)), slope = error * (weight * precision);
    store(grad(output), slope), store(terms(output), 0.5f * slope * error);
  }

  FASTSB_INLINE void categorical() const {
    const Vec label = load(y(0));
    Vec most = load(out(0)), total{}, labelled{};
    for (Index o = 1; o < outputs; ++o) most = load(out(o)) > most ? load(out(o)) : most;
    for (Index o = 0; o < outputs; ++o) {
      const Vec logit = load(out(o)) - most, e = exp_negative(logit);
      labelled = label == static_cast<float>(o) ? logit : labelled, total += e;
      store(grad(o), e);
    }
    for (Index o = 0; o < outputs; ++o) {
      const Vec p = load(grad(o)) / total;
      store(grad(o), weight * (label == static_cast<float>(o) ? p - 1.0f : p));
    }
    // The logarithm alone would hide a NaN.
    store(terms(0), weight * (log(total) - labelled + (total - total)));
  }

  // The output is the log scale of a Student t with 4 degrees of freedom.
  FASTSB_INLINE void residual_scale() const {
    const Vec log_scale = load(out(0));
    const Vec t = 2.0f * (log(abs(load(y(0))) * 0.5f + 1e-4f) - log_scale);
    const Odds odds(t);
    store(grad(0), weight * (1.0f - 5.0f * odds.on()));
    store(terms(0), weight * (log_scale + 2.5f * softplus(t, odds)));
  }

  FASTSB_INLINE void bernoulli() const {
    Vec total{};
    for (Index o = 0; o < outputs; ++o) {
      const Vec logit = load(out(o)), target = load(y(o));
      const Odds odds(logit);
      store(grad(o), weight * (odds.on() - target));
      total += softplus(logit, odds) - target * logit;
    }
    store(terms(0), weight * total);
  }

  // The means come first, and then values whose softplus is the scale.
  FASTSB_INLINE void heteroscedastic() const {
    constexpr float kLeastScale = 1e-6f, kLogRootTwoPi = 0.918938533f;
    Vec total{};
    for (Index o = 0, targets = outputs / 2; o < targets; ++o) {
      const Vec raw = load(out(targets + o));
      const Odds odds(raw);
      const Vec scale = softplus(raw, odds) + kLeastScale, inverse = 1.0f / scale;
      const Vec z = (load(out(o)) - load(y(o))) * inverse;
      store(grad(o), weight * z * inverse);
      store(grad(targets + o), weight * (1.0f - z * z) * inverse * odds.on());
      total += 0.5f * z * z + log(scale) + kLogRootTwoPi + (scale - scale);
    }
    store(terms(0), weight * total);
  }
};

}  // namespace fastsb::FASTSB_ISA
