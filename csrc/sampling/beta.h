// The parameters of the sticks' Beta distributions, and their KL divergence from the prior.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "dispatch.h"

namespace fastsb {

// Holds Beta parameters, which are given as themselves or as their logarithms.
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

// Describes KL(Beta(a, b) || Beta(alpha, beta)) of each of n sticks or, given a weight, their
// weighted sum.
struct BetaKL {
  const float *a, *b;
  Index n;
  double alpha, beta;
  std::optional<double> weight;
};

inline void beta_kl(const BetaKL& kl, float* out, float* grad_a, float* grad_b) {
  kernels().beta_divergence(kl, out, grad_a, grad_b);
}

}  // namespace fastsb
