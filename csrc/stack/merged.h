// A small batch fills little of a vector and does little with each weight that it reads. Where the
// plan finds it cheaper, a group's samples are laid side by side, as one batch of a single product
// over every unit that any of them needs. The element-wise passes still see each sample's own rows.
#pragma once

#include "stack/geometry.h"

namespace fastsb::FASTSB_ISA {

// A matrix with a row for each unit, in which each of `samples` has plan.batch columns.
class Merged {
 public:
  enum Matrix { kState, kActivation, kGradient };

  Merged(const StackPlan& plan, float* scratch, Matrix matrix, Range samples)
      : row{scratch + plan.merged_matrix(matrix), plan.merged_stride()},
        dense_{plan},
        samples_(samples) {}

  const Rows row;
  Index columns() const { return samples_.size() * dense_.plan.batch; }
  Range body() const { return {0, round_up(columns(), kRowGrain)}; }

  void clear(Range units) const { std::fill_n(row(units.begin), units.size() * row.stride, 0.0f); }

  // The zeros that pad `source` fall on later samples, so put those later.
  FASTSB_INLINE void put(Index sample, Index unit, const float* source) const {
    float* target = at(sample, unit);
    for (Index b = 0, n = dense_.plan.batch; b < n; b += kLanes)
      store(target + b, load(source + b));
  }

  // Calls body(b, vector) along a sample's row, padded with zeros.
  template <class Body>
  FASTSB_INLINE void get(Index sample, Index unit, Body body) const {
    const float* source = at(sample, unit);
    dense_.for_vectors({0, dense_.plan.columns},
                       [&](Index b, auto trim) FASTSB_LAMBDA { body(b, trim(load(source + b))); });
  }

  // Fills these units' rows with the states that enter `layer`. A sample with nothing live there
  // gets zeros, as the backward pass may not have rebuilt its state.
  void gather(const float* states, Index layer, Range units) const {
    clear(units);
    for (Index s = samples_.begin; s < samples_.end; ++s) {
      if (dense_.plan.branch(layer, s).activations.size() == 0) continue;
      const Index* state = dense_.plan.state(layer, s);
      for (Index u = units.begin; u < units.end; ++u) put(s, u, states + state[u]);
    }
  }

 private:
  float* at(Index sample, Index unit) const {
    return row(unit) + (sample - samples_.begin) * dense_.plan.batch;
  }

  const Dense dense_;
  const Range samples_;
};

}  // namespace fastsb::FASTSB_ISA
