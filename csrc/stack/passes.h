// The element-wise passes over a node's rows. A thread takes the units that it owns.
//
// With x the standardised activation, g a child's gradient and e = sum over the children of z g:
//   dz = sum_b g (gain x + shift),  dshift = sum_b e,  dgain = sum_b e x,
//   d = leaky' gain / std (e - mean_b e - x mean_b(e x)),
// where d is the gradient of the pre-activations. Fixed statistics drop the two means.
//
// Each pass applies the LeakyReLU as it reads. Any other activation is applied once, in place, and
// the passes then have a slope of one.
#pragma once

#include "stack/activation.h"
#include "stack/geometry.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

struct WalkArrays {
  const Layer* layers;
  const float* masks;
  float* grad_masks;  // null if not wanted
  float slope;
  float *tape, *moments, *scratch;
};

template <class Geometry>
struct Passes : WalkArrays {
  // Rows to take through one pass before the next: enough that their reductions overlap, and few
  // enough that they stay in cache.
  static constexpr Index kMostRowsAtOnce = 12;

  const StackPlan& plan;
  Geometry geometry;
  Range mine;
  Rows spare;  // by unit

  Index rows_at_once() const { return std::clamp<Index>(4096 / plan.stride, 1, kMostRowsAtOnce); }
  Rows rows_from(float* start) const { return {start, plan.stride}; }
  ListedRows state(Index table) const { return {scratch, plan.table(table)}; }
  Rows preactivations(const Node& node) const {
    return rows_from(tape + node.tape_row * plan.stride);
  }
  float* moments_of(const Node& node, Index i) const {
    return moments + kMoments * (node.activations.begin + i);
  }
  FASTSB_INLINE Affine affine(const Node& node, Index i, Index unit) const {
    const float* own = moments_of(node, i);
    const LayerArrays& values = layers[node.layer].values;
    return {own[kMean], own[kInverseStd], value_or(values.gain, unit, 1),
            value_or(values.shift, unit, 0)};
  }
  Index masks_at(const Node& node, const Node& child) const {
    return plan.mask_offset(plan.sample_of(child), node.layer);
  }

  void clear(Rows rows, Range which) const {
    if (which.size() > 0) std::fill_n(rows(which.begin), which.size() * plan.stride, 0.0f);
  }
  // target = a + factor b
  FASTSB_INLINE void combine(float* target, const float* a, float factor, const float* b) const {
    for (Index i = 0, end = plan.columns; i < end; i += kLanes) {
      store(target + i, fma(splat(factor), load(b + i), load(a + i)));
    }
  }
  void add(Rows total, Rows part) const {
    for (Index u = mine.begin; u < mine.end; ++u) combine(total(u), total(u), 1, part(u));
  }

  void load_row_masks(Index at) const { geometry.spread(masks + at, 1, mine, spare); }

  template <Activation Kind>
  void activate_in_place(const Node& node) const {
    const Range own = plan.live(node).within(mine);
    const Index apart = plan.to_derivative(), end = apart ? plan.stride : plan.columns;
    for (Index i = own.begin; i < own.end; ++i) {
      float* row = preactivations(node)(i);
      for (Index b = 0; b < end; b += kLanes) {
        const Activated a = activate(load(row + b), Kind, 1);
        store(row + apart + b, a.derivative);  // overwritten next, if none is kept
        store(row + b, a.value);
      }
    }
  }

  // Two passes, the second about the first's mean: E[x^2] - E[x]^2 would cancel.
  void measure(const Node& node, Range slots) const {
    const double share = 1.0 / plan.values();
    const float negative = slope;
    const Rows pre = preactivations(node);
    for (Index i = slots.begin; i < slots.end; ++i) {
      const TwoSums total =
          sum_vectors(geometry, [&, row = pre(i)](Index b, auto trim, Vec& s, Vec&) {
            s += trim(leaky(load(row + b), negative));
          });
      moments_of(node, i)[kMean] = static_cast<float>(total.first * share);
    }
    for (Index i = slots.begin; i < slots.end; ++i) {
      float* own = moments_of(node, i);
      const float centre = own[kMean];
      const TwoSums total =
          sum_vectors(geometry, [&, row = pre(i)](Index b, auto trim, Vec& s, Vec& squares) {
            const Vec d = trim(leaky(load(row + b), negative) - centre);
            s += d, squares = fma(d, d, squares);
          });
      const double offset = total.first * share;
      own[kMean] = static_cast<float>(centre + offset);
      own[kVariance] = static_cast<float>(std::max(total.second * share - offset * offset, 0.0));
    }
    // Apart, so that the roots do not wait in turn at the end of each long chain above.
    for (Index i = slots.begin; i < slots.end; ++i) {
      moments_of(node, i)[kInverseStd] = inverse_std(moments_of(node, i)[kVariance]);
    }
  }

  // Writes h + z y for the units whose rows in `table` are neither the node's nor in `shared`.
  // `at` is the offset of the masks, or negative for ones. The backward pass rebuilds the states in
  // this way too, which more than halves what is kept for it.
  void advance(const Node& node, Range slots, Index table, Index shared, Index at) const {
    const Index *before = plan.table(node.state), *after = plan.table(table);
    const Index* done = plan.table(shared);
    const UnitList live = plan.live(node);
    const float negative = slope, cutoff = plan.cutoff;
    const Rows pre = preactivations(node);
    for (Index i = slots.begin; i < slots.end; ++i) {
      const Index u = live[i];
      if (after[u] == before[u] || after[u] == done[u]) continue;
      const float *row = pre(i), *source = scratch + before[u];
      float* target = scratch + after[u];
      const Affine normalise = affine(node, i, u);
      const auto write = [&](auto mask) FASTSB_LAMBDA {
        geometry.for_vectors({0, plan.columns}, [&](Index b, auto trim) FASTSB_LAMBDA {
          const Vec y = normalise(leaky(load(row + b), negative));
          store(target + b, trim(fma(y, mask(b), load(source + b))));
        });
      };
      if (plan.row_masks) {
        write([=, z = spare(u)](Index b) { return apply_cutoff(load(z + b), cutoff); });
      } else {
        write([z = splat(at < 0 ? 1 : masks[at + u])](Index) { return z; });
      }
    }
  }

