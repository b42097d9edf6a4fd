// Gates on the whole inputs and blocks of a dense layer, with a draw for each row. The definition
// is kernels/reference/_unit_gates.py.
#pragma once

#include <cmath>
#include <type_traits>
#include <vector>

#include "kernels.h"

namespace fastsb {

struct UnitPrior {
  float temperature;
  double cost, pair_cost;
};

// The logits, and each row of draws, hold the inputs' gates and then those of the blocks. An output
// layer has no blocks with gates.
struct UnitGates {
  const float* logits;
  float* grad_logits;
  Index inputs, blocks, competitors, outputs;
  UnitPrior prior;

  Index size() const { return inputs + blocks; }

  // Adds the gradient of the weighted KL to `grad_logits`, and returns that KL.
  double add_kl(double weight) const {
    std::vector<double> open(size());
    double open_inputs = 0, open_outputs = blocks ? 0 : outputs, negentropy = 0;
    for (Index i = 0; i < size(); ++i) {
      const double logit = logits[i], e = std::exp(-std::abs(logit));
      open[i] = (logit > 0 ? 1 : e) / (1 + e);
      negentropy += std::log(2 / (1 + e)) - std::abs(logit) * e / (1 + e);
      (i < inputs ? open_inputs : open_outputs) += open[i] * (i < inputs ? 1 : competitors);
    }
    const double per_input = prior.cost * open_outputs;
    const double per_output = prior.cost * open_inputs + prior.pair_cost * open_outputs;
    for (Index i = 0; i < size(); ++i) {
      const double price = i < inputs ? per_input : competitors * per_output;
      grad_logits[i] += weight * open[i] * (1 - open[i]) * (price + logits[i]);
    }
    const double pairs = prior.pair_cost * open_outputs * open_outputs / 2;
    return weight * (per_input * open_inputs + pairs + negentropy);
  }
};

// One side of a layer in a batch: `values` is (rows, gates, width), and the gates of a row are
// `stride` after those of the row before.
struct GatedSide {
  const float* values;
  float* draws;
  Index rows, gates, width, stride;

  void multiply(float* out) const {
    for_each_gate([&](Index first, Index width, float& z) {
      for (Index i = first; i < first + width; ++i) out[i] = values[i] * z;
    });
  }

  // Replaces the product's gradient by that of the values, and each draw by its own gradient.
  void multiply_backward(float* grad) const {
    for_each_gate([&](Index first, Index width, float& z) {
      const float drawn = z;
      float grad_z = 0;
      for (Index i = first; i < first + width; ++i) grad_z += grad[i] * values[i], grad[i] *= drawn;
      z = grad_z;
    });
  }

 private:
  // The compiler vectorises these loops for the usual widths, which it sees as constants.
  template <class Body>
  void for_each_gate(Body body) const {
    const auto sweep = [&](auto width) {
      for (Index r = 0; r < rows; ++r) {
        for (Index g = 0; g < gates; ++g)
          body((r * gates + g) * width, width, draws[r * stride + g]);
      }
    };
    if (width == 1) return sweep(std::integral_constant<Index, 1>{});
    width == 2 ? sweep(std::integral_constant<Index, 2>{}) : sweep(width);
  }
};

}  // namespace fastsb
