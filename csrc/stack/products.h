// The three products of a layer, over some of its units and some of its inputs. Every thread of the
// team makes each call, after a barrier, and afterwards finds its own units' rows complete.
#pragma once

#include "simd/vec.h"
#include "stack/plan.h"

namespace fastsb::FASTSB_ISA {

// Each thread's run of units starts at a multiple of this.
constexpr Index kUnitGrain = 4;

// Addresses evenly spaced rows.
struct Rows {
  float* start;
  Index stride;
  FASTSB_INLINE float* operator()(Index i) const { return start + i * stride; }
};

// Rows that a table points at.
struct ListedRows {
  float* start;
  const Index* offsets;
  FASTSB_INLINE float* operator()(Index i) const { return start + offsets[i]; }
};

// Describes the part W[units, inputs] of a weight with `fan_in` inputs.
struct WeightPart {
  const float* values;
  float* grads;
  Index fan_in;
  UnitList units, inputs;

  bool has_every_input() const { return inputs.size == fan_in; }
};

// What a product is added to: row slots[i] of `rows` if there are slots, or else the unit's bias.
struct Addend {
  const float* bias;
  Rows rows;
  const Index* slots;
};

struct Products {
  const StackPlan& plan;
  Team team;
  float* scratch;

  // Returns the units, out of n, whose rows this thread writes.
  Range owned(Index n) const { return team.share(n, kUnitGrain); }

  // Sets out(i) = addend + sum over j of W[units[i], inputs[j]] h(j).
  void multiply(const WeightPart& w, ListedRows h, const Addend& addend, Rows out) const;
  // Computes g(inputs[j]) += sum over i of W[units[i], inputs[j]]^T d(i).
  void add_input_gradient(const WeightPart& w, Rows d, Rows g) const;
  // Computes dW[units[i], inputs[j]] += d(i) h(j)^T.
  void add_weight_gradient(const WeightPart& w, Rows d, ListedRows h) const;
};

// These are the same three products, for interleaved images.
void winograd_multiply(const Products&, const WeightPart&, ListedRows h, const Addend&, Rows out);
void winograd_input_gradient(const Products&, const WeightPart&, Rows d, Rows g);
void winograd_weight_gradient(const Products&, const WeightPart&, Rows d, ListedRows h);

}  // namespace fastsb::FASTSB_ISA
