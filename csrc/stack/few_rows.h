// A dense stack on a batch of a few rows, which would fill little of a vector and do little with
// each weight that it reads. Here the units are the vector axis, and the samples' rows go through
// one product, over every unit that any of them needs.
//
// A sheet is (samples x rows, pitch). The tape has, for each layer, the sheets of its input and its
// pre-activations, and then (samples, kMoments, pitch) moments.
#pragma once

#include <vector>

#include "stack/plan.h"

namespace fastsb {

struct FewRowsPlan : StackShape {
  static constexpr Index kMostRows = 32;

  bool taped;
  Index depth = 0, pitch, columns;  // `columns` is that of a transposed sheet.
  int threads;
  std::vector<std::vector<Index>> units;  // There is a list for each layer.
  std::vector<char> live;                 // This is indexed by sample, layer and unit.

  FewRowsPlan(const StackShape& shape, const float* masks, bool taped, int max_threads);

  // Whether this is estimated to beat a `StackPlan`.
  bool is_cheaper() const { return cost_ < cost_apart_; }

  // The samples that have a state of their own at the start of a layer.
  Index sources(Index layer) const { return layer == 0 && shared_input ? 1 : samples; }
  Index mask_offset(Index sample, Index layer, Index row) const {
    return (row_masks ? (sample * layers + layer) * rows + row : sample * layers + layer) * width;
  }

  // These sizes count floats.
  Index sheet() const { return samples * rows * pitch; }
  Index layer_size() const { return 2 * sheet() + samples * kMoments * pitch; }
  Index tape_size() const { return (taped ? depth : 1) * layer_size(); }
  Index scratch_size() const { return 3 * sheet() + 2 * width * (columns | kRowGrain); }

 private:
  Index cost_ = 0, cost_apart_ = 0;
};

}  // namespace fastsb
