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
  float* grad_masks;  // This is null if the masks' gradient is not wanted.
  float slope;
  float *tape, *moments, *scratch;
};

// Calls body(slots, count) for groups of at most kLanes of the slots that are `chosen`. The choice
// follows the random masks, so a branch on it would often be mispredicted.
template <class Chosen, class Body>
FASTSB_INLINE void for_chosen(Range range, Chosen chosen, Body body) {
  Index slots[kLanes];
  for (Index i = range.begin; i < range.end;) {
    Index count = 0;
    for (; i < range.end && count < kLanes; ++i) slots[count] = i, count += chosen(i);
    if (count) body(slots, count);
  }
}

template <class Geometry>
struct Passes : WalkArrays {
  const StackPlan& plan;
  Geometry geometry;
  Range mine;
  Rows spare;  // These rows are indexed by unit.

  // Rows go through one pass before the next in groups: a vector of them, if they stay in cache.
  Index rows_at_once() const { return std::clamp<Index>(4096 / plan.stride, 1, kLanes); }
  Rows rows_from(float* start) const { return {start, plan.stride}; }
  ListedRows state(Index table) const { return {scratch, plan.table(table)}; }
  Rows preactivations(const Node& node) const {
    return rows_from(tape + node.tape_row * plan.stride);
  }
  float* moments_of(const Node& node, Index i) const {
    return moments + kMoments * (node.activations.begin + i);
  }
  // Returns the function from a node's slot to its unit's `Affine`.
  FASTSB_INLINE auto affines(const Node& node) const {
    const LayerArrays& values = layers[node.layer].values;
    return [first = moments_of(node, 0), live = plan.live(node), gain = values.gain,
            shift = values.shift](Index i) FASTSB_LAMBDA {
      return Affine{first[kMoments * i + kMean], first[kMoments * i + kInverseStd],
                    value_or(gain, live[i], 1), value_or(shift, live[i], 0)};
    };
  }
  Index masks_at(const Node& node, const Node& child) const {
    return plan.mask_offset(plan.sample_of(child), node.layer);
  }

  void clear(Rows rows, Range which) const {
    if (which.size() > 0) std::fill_n(rows(which.begin), which.size() * plan.stride, 0.0f);
  }
  // Sets target = a + factor b.
  FASTSB_INLINE void combine(float* target, const float* a, float factor, const float* b) const {
    for (Index i = 0, end = plan.columns; i < end; i += kLanes) {
      store(target + i, fma(splat(factor), load(b + i), load(a + i)));
    }
  }
  void add(Rows total, Rows part) const {
    for (Index u = mine.begin; u < mine.end; ++u) combine(total(u), total(u), 1, part(u));
  }

  // These rows hold the masks of the node's layer, by unit.
  Rows mask_rows(const Node& node) const {
    return rows_from(spare(plan.keeps_row_masks() ? node.layer * plan.width : 0));
  }
  void load_row_masks(const Node& node, Index at) const {
    geometry.spread(masks + at, 1, mine, mask_rows(node));
  }

  template <Activation Kind>
  void activate_in_place(const Node& node) const {
    const Range own = plan.live(node).within(mine);
    const Index apart = plan.to_derivative(), end = apart ? plan.stride : plan.columns;
    for (Index i = own.begin; i < own.end; ++i) {
      float* row = preactivations(node)(i);
      for (Index b = 0; b < end; b += kLanes) {
        const Activated a = activate(load(row + b), Kind, 1);
        // If no derivative is kept, the next store overwrites this.
        store(row + apart + b, a.derivative);
        store(row + b, a.value);
      }
    }
  }

