// Collects the batch statistics of a stack's walks, and adds them to the running statistics.
#pragma once

#include "stack/plan.h"

namespace fastsb {

// A unit's observation is the average, over the samples in which it was live, of their moments.
class MomentPool {
 public:
  // Adds the moments of a walk: those of all its samples, or of one if that is not negative.
  void add(const StackPlan& plan, const float* moments, Index only_sample = -1) {
    sums_.resize(std::max<size_t>(sums_.size(), plan.depth * plan.width));
    const Index position =
        std::find(plan.order.begin(), plan.order.end(), only_sample) - plan.order.begin();
    for (const Node& node : plan.nodes) {
      const UnitList live = plan.live(node);
      for (Index c = node.children.begin; c < node.children.end; ++c) {
        const Range group = plan.nodes[c].samples;
        if (only_sample >= 0 && (position < group.begin || position >= group.end)) continue;
        const Index *before = plan.table(node.state), *after = plan.table(plan.nodes[c].state);
        const float samples = only_sample >= 0 ? 1 : group.size();
        for (Index i = 0; i < live.size; ++i) {
          if (before[live[i]] == after[live[i]]) continue;
          Sums& sums = sums_[node.layer * plan.width + live[i]];
          const float* unit = moments + kMoments * (node.activations.begin + i);
          sums.mean += double{samples} * unit[kMean], sums.var += double{samples} * unit[kVariance];
          sums.samples += samples;
        }
      }
    }
  }

  // Each unit had `values` values in the batch, which must be at least two.
  void observe(const RunningStats& stats, Index values) const {
    const double unbias = values / (values - 1.0);
    for (size_t i = 0; i < sums_.size(); ++i) {
      if (sums_[i].samples == 0) continue;
      const double share = 1 / sums_[i].samples;
      fastsb::observe(stats, i, share * sums_[i].mean, share * unbias * sums_[i].var);
    }
  }

 private:
  struct Sums {
    double mean = 0, var = 0, samples = 0;
  };
  std::vector<Sums> sums_;
};

}  // namespace fastsb
