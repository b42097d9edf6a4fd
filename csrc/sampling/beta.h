// The Beta distribution in double precision: draws, their gradients, and the KL divergence.
// There are only a few sticks, so this is scalar code, compiled once.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "kernels.h"

namespace fastsb {

// Beta parameters, given as themselves or as their logarithms.
struct Sticks {
  std::vector<float> a, b;
  bool logs;

  Sticks(const float* x, const float* y, Index n, bool logs)
      : a(x, x + n), b(y, y + n), logs(logs) {
    for (Index i = 0; logs && i < n; ++i) a[i] = std::exp(a[i]), b[i] = std::exp(b[i]);
  }

  bool valid() const {
    const auto good = [](float v) { return v > 0 && std::isfinite(v); };
    return std::all_of(a.begin(), a.end(), good) && std::all_of(b.begin(), b.end(), good);
  }

  // Turns gradients for a and b into gradients for what was given.
  void chain(float* grad_a, float* grad_b) const {
    for (size_t i = 0; logs && i < a.size(); ++i) grad_a[i] *= a[i], grad_b[i] *= b[i];
  }
};

// A probability p as ln p and ln(1 - p): either may be far below what a double can hold of p.
struct LogProbability {
  double on, off;
  double logit() const { return on - off; }
};

struct BetaGradient {
  double a, b;
};

LogProbability draw_stick(double a, double b, std::uint64_t seed, Index sample, Index layer);

// The product of two probabilities.
LogProbability operator*(LogProbability p, LogProbability q);

// The implicit gradient of logit(nu) at a fixed quantile: -(dF/da, dF/db) / (dF/dlogit).
BetaGradient stick_gradient(double a, double b, LogProbability nu);

// KL(Beta(a, b) || Beta(alpha, beta)) of each of n sticks or, given a weight, their weighted sum.
struct BetaKL {
  const float *a, *b;
  Index n;
  double alpha, beta;
  std::optional<double> weight;
};

void beta_kl(const BetaKL& kl, float* out, float* grad_a, float* grad_b);

}  // namespace fastsb