  // The sums of v and v x over a row; `also` sees each vector of v.
  template <class Also>
  FASTSB_INLINE TwoSums correlate(const float* v, const float* row, const Affine& unit,
                                  Also also) const {
    const float negative = slope;
    TwoSums total = sum_vectors(geometry, [&](Index b, auto trim, Vec& s, Vec& sx) {
      const Vec value = load(v + b);
      also(b, value);
      s += value, sx = fma(value, trim(leaky(load(row + b), negative) - unit.mean), sx);
    });
    total.second *= unit.inverse_std;
    return total;
  }

  bool wants_gradient(float z) const { return grad_masks && !(plan.saturated && z == 1); }
  static float mask_gradient(const Affine& unit, TwoSums total) {
    return static_cast<float>(unit.gain * total.second + unit.shift * total.first);
  }

  // Takes a child's g through its masks: writes dz, and adds z g to the rows e(slot).
  void through_masks(const Node& node, const Node& child, Rows g, Rows e) const {
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    const Index *before = plan.table(node.state), *after = plan.table(child.state);
    const Index at = masks_at(node, child);
    const float negative = slope, cutoff = plan.cutoff;
    const Rows pre = preactivations(node);
    if (plan.row_masks) load_row_masks(at);
    for (Index i = own.begin; i < own.end; ++i) {
      const Index u = live[i];
      if (before[u] == after[u]) continue;
      const Affine unit = affine(node, i, u);
      const float *upstream = g(u), *row = pre(i);
      float* total = e(i);
      if (plan.row_masks) {
        float* mask = spare(u);  // its gradient takes its place
        geometry.for_vectors({0, plan.columns}, [&](Index b, auto trim) {
          const Vec z = load(mask + b), v = load(upstream + b);
          const Vec y = unit(leaky(load(row + b), negative));
          store(mask + b, trim(abs(z) <= cutoff ? Vec{} : v * y));
          store(total + b, trim(fma(apply_cutoff(z, cutoff), v, load(total + b))));
        });
      } else if (const float z = masks[at + u]; wants_gradient(z)) {
        const auto add = [=](Index b, Vec v) {
          store(total + b, fma(splat(z), v, load(total + b)));
        };
        grad_masks[at + u] = mask_gradient(unit, correlate(upstream, row, unit, add));
      } else {
        combine(total, total, z, upstream);
      }
    }
    if (!plan.row_masks || !grad_masks) return;
    for (Index u = mine.begin; u < mine.end; ++u) {
      if (before[u] == after[u]) clear(spare, {u, u + 1});
    }
    geometry.pool(grad_masks + at, 1, mine, spare);
  }

  // Writes the rows d(slot), given e as z times the rows v(slot). `at` is the offset of those z,
  // whose gradients are then written too, or negative where v is e itself.
  template <class V>
  void differentiate(const Node& node, Index at, V v, Rows d) const {
    const Layer& layer = layers[node.layer];
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    const double share = layer.batch_stats ? 1.0 / plan.values() : 0;
    const bool needs_sums =
        layer.batch_stats || layer.grads.gain || layer.grads.shift || (at >= 0 && grad_masks);
    const float negative = slope;
    const Rows pre = preactivations(node);
    const Index apart = plan.to_derivative();
    for (Index begin = own.begin, step = rows_at_once(); begin < own.end; begin += step) {
      const Index end = std::min(begin + step, own.end);
      TwoSums totals[kMostRowsAtOnce];
      for (Index i = begin; needs_sums && i < end; ++i) {
        totals[i - begin] = correlate(v(i), pre(i), affine(node, i, live[i]), [](Index, Vec) {});
      }
      for (Index i = begin; i < end; ++i) {
        const Index u = live[i];
        const Affine unit = affine(node, i, u);
        const bool alive = at < 0 || is_live(masks[at + u], plan.cutoff);
        const float z = at < 0 ? 1 : alive ? masks[at + u] : 0;
        if (at >= 0 && alive && wants_gradient(z)) {
          grad_masks[at + u] = mask_gradient(unit, totals[i - begin]);
        }
        const double sum_e = z * totals[i - begin].first, sum_ex = z * totals[i - begin].second;
        const float mean_e = sum_e * share, tilt = -sum_ex * share * unit.inverse_std;
        const float scale = unit.gain * unit.inverse_std;
        const float *row = pre(i), *source = v(i);
        float* target = d(i);
        const TwoSums bias = sum_vectors(geometry, [&](Index b, auto trim, Vec& s, Vec&) {
          const Vec x = load(row + b), centred = leaky(x, negative) - unit.mean;
          const Vec da = fma(centred, splat(tilt), load(source + b) * z - mean_e) * scale;
          const Vec value = trim(apart      ? da * load(row + apart + b)
                                 : x > 0.0f ? da
                                            : da * negative);
          store(target + b, value);
          s += value;
        });
        if (layer.grads.shift) layer.grads.shift[u] += static_cast<float>(sum_e);
        if (layer.grads.gain) layer.grads.gain[u] += static_cast<float>(sum_ex);
        if (layer.grads.bias) layer.grads.bias[u] += static_cast<float>(bias.first);
      }
    }
  }
};

}  // namespace fastsb::FASTSB_ISA