  // E[x^2] - E[x]^2 would cancel, so the sums are taken about the mean of a row's first vector. If
  // that turns out to be over a standard deviation from the row's mean, they are taken again.
  void measure(const Node& node, Range slots) const {
    const float count = plan.values(), negative = slope;
    const Rows pre = rows_from(preactivations(node)(slots.begin));
    Vec firsts[kLanes];
    for (Index j = 0; j < kLanes; ++j) {
      geometry.for_vectors(
          {plan.body.begin, plan.body.begin + kLanes}, [&](Index b, auto trim) FASTSB_LAMBDA {
            firsts[j] = trim(leaky(load(pre(std::min(j, slots.size() - 1)) + b), negative));
          });
    }
    Vec centre = lane_sums(firsts) / std::min<float>(count, kLanes), offset, variance;
    for (bool again = false;; again = true) {
      const RowSums total = sum_rows(geometry, slots.size(), [&](Index j) FASTSB_LAMBDA {
        return [negative, row = pre(j), about = centre[j]](Index b, auto trim, Vec& s, Vec& squares)
                   FASTSB_LAMBDA {
                     const Vec d = trim(leaky(load(row + b), negative) - about);
                     s += d, squares = fma(d, d, squares);
                   };
      });
      offset = total.first / count, variance = fma(-offset, offset, total.second / count);
      const Ints far = offset * offset > variance;
      if (again || !any(far)) break;
      centre = far ? centre + offset : centre;
    }
    variance = variance < 0.0f ? Vec{} : variance;
    const Vec mean = centre + offset, inverse = 1.0f / sqrt(variance + kNormEpsilon);
    float* target = moments_of(node, slots.begin);
    for (Index j = 0; j < slots.size(); ++j, target += kMoments) {
      target[kMean] = mean[j], target[kVariance] = variance[j], target[kInverseStd] = inverse[j];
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
    const auto affine = affines(node);
    const auto is_new = [=](Index i) {
      return (after[live[i]] != before[live[i]]) & (after[live[i]] != done[live[i]]);
    };
    const auto write = [&](auto mask_of) FASTSB_LAMBDA {
      for_chosen(slots, is_new, [&](const Index* chosen, Index count) FASTSB_LAMBDA {
        for (Index j = 0; j < count; ++j) {
          const Index i = chosen[j], u = live[i];
          const float *row = pre(i), *source = scratch + before[u];
          float* target = scratch + after[u];
          const Affine normalise = affine(i);
          const auto mask = mask_of(u);
          geometry.for_vectors({0, plan.columns}, [&](Index b, auto trim) FASTSB_LAMBDA {
            const Vec y = normalise(leaky(load(row + b), negative));
            store(target + b, trim(fma(y, mask(b), load(source + b))));
          });
        }
      });
    };
    if (plan.row_masks) {
      write([&](Index u) {
        return
            [cutoff, z = mask_rows(node)(u)](Index b) { return apply_cutoff(load(z + b), cutoff); };
      });
    } else {
      write([&](Index u) { return [z = splat(at < 0 ? 1 : masks[at + u])](Index) { return z; }; });
    }
  }

  // Returns a body for `sum_rows` that sums v and v (a - mean), where a is the activation of `row`.
  // `also` sees each vector of v.
  template <class Also>
  FASTSB_INLINE auto correlation(const float* v, const float* row, float mean, Also also) const {
    return [=, negative = slope](Index b, auto trim, Vec& s, Vec& sx) FASTSB_LAMBDA {
      const Vec value = load(v + b);
      also(b, value);
      s += value, sx = fma(value, trim(leaky(load(row + b), negative) - mean), sx);
    };
  }

  bool wants_gradient(float z) const {
    return (grad_masks != nullptr) & !(plan.saturated & (z == 1));
  }
  static float mask_gradient(const Affine& unit, float sum_v, float sum_centred) {
    return unit.gain * (sum_centred * unit.inverse_std) + unit.shift * sum_v;
  }

  // Takes a child's g through its masks: writes dz, and adds z g to the rows e(slot).
  void through_masks(const Node& node, const Node& child, Rows g, Rows e) const {
    if (plan.row_masks) return through_row_masks(node, child, g, e);
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    const Index *before = plan.table(node.state), *after = plan.table(child.state);
    const Index at = masks_at(node, child);
    const float* z = masks + at;
    const Rows pre = preactivations(node);
    const auto affine = affines(node);
    const auto live_units = [&](bool with_gradient) {
      return [=](Index i) {
        const Index u = live[i];
        return (before[u] != after[u]) & (wants_gradient(z[u]) == with_gradient);
      };
    };
    for_chosen(own, live_units(false), [&](const Index* chosen, Index count) {
      for (const Index* i = chosen; i < chosen + count; ++i) {
        combine(e(*i), e(*i), z[live[*i]], g(live[*i]));
      }
    });
    for_chosen(own, live_units(true), [&](const Index* chosen, Index count) {
      const RowSums total = sum_rows(geometry, count, [&](Index j) FASTSB_LAMBDA {
        const Index i = chosen[j];
        const auto add = [sum = e(i), mask = splat(z[live[i]])](Index b, Vec v)
                             FASTSB_LAMBDA { store(sum + b, fma(mask, v, load(sum + b))); };
        return correlation(g(live[i]), pre(i), affine(i).mean, add);
      });
      for (Index j = 0; j < count; ++j) {
        grad_masks[at + live[chosen[j]]] =
            mask_gradient(affine(chosen[j]), total.first[j], total.second[j]);
      }
    });
  }

  void through_row_masks(const Node& node, const Node& child, Rows g, Rows e) const {
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    const Index *before = plan.table(node.state), *after = plan.table(child.state);
    const Index at = masks_at(node, child);
    const float negative = slope, cutoff = plan.cutoff;
    const Rows pre = preactivations(node);
    const auto affine = affines(node);
    const bool with_gradient = grad_masks;
    const Rows z_rows = mask_rows(node);
    if (!plan.keeps_row_masks()) load_row_masks(node, at);
    for (Index i = own.begin; i < own.end; ++i) {
      const Index u = live[i];
      if (before[u] == after[u]) continue;
      const Affine unit = affine(i);
      const float *upstream = g(u), *row = pre(i);
      float *total = e(i), *mask = z_rows(u);  // The mask's gradient takes its place.
      geometry.for_vectors({0, plan.columns}, [&](Index b, auto trim) FASTSB_LAMBDA {
        const Vec z = load(mask + b), v = load(upstream + b);
        store(total + b, trim(fma(apply_cutoff(z, cutoff), v, load(total + b))));
        if (!with_gradient) return;
        const Vec y = unit(leaky(load(row + b), negative));
        store(mask + b, trim(abs(z) <= cutoff ? Vec{} : v * y));
      });
    }
    if (!with_gradient) return;
    for (Index u = mine.begin; u < mine.end; ++u) {
      if (before[u] == after[u]) clear(z_rows, {u, u + 1});
    }
    geometry.pool(grad_masks + at, 1, mine, z_rows);
  }

  // Writes the rows d(slot), given e as z times the rows v(slot). `at` is the offset of those z,
  // whose gradients are then written too, or negative where v is e itself.
  template <class V>
  void differentiate(const Node& node, Index at, V v, Rows d) const {
    const Layer layer = layers[node.layer];
    const UnitList live = plan.live(node);
    const Range own = live.within(mine);
    const float share = layer.batch_stats ? 1.0 / plan.values() : 0, negative = slope;
    const bool needs_sums =
        layer.batch_stats || layer.grads.gain || layer.grads.shift || (at >= 0 && grad_masks);
    const Rows pre = preactivations(node);
    const auto affine = affines(node);
    const Index apart = plan.to_derivative();
    for (Index begin = own.begin, step = rows_at_once(); begin < own.end; begin += step) {
      const Index count = std::min(step, own.end - begin);
      RowSums total{};
      if (needs_sums) {
        total = sum_rows(geometry, count, [&](Index j) FASTSB_LAMBDA {
          return correlation(v(begin + j), pre(begin + j), affine(begin + j).mean,
                             [](Index, Vec) {});
        });
      }
      const auto write_rows = [&](auto times_derivative) FASTSB_LAMBDA {
        return sum_rows(
                   geometry, count,
                   [&](Index j) FASTSB_LAMBDA {
                     const Index i = begin + j, u = live[i];
                     const Affine unit = affine(i);
                     const float z = at < 0                                ? 1
                                     : is_live(masks[at + u], plan.cutoff) ? masks[at + u]
                                                                           : 0;
                     const float sum_e = z * total.first[j],
                                 sum_ex = z * total.second[j] * unit.inverse_std;
                     if (layer.grads.shift) layer.grads.shift[u] += sum_e;
                     if (layer.grads.gain) layer.grads.gain[u] += sum_ex;
                     const float mean_e = sum_e * share, tilt = -sum_ex * share * unit.inverse_std;
                     return [=, scale = unit.gain * unit.inverse_std, row = pre(i), source = v(i),
                             target = d(i)](Index b, auto trim, Vec& s, Vec&) FASTSB_LAMBDA {
                       const Vec x = load(row + b), centred = leaky(x, negative) - unit.mean;
                       const Vec da =
                           fma(centred, splat(tilt), load(source + b) * z - mean_e) * scale;
                       const Vec value = trim(times_derivative(da, x, row + b));
                       store(target + b, value);
                       s += value;
                     };
                   })
            .first;
      };
      const Vec bias =
          apart ? write_rows([=](Vec da, Vec, const float* x) { return da * load(x + apart); })
                : write_rows(
                      [=](Vec da, Vec x, const float*) { return x > 0.0f ? da : da * negative; });
      for (Index j = 0; layer.grads.bias && j < count; ++j) {
        layer.grads.bias[live[begin + j]] += bias[j];
      }
      for (Index j = 0; at >= 0 && grad_masks && j < count; ++j) {
        const Index i = at + live[begin + j];
        const float gradient = mask_gradient(affine(begin + j), total.first[j], total.second[j]);
        if (is_live(masks[i], plan.cutoff) & wants_gradient(masks[i])) grad_masks[i] = gradient;
      }
    }
  }
};

}  // namespace fastsb::FASTSB_ISA
