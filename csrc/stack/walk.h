// The depth-first walk of a plan's tree: forward on the way down, and backward on the way up.
//
// A thread owns a run of units: their rows of every state and gradient, their entries of the small
// gradients, and their part of dW. Threads meet before a product, which reads all rows, and
// between siblings, whose rows take each other's places. Every sum has one owner and a fixed order.
#pragma once

#include "stack/layer_norm.h"
#include "stack/passes.h"

namespace fastsb::FASTSB_ISA {

struct Directions {
  bool forward, backward;
  bool input_gradient;  // If it is set, the root's state needs a gradient.
};

template <class Geometry>
class Walk : public Passes<Geometry> {
  using Base = Passes<Geometry>;
  using Base::plan, Base::layers, Base::scratch, Base::spare, Base::rows_from;

 public:
  using Base::mine, Base::state;

  const Team team;

  Walk(const StackPlan& plan, const WalkArrays& arrays, Directions directions, Team team)
      : Base{arrays, plan, Geometry(plan), {}, {}},
        team(team),
        go_(directions),
        at_(plan.scratch(go_.forward, go_.backward)),
        products_{plan, team, scratch + at_.products},
        layer_norm_(plan, team, scratch + at_.layer_norm) {
    if (plan.is_smooth()) this->slope = 1;
    mine = products_.owned(plan.width), spare = sheet(at_.spare, 0);
  }

  Rows gradient() const { return sheet(at_.gradient, 0); }
  Rows spare_rows() const { return spare; }

  // The root's state must be in place. at_leaf(leaf, g) may read the leaf's state on the way
  // forward, and sets this thread's rows of g on the way back. `gradient` ends as the root's.
  template <class AtLeaf>
  void run(const Node& root, const AtLeaf& at_leaf) {
    visit(root, nullptr, gradient(), at_leaf);
  }

 private:
  Rows sheet(Index start, Index number) const {
    return rows_from(scratch + start + number * plan.sheet());
  }
  Rows base_product(const Node& node) const { return sheet(at_.base_products, node.bases); }
  // These return the sum of the correcting children's d, and what that adds to the gradient of the
  // base.
  Rows base_d(const Node& node) const { return sheet(at_.base_gradients, 2 * node.bases); }
  Rows base_g(const Node& node) const { return sheet(at_.base_gradients, 2 * node.bases + 1); }
  NormCorrection norm_correction(const Node& node) const {
    return {plan, scratch + at_.norm_corrections + node.bases * plan.norm_correction_size()};
  }

  WeightPart weights(Index k, UnitList units) const {
    return {layers[k].values.weight, layers[k].grads.weight, plan.width, units,
            plan.all(plan.width)};
  }
  WeightPart changed_weights(const Node& node) const {
    WeightPart part = weights(node.layer, plan.live(node));
    return part.inputs = plan.changed(node), part;
  }
  // Returns what a node's product reads. The whole team must call it, after a barrier.
  ListedRows inputs(const Node& node) const {
    if (plan.layer_norm) {
      layer_norm_.forward(state(node.state));
      team.barrier();
      return layer_norm_.output();
    }
    return state(node.state);
  }
  ListedRows differences(const Node& node) const {
    return {scratch + node.difference_row * plan.stride, plan.in_order()};
  }
  bool needs_state(const Node& node) const {
    return go_.forward || (!node.is_leaf() && (layers[node.layer].grads.weight || plan.layer_norm));
  }

  void multiply(const Node& node, const Node* parent) const {
    const Rows pre = this->preactivations(node);
    team.barrier();
    if (node.corrects) {
      const Addend base{nullptr, base_product(*parent), &plan.base_slots[node.activations.begin]};
      products_.multiply(changed_weights(node), differences(node), base, pre);
      if (plan.layer_norm) normalise_product(node, norm_correction(*parent));
    } else {
      const Addend bias{layers[node.layer].values.bias, {}, nullptr};
      products_.multiply(weights(node.layer, plan.live(node)), inputs(node), bias, pre);
    }
    if (plan.pass == Pass::kTaped || plan.layout == Layout::kPadded) clear_padding(node);
    if (plan.activation == Activation::kGelu) {
      this->template activate_in_place<Activation::kGelu>(node);
    } else if (plan.activation == Activation::kSilu) {
      this->template activate_in_place<Activation::kSilu>(node);
    }
  }

  // Turns the rows W h of a correcting child into its pre-activations.
  void normalise_product(const Node& node, const NormCorrection& kept) const {
    layer_norm_.measure(state(node.state), kept);
    team.barrier();
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    for (Index i = own.begin; i < own.end; ++i) {
      float *row = this->preactivations(node)(i), *centred = kept.centred_product(i);
      const Vec bias = splat(value_or(layers[node.layer].values.bias, live[i], 0));
      const Vec weight_sum = splat(kept.weight_sums[live[i]]);
      for (Index b = 0, end = plan.columns; b < end; b += kLanes) {
        const Vec v = fma(load(kept.mean + b), -weight_sum, load(row + b));
        store(centred + b, v), store(row + b, fma(v, load(kept.inverse_std + b), bias));
      }
    }
  }

