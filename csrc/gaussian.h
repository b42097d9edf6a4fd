// The Gaussian negative log-likelihood of draws (samples, rows, outputs) against y (rows, outputs):
// summed over the outputs and averaged over the rest. It is small; fusing it saves operator calls.
#pragma once

#include <cmath>

#include "kernels.h"

namespace fastsb {

constexpr double kLogRootTwoPi = 0.91893853320467274;

struct GaussianNll {
  const float *draws, *y, *log_scale;
  Index samples, rows, outputs;
};

// The value, and its gradients in the same pass.
inline void gaussian_nll(const GaussianNll& g, float* out, float* grad_draws,
                         float* grad_log_scale) {
  // The weight of one squared error in the mean of (error / scale)^2.
  const double precision = std::exp(-2.0 * *g.log_scale) / (g.samples * g.rows);
  double squares = 0;
  for (Index s = 0, n = g.rows * g.outputs; s < g.samples; ++s) {
    for (Index i = 0; i < n; ++i) {
      const double error = double{g.draws[s * n + i]} - g.y[i];
      squares += error * error;
      grad_draws[s * n + i] = static_cast<float>(precision * error);
    }
  }
  *out = static_cast<float>(0.5 * precision * squares + g.outputs * (*g.log_scale + kLogRootTwoPi));
  *grad_log_scale = static_cast<float>(g.outputs - precision * squares);
}

}  // namespace fastsb
