// The Gaussian negative log-likelihood of draws (samples, rows, outputs) against y (rows, outputs):
// summed over the outputs and averaged over the rest. It is small; fusing it saves operator calls.
#pragma once

#include <cmath>
#include <numeric>

#include "kernels.h"

namespace fastsb {

constexpr double kLogRootTwoPi = 0.91893853320467274;

struct GaussianNll {
  const float *draws, *y, *log_scale;
  Index samples, rows, outputs;
};

// Computes the value and its gradients in one pass.
inline void gaussian_nll(const GaussianNll& g, float* out, float* grad_draws,
                         float* grad_log_scale) {
  // This is the weight of one squared error in the mean of (error / scale)^2.
  const double precision = std::exp(-2.0 * *g.log_scale) / (g.samples * g.rows);
  // The squares go into several sums, so that no addition waits for the one before it.
  constexpr Index kSums = 8;
  double sums[kSums] = {};
  for (Index s = 0, n = g.rows * g.outputs; s < g.samples; ++s) {
    const float* __restrict draws = g.draws + s * n;
    const float* __restrict y = g.y;
    float* __restrict grad = grad_draws + s * n;
    const auto take = [&](Index start, Index count) {
      for (Index i = 0; i < count; ++i) {
        const double error = double{draws[start + i]} - y[start + i];
        sums[i] += error * error;
        grad[start + i] = static_cast<float>(precision * error);
      }
    };
    Index start = 0;
    for (; start + kSums <= n; start += kSums) take(start, kSums);
    take(start, n - start);
  }
  const double squares = std::accumulate(sums, sums + kSums, 0.0);
  *out = static_cast<float>(0.5 * precision * squares + g.outputs * (*g.log_scale + kLogRootTwoPi));
  *grad_log_scale = static_cast<float>(g.outputs - precision * squares);
}

}  // namespace fastsb