  // Turns a correcting child's d into the gradient of W h, and gives g what passes through the
  // norm's statistics.
  void through_normalised_product(const Node& node, const NormCorrection& kept, Rows d,
                                  Rows g) const {
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    for (Index begin = own.begin; begin < own.end; begin += kLanes) {
      const Index count = std::min<Index>(kLanes, own.end - begin);
      const RowSums total = sum_rows(this->geometry, count, [&](Index j) FASTSB_LAMBDA {
        return [row = d(begin + j), r = kept.inverse_std, mean = kept.mean](Index b, auto, Vec& s,
                                                                            Vec&) FASTSB_LAMBDA {
          const Vec scaled = load(row + b) * load(r + b);
          store(row + b, scaled), s = fma(scaled, load(mean + b), s);
        };
      });
      for (Index j = 0; j < count; ++j) kept.gradient_offsets[live[begin + j]] += total.first[j];
    }
    team.barrier();
    layer_norm_.add_correction_terms(state(node.state), live, d, kept, g);
  }

  void start_norm_correction(const WeightPart& part, const NormCorrection& kept) const {
    const Range own = part.units.within(mine);
    for (Index i = own.begin; i < own.end; ++i) {
      const float* row = part.values + part.units[i] * plan.width;
      Vec total{};
      for (Index j = 0; j < plan.width; j += kLanes) total += load(row + j, plan.width - j);
      kept.weight_sums[part.units[i]] = sum(total), kept.gradient_offsets[part.units[i]] = 0;
    }
  }

  void finish_norm_correction(const WeightPart& part, const NormCorrection& kept) const {
    team.barrier();  // Other threads may still be adding to these rows of dW.
    const Range own = part.units.within(mine);
    for (Index i = own.begin; part.grads && i < own.end; ++i) {
      float* row = part.grads + part.units[i] * plan.width;
      const float offset = kept.gradient_offsets[part.units[i]];
      for (Index j = 0, end = plan.width; j < end; ++j) row[j] -= offset;
    }
  }

  // The tape is a tensor that others may compare or hash, so none of it is left undefined.
  void clear_padding(const Node& node) const {
    const Rows pre = this->preactivations(node);
    const Range own = plan.live(node).within(mine);
    for (Index i = own.begin; i < own.end; ++i) {
      for (Index b = 0; b < plan.body.begin; b += kLanes) store(pre(i) + b, Vec{});
      for (Index b = plan.body.end; b < plan.stride; b += kLanes) store(pre(i) + b, Vec{});
    }
  }

  // The first state that is built from a new product measures it too, while its rows are in cache.
  void build_state(const Node& node, Index table, Index shared, Index at, bool first) const {
    const bool measures = first && go_.forward && layers[node.layer].batch_stats;
    const Range own = plan.live(node).within(mine);
    const Index step = measures ? this->rows_at_once() : own.size();
    if (plan.row_masks) this->load_row_masks(node, at);
    for (Index i = own.begin; i < own.end; i += step) {
      const Range few{i, std::min(i + step, own.end)};
      if (measures) this->measure(node, few);
      this->advance(node, few, table, shared, at);
    }
  }

  void enter_base(const Node& node) const {
    const Index k = node.layer + 1;
    const UnitList units = plan.base_units(node);
    if (go_.forward || layers[k].grads.weight) build_state(node, node.base, node.state, -1, true);
    if (go_.forward) {
      const Addend bias{plan.layer_norm ? nullptr : layers[k].values.bias, {}, nullptr};
      team.barrier();
      products_.multiply(weights(k, units), state(node.base), bias, base_product(node));
      if (plan.layer_norm) start_norm_correction(weights(k, units), norm_correction(node));
    }
    if (go_.backward) this->clear(base_d(node), units.within(mine));
    if (go_.backward && plan.saturated) this->clear(base_g(node), mine);
  }

  void enter_child(const Node& node, const Node& child, bool first) const {
    if (!needs_state(child)) return;
    const bool based = node.base >= 0;
    build_state(node, child.state, based ? node.base : node.state, this->masks_at(node, child),
                first && !based);
    const UnitList changed = plan.changed(child);
    const Range own = changed.within(mine);
    for (Index j = own.begin; j < own.end; ++j) {
      this->combine(differences(child)(j), state(child.state)(changed[j]), -1,
                    state(node.base)(changed[j]));
    }
  }

