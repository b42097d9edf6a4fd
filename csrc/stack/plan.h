// Which units of a stack are live, and where their rows lie.
//
// A row holds one unit's values over the batch (and the pixels). A layer writes new state rows for
// its live units only, and a table gives the current row of every unit, so nothing is copied past a
// dead unit. Samples run in groups that fit the cache, and each group reuses the same state rows.
// The tape, which is kept for the backward pass, is [pre-activation rows | their moments].
#pragma once

#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "stack/grid.h"

namespace fastsb {

constexpr float kNormEpsilon = 1e-5f, kNormMomentum = 0.1f;

// Dense prediction takes this many rows of the batch at a time through every layer and sample.
constexpr Index kChunk = 64;

// A NaN mask is live, so that it shows in the output. A negative cutoff keeps everything.
inline bool is_live(float z, float cutoff) { return !(__builtin_fabsf(z) <= cutoff); }

enum Moment { kMean, kVariance, kInverseStd, kMoments };

// kTransient reuses the tape's rows from layer to layer; kChunked has neither tape nor states.
enum class Pass { kTaped, kTransient, kChunked };

struct StackShape {
  Index samples, layers, width;
  bool shared_input, row_masks;
  float cutoff;
};

// One product W h: a layer's live units for one sample, or, in the first layer of a shared input,
// the units that any sample needs.
struct Branch {
  Range samples, activations;
};

class StackPlan : public StackShape, public Grid {
 public:
  StackPlan(const StackShape& shape, Grid grid, const float* masks, Pass pass, int max_threads);

  Index depth = 0;  // layers up to the last with a live unit
  Index group;      // samples that run together
  int threads;
  std::vector<Index> units;  // the unit of each activation, by layer, branch and unit

  bool pooled(Index layer) const { return layer == 0 && shared_input; }
  Range group_from(Index sample) const { return {sample, std::min(sample + group, samples)}; }
  const Branch& branch(Index layer, Index sample) const {
    return branches_[layer * samples + (pooled(layer) ? 0 : sample)];
  }
  Range activations(Index layer, Range of) const {
    return {branch(layer, of.begin).activations.begin, branch(layer, of.end - 1).activations.end};
  }
  // The activations of a branch whose units lie in `range`.
  Range within(const Branch& branch, Range range) const {
    const Index *begin = units.data() + branch.activations.begin,
                *end = units.data() + branch.activations.end;
    return {std::lower_bound(begin, end, range.begin) - units.data(),
            std::lower_bound(begin, end, range.end) - units.data()};
  }
  // The units of a group's one product in this layer; none if each sample has its own (merged.h).
  const std::vector<Index>& merged_units(Index layer, Index sample) const {
    return merged_[sample / group * depth + layer];
  }
  // Where a sample's masks for a layer start.
  Index mask_offset(Index sample, Index layer) const {
    return (sample * layers + layer) * width * (row_masks ? batch : 1);
  }
  Index fan_in() const { return width * static_cast<Index>(taps.size()); }

  // Offsets of the `width` rows that enter `layer`; layer `depth` is the output.
  const Index* state(Index layer, Index sample) const {
    return states_.data() + (layer * samples + sample) * width;
  }
  bool updates(Index layer, Index sample, Index unit) const {
    return state(layer + 1, sample)[unit] != state(layer, sample)[unit];
  }
  // The offset of a sample's row in a sheet, which has one row for each unit of a group.
  Index in_sheet(Index sample, Index unit) const {
    return (sample % group * width + unit) * stride;
  }

  // Offsets on the tape.
  Index preactivation(Index activation) const { return slots_[activation] * stride; }
  Index moments(Index activation) const { return tape_rows_ * stride + kMoments * activation; }

  // Merged matrices follow the states and the masks' sheet. A row has a spare vector at its end.
  Index merged_stride() const {
    return (round_up(group * batch, kRowGrain) + kRowGrain) | kRowGrain;
  }
  Index merged_matrix(Index number) const {
    return states_size() + (row_masks ? sheet() : 0) + merges_ * number * width * merged_stride();
  }

  // Buffer sizes in floats.
  Index tape_size() const { return moments(static_cast<Index>(units.size())); }
  Index sheet() const { return group * width * stride; }
  Index states_size() const { return state_rows_ * stride; }
  Index step_size() const { return widest_step_ * stride; }  // a layer's live rows for a group
  Index forward_scratch() const { return merged_matrix(3); }
  Index backward_scratch() const {
    return forward_scratch() + sheet() + 2 * step_size() + (shared_input ? 2 * width * stride : 0);
  }
  Index predict_scratch_per_thread() const { return 5 * width * kChunk; }
  Index predict_scratch() const { return threads * predict_scratch_per_thread(); }

 private:
  void flag_live(const float* masks, Range of, Index layer, std::vector<char>& flags) const;
  void list_units(const float* masks);
  void place_rows(const float* masks, bool keep_tape);
  void merge_samples();

  std::vector<Branch> branches_;
  std::vector<Index> states_, slots_;
  std::vector<std::vector<Index>> merged_;
  bool merges_ = false;
  Index state_rows_ = 0, tape_rows_ = 0, widest_step_ = 0;
};

}  // namespace fastsb
