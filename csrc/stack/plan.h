// The work of a stack as a tree, and where its rows lie.
//
// A row holds one unit's values over the batch (and the pixels). A node is a state, with the
// samples whose masks have agreed so far, and the product of its next layer over the units that any
// of them needs. Its children are the different masks of that layer. A child has new rows for its
// live units only, and a table gives the row of every unit, so nothing is copied past a dead unit.
// The tree is walked depth first, so only the rows along one path exist at a time.
//
// Siblings mostly differ in a few units. They then share the product of a base state, which has
// each unit's commonest mask, and each corrects it: W h = W base + W[:, changed] (h - base).
//
// The tape, which is kept for the backward pass, is [pre-activation rows | their moments]. GELU and
// SiLU cost too much to repeat in each pass, so their tape is [activations | derivatives |
// moments].
#pragma once

#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "stack/grid.h"

namespace fastsb {

constexpr float kNormEpsilon = 1e-5f, kNormMomentum = 0.1f;

// A NaN mask is live, so that it shows in the output. A negative cutoff keeps everything.
inline bool is_live(float z, float cutoff) { return !(__builtin_fabsf(z) <= cutoff); }

enum Moment { kMean, kVariance, kInverseStd, kMoments };

enum class Pass {
  kTaped,    // A forward pass, or the backward pass that later reads its tape.
  kForward,  // A forward pass alone. With fixed statistics, the grid may hold a chunk of the rows.
  kFused,    // The forward and the backward pass in one walk.
};

struct StackShape {
  Index samples, layers, width;  // These are the sizes of the masks.
  Index rows;                    // These are the rows of the whole batch.
  bool shared_input, row_masks;
  bool saturated;  // If it is set, a mask of exactly 1 needs no gradient, so samples can be merged.
  float cutoff;
  Activation activation = Activation::kLeakyRelu;
  bool layer_norm = false;  // Layer norm normalises each layer's input over the units.

  bool is_smooth() const { return activation != Activation::kLeakyRelu; }
};

// Numbers of units, in rising order.
struct UnitList {
  const Index* units;
  Index size;
  Index operator[](Index i) const { return units[i]; }
  // Returns the positions of the listed units that lie in `range`.
  Range within(Range range) const {
    return {std::lower_bound(units, units + size, range.begin) - units,
            std::lower_bound(units, units + size, range.end) - units};
  }
};

struct Node {
  Index layer;        // This is the next layer in which one of the node's samples has a live unit.
  Range samples;      // These are positions in `order`.
  Range activations;  // These are the activations of that layer.
  Range children;     // A leaf has none.
  Index state;        // This is the number of the state's table.
  Index tape_row;
  Index forks, bases;  // These count the ancestors with several children, and those with a base.

  Index base = -1;   // This is the table of the children's base.
  Range base_units;  // These are the units of the base's product.

  bool corrects = false;  // If it is set, the node corrects its parent's base.
  Range changed;          // The node differs from that base in these units.
  Index difference_row;

  bool is_leaf() const { return children.size() == 0; }
};

// Offsets in one walk's scratch memory, which starts with the states. A sheet has `width` rows.
struct ScratchLayout {
  Index spare, base_products, gradient, d, forks, base_gradients;
  Index layer_norm, norm_corrections, products, size;
};

class StackPlan : public StackShape, public Grid {
 public:
  StackPlan(const StackShape& shape, Grid grid, const float* masks, Pass pass, int max_threads);

  Pass pass;
  Index depth = 0;   // This counts the layers up to the last with a live unit.
  int threads;       // This many threads share one walk.
  int sure_threads;  // This many threads pay even if the cores are slow to exchange rows.
  Index work;        // This estimates the operations of one forward walk.
  int walkers = 1;   // This many threads take chunks of their own, and `threads` is then 1.
  Range roots;
  std::vector<Node> nodes;
  std::vector<Index> order;       // This lists the samples, with those of each node together.
  std::vector<Index> base_slots;  // These locate each activation in the base's product.

  UnitList live(const Node& node) const { return list(units_, node.activations); }
  UnitList base_units(const Node& node) const { return list(lists_, node.base_units); }
  UnitList changed(const Node& node) const { return list(lists_, node.changed); }
  UnitList all(Index n) const { return {counting_.data(), n}; }
  // Returns the offset of each unit's row in a state, or the offsets of rows that lie in order.
  const Index* table(Index at) const { return tables_.data() + at; }
  const Index* in_order() const { return tables_.data(); }

  // Where a sample's masks for a layer start.
  Index mask_offset(Index sample, Index layer) const {
    return (sample * layers + layer) * masks_in_layer();
  }
  Index masks_in_layer() const { return width * (row_masks ? rows : 1); }
  // A fused walk keeps each layer's transposed masks for its way back.
  bool keeps_row_masks() const { return row_masks && pass == Pass::kFused; }
  Index sample_of(const Node& node) const { return order[node.samples.begin]; }
  Index chunks() const { return batch ? ceil_div(rows, batch) : 0; }

  // These sizes count floats.
  Index sheet() const { return width * stride; }
  Index norm_correction_size() const { return sheet() + 2 * (stride + round_up(width, kRowGrain)); }
  // Returns the distance from an activation to its derivative, or zero if none is kept.
  Index to_derivative() const {
    return is_smooth() && pass != Pass::kForward ? tape_rows_ * stride : 0;
  }
  Index tape_rows_size() const { return tape_rows_ * stride + to_derivative(); }
  Index moments_size() const { return kMoments * static_cast<Index>(units_.size()); }
  Index tape_size() const { return walkers * tape_rows_size() + moments_size(); }
  ScratchLayout scratch(bool forward, bool backward) const;

 private:
  enum Kind : char { kDead, kOne, kOther };
  struct Free {
    Index state_row, tape_row, forks, bases;
  };

  static UnitList list(const std::vector<Index>& from, Range range) {
    return {from.data() + range.begin, range.size()};
  }
  const char* kinds(Index sample, Index layer) const {
    return kinds_.data() + (sample * depth + layer) * width;
  }
  void classify(const float* masks);
  void add_node(Range samples, Index first_layer);
  void add_children(Index parent);
  void choose_base(Index parent, Free& free);
  void grow(Index index, Free free);
  Index copy_table(Index from);

  std::vector<char> kinds_;   // This holds each mask's kind, by sample, layer and unit.
  std::vector<char> needed_;  // This marks the units that any sample of the newest node needs.
  std::vector<Index> depths_, units_, lists_, tables_, counting_;
  Index state_rows_ = 0, tape_rows_ = 0, forks_ = 0, bases_ = 0;
  bool merges_ = false;
};

// Returns the rows of a chunk, which are so few that a path's rows stay in the cache.
Index chunk_rows(Index rows, Index width, Index pixels, bool images);

// Adds one observation of a unit. Observations are averaged evenly until the momentum outweighs 1 /
// count.
inline void observe(const RunningStats& stats, Index i, double mean, double unbiased_variance) {
  const double rate = std::max<double>(kNormMomentum, 1.0 / ++stats.count[i]);
  stats.mean[i] = static_cast<float>((1 - rate) * stats.mean[i] + rate * mean);
  stats.var[i] = static_cast<float>((1 - rate) * stats.var[i] + rate * unbiased_variance);
}

}  // namespace fastsb