  // A correcting child adds its d to the base's, whose products then serve all the siblings. It
  // needs its own W^T d only where its masks have gradients: if they are saturated, at the changed
  // units.
  void correct_backward(const Node& node, const Node& parent, Rows d, Rows g) const {
    if (plan.layer_norm) through_normalised_product(node, norm_correction(parent), d, g);
    const Range own = plan.live(node).within(mine);
    for (Index i = own.begin; i < own.end; ++i) {
      float* total = base_d(parent)(plan.base_slots[node.activations.begin + i]);
      this->combine(total, total, 1, d(i));
    }
    const WeightPart part = changed_weights(node);
    const Range changed = part.inputs.within(mine);
    for (Index j = changed.begin; plan.saturated && j < changed.end; ++j) {
      this->clear(spare, {part.inputs[j], part.inputs[j] + 1});
    }
    team.barrier();
    products_.add_weight_gradient(part, d, differences(node));
    if (!plan.saturated) {
      return products_.add_input_gradient(weights(node.layer, plan.live(node)), d, g);
    }
    products_.add_input_gradient(part, d, spare);
    for (Index j = changed.begin; j < changed.end; ++j) {
      const Index u = part.inputs[j];
      this->combine(g(u), g(u), 1, spare(u));
      // This keeps it from counting twice.
      this->combine(base_g(parent)(u), base_g(parent)(u), -1, spare(u));
    }
  }

  void leave_base(const Node& node, Rows g, Rows e) const {
    const WeightPart part = weights(node.layer + 1, plan.base_units(node));
    if (plan.layer_norm) finish_norm_correction(part, norm_correction(node));
    team.barrier();
    products_.add_weight_gradient(part, base_d(node), state(node.base));
    if (!plan.saturated) return;
    products_.add_input_gradient(part, base_d(node), base_g(node));
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    for (Index i = own.begin; i < own.end; ++i) {
      if (plan.table(node.base)[live[i]] == plan.table(node.state)[live[i]]) continue;
      this->combine(e(i), e(i), 1, base_g(node)(live[i]));
    }
    this->add(g, base_g(node));
  }

  // `e` holds the sum over the children, unless there is only one.
  void leave(const Node& node, const Node* parent, Rows g, Rows e) {
    const Rows d = sheet(at_.d, turn_ ^= team.size > 1);  // Other threads may still read the last.
    const UnitList live = plan.live(node);
    const Node& child = plan.nodes[node.children.begin];
    if (node.children.size() > 1) {
      this->differentiate(node, -1, e, d);
    } else if (plan.row_masks) {
      this->clear(d, live.within(mine));
      this->through_masks(node, child, g, d);
      this->differentiate(node, -1, d, d);
    } else {
      this->differentiate(
          node, this->masks_at(node, child), [=](Index i) { return g(live[i]); }, d);
    }
    if (node.corrects) return correct_backward(node, *parent, d, g);
    team.barrier();
    const WeightPart part = weights(node.layer, live);
    products_.add_weight_gradient(part, d, inputs(node));
    if (!parent && !go_.input_gradient) return;
    if (plan.layer_norm) return through_layer_norm(part, d, g);
    products_.add_input_gradient(part, d, g);
  }

  void through_layer_norm(const WeightPart& part, Rows d, Rows g) const {
    this->clear(layer_norm_.output_gradient(), mine);
    team.barrier();
    products_.add_input_gradient(part, d, layer_norm_.output_gradient());
    team.barrier();
    layer_norm_.backward(g);
    team.barrier();
  }

  template <class AtLeaf>
  void visit(const Node& node, const Node* parent, Rows g, const AtLeaf& at_leaf) {
    if (node.is_leaf()) return at_leaf(node, g);
    if (go_.forward) multiply(node, parent);
    const bool sums = go_.backward && node.children.size() > 1;
    const Rows e = sums ? sheet(at_.forks, 2 * node.forks) : g;
    const Rows sibling_g = sums ? sheet(at_.forks, 2 * node.forks + 1) : g;
    if (sums) this->clear(e, plan.live(node).within(mine));
    if (node.base >= 0) enter_base(node);
    for (Index c = node.children.begin; c < node.children.end; ++c) {
      const bool first = c == node.children.begin;
      if (!first) team.barrier();
      enter_child(node, plan.nodes[c], first);
      visit(plan.nodes[c], &node, first ? g : sibling_g, at_leaf);
      if (sums) this->through_masks(node, plan.nodes[c], first ? g : sibling_g, e);
      if (sums && !first) this->add(g, sibling_g);
    }
    if (!go_.backward) return;
    if (node.base >= 0) leave_base(node, g, e);
    leave(node, parent, g, e);
  }

  const Directions go_;
  const ScratchLayout at_;
  const Products products_;
  const LayerNorm layer_norm_;
  Index turn_ = 0;
};

}  // namespace fastsb::FASTSB_ISA
