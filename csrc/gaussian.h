// The Gaussian negative log-likelihood of draws (samples, rows, outputs) against y (rows, outputs):
// summed over the outputs and averaged over the rest. It is small; fusing it saves operator calls.
#pragma once

#include <cmath>

#include "kernels.h"

namespace fastsb {

struct GaussianNll {
  const float *draws, *y, *log_scale;
  Index samples, rows, outputs;

  // The weight of one squared error in the mean of (error / scale)^2.
  double precision() const { return std::exp(-2.0 * *log_scale) / (samples * rows); }

  double squared_error() const {
    double total = 0;
    for (Index s = 0, n = rows * outputs; s < samples; ++s) {
      for (Index i = 0; i < n; ++i) {
        const double error = double{draws[s * n + i]} - y[i];
        total += error * error;
      }
    }
    return total;
  }
};

inline void gaussian_nll_forward(const GaussianNll& g, float* out) {
  constexpr double kLogRootTwoPi = 0.91893853320467274;
  *out = static_cast<float>(0.5 * g.precision() * g.squared_error() +
                            g.outputs * (*g.log_scale + kLogRootTwoPi));
}

inline void gaussian_nll_backward(const GaussianNll& g, const float* grad_out, float* grad_draws,
                                  float* grad_log_scale) {
  const float factor = static_cast<float>(*grad_out * g.precision());
  for (Index s = 0, n = g.rows * g.outputs; s < g.samples; ++s) {
    for (Index i = 0; i < n; ++i) grad_draws[s * n + i] = factor * (g.draws[s * n + i] - g.y[i]);
  }
  *grad_log_scale = static_cast<float>(*grad_out * (g.outputs - g.precision() * g.squared_error()));
}

}  // namespace fastsb
