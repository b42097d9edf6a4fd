// Draws from Beta distributions in double precision, and their gradients. Each lane of a vector is
// one stick, whose result does not depend on the other lanes.
#pragma once

#include "simd/doubles.h"

namespace fastsb::FASTSB_ISA {

// Holds a probability p as ln p and ln(1 - p), since p may be too near 0 or 1 for a double.
struct LogProbability {
  Wide on, off;
};

struct BetaGradient {
  Wide a, b;
};

// Draws a sample's sticks for a vector of layers, from `first` on, which has at least one layer.
LogProbability draw_sticks(const Structure& structure, Index sample, Index first);

// Returns the implicit gradient of logit(nu) at a fixed quantile: -(dF/da, dF/db) / (dF/dlogit).
BetaGradient stick_gradient(Wide a, Wide b, LogProbability nu);

}  // namespace fastsb::FASTSB_ISA
