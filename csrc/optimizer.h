// The optimiser as Python binds it. Its updates are in update.cpp.
#pragma once

#include "bindings.h"

namespace fastsb {

// Holds the optimiser's state for every parameter, whose own memory never moves.
class Optimizer {
 public:
  // The fields are the two moments, the step counts, (slices, size of each), the multiple of the
  // learning rate, the weight decay, the group, and whether the gradient shows how many of the
  // group's slices a step reached.
  using State = std::tuple<A, A, A, std::array<Index, 2>, double, double, Index, bool>;

  Optimizer(std::vector<State> states, bool adam, double beta1, double beta2, double eps)
      : states_(std::move(states)), rule_{adam, beta1, beta2, eps} {}

  // A gradient may be null. Returns the slices that were updated in each group.
  std::vector<Index> step(const std::vector<A>& params, const std::vector<A>& grads, double lr,
                          int threads) const {
    std::vector<Index> reached(states_.size(), -1);
    for (size_t i = 0; i < states_.size(); ++i) {
      const auto& [first, second, steps, shape, multiplier, decay, group, shows] = states_[i];
      if (!shows) continue;
      const float* grad = grads.at(i);
      Index k = grad ? shape[0] : 0;
      while (k > std::max<Index>(reached[group], 0) &&
             !kernels().any_live(grad + (k - 1) * shape[1], shape[1], 0)) {
        --k;
      }
      reached[group] = std::max(reached[group], k);
    }
    std::vector<Update> updates;
    for (size_t i = 0; i < states_.size(); ++i) {
      const auto& [first, second, steps, shape, multiplier, decay, group, shows] = states_[i];
      if (!grads.at(i).value) continue;
      const Index slices = std::min(reached[group] < 0 ? 1 : reached[group], shape[0]);
      updates.push_back(
          {params.at(i), grads[i], first, second, steps, slices, shape[1], lr * multiplier, decay});
    }
    kernels().update(updates.data(), updates.size(), rule_, threads);
    return reached;
  }

 private:
  const std::vector<State> states_;
  const UpdateRule rule_;
};

}  // namespace fastsb
