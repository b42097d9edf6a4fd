// Which units of a stack are live, and where their rows lie.
//
// A row holds one unit's values over the batch. A layer writes new state rows for its live units
// only, and a table gives the current row of every unit, so nothing is copied past a dead unit.
// The tape, which is kept for the backward pass, is [pre-activation rows | their moments].
#pragma once

#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace fastsb {

constexpr float kNormEpsilon = 1e-5f, kNormMomentum = 0.1f;

// Rows are padded to the widest vector, so a tape does not depend on the instruction set.
constexpr Index kRowGrain = 16;

// Prediction takes this many rows of the batch at a time through every layer and sample.
constexpr Index kChunk = 64;

// A NaN mask is live, so that it shows in the output. A negative cutoff keeps everything.
inline bool is_live(float z, float cutoff) { return !(__builtin_fabsf(z) <= cutoff); }

enum Moment { kMean, kVariance, kInverseStd, kMoments };

struct StackShape {
  Index samples, layers, batch, width;
  bool shared_input, row_masks;
  float cutoff;
};

// One product W h: a layer's live units for one sample, or, in the first layer of a shared input,
// the units that any sample needs.
struct Branch {
  Range samples, activations;
};

class StackPlan : public StackShape {
 public:
  StackPlan(const StackShape& shape, const float* masks, bool taped, int max_threads);

  Index depth = 0;        // layers up to the last with a live unit
  Index columns, stride;  // the padded batch, and the distance between rows
  int threads;
  std::vector<Index> units;  // the unit of each activation, by layer, branch and unit

  Index inputs() const { return shared_input ? 1 : samples; }
  Index branch_count(Index layer) const { return layer == 0 ? inputs() : samples; }
  const Branch& branch(Index layer, Index i) const { return branches_[layer * samples + i]; }
  Range activations(Index layer) const {
    return {branch(layer, 0).activations.begin,
            branch(layer, branch_count(layer) - 1).activations.end};
  }
  // Where a sample's masks for a layer start.
  Index mask_offset(Index sample, Index layer) const {
    return (sample * layers + layer) * width * (row_masks ? batch : 1);
  }

  // Offsets of the `width` rows that enter `layer`; layer `depth` is the output.
  const Index* state(Index layer, Index sample) const {
    return states_.data() + (layer * samples + sample) * width;
  }
  bool updates(Index layer, Index sample, Index unit) const {
    return state(layer + 1, sample)[unit] != state(layer, sample)[unit];
  }
  // The activations of a branch whose units lie in `range`.
  Range within(const Branch& branch, Range range) const {
    const auto first = [&](Index unit) {
      return std::lower_bound(units.begin() + branch.activations.begin,
                              units.begin() + branch.activations.end, unit) -
             units.begin();
    };
    return {first(range.begin), first(range.end)};
  }

  // Offsets on the tape.
  Index preactivation(Index activation) const { return activation * stride; }
  Index moments(Index activation) const {
    return preactivation(static_cast<Index>(units.size())) + kMoments * activation;
  }

  // Buffer sizes in floats.
  Index tape_size() const { return moments(static_cast<Index>(units.size())); }
  Index sheet() const { return samples * width * stride; }  // one row for each sample and unit
  Index states_size() const { return rows_ * stride; }
  Index forward_scratch() const { return states_size() + (row_masks ? sheet() : 0); }
  Index backward_scratch() const { return forward_scratch() + 3 * sheet(); }
  Index predict_scratch_per_thread() const { return 5 * width * kChunk; }
  Index predict_scratch() const { return threads * predict_scratch_per_thread(); }

 private:
  void flag_live(const float* masks, Index sample, Index layer, char* flags) const;

  std::vector<Branch> branches_;
  std::vector<Index> states_;
  Index rows_ = 0;
};

}  // namespace fastsb
