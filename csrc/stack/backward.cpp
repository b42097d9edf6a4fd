// The backward pass. A thread owns a run of units in every sample and layer: their rows of the
// gradient g of the state, their entries of the small gradients, and those columns of dW. Only the
// pre-activation gradients d are shared, in two alternating buffers, so threads meet once a layer.
//
// With x the standardised activation and e = sum over the branch's samples of z g:
//   dz = sum_b g (gain x + shift),  dshift = sum_b e,  dgain = sum_b e x,
//   d = leaky' gain / std (e - mean_b e - x mean_b(e x)),  dW += d h^T,  g += W^T d.
// Fixed statistics drop the two means.
#include "entry_points.h"
#include "stack/merged.h"
#include "stack/states.h"

namespace fastsb::FASTSB_ISA {
namespace {

template <class Geometry>
struct Backward : States<Geometry> {
  using Base = States<Geometry>;
  using Base::plan, Base::geometry, Base::in, Base::tape, Base::affine, Base::row_mask;

  static constexpr bool kDense = std::is_same_v<Geometry, Dense>;

  bool batch_stats;
  const StackGrads& grads;
  Team team;
  Range mine;
  float *g_sheet, *d_now, *d_before;
  float *pooled_e, *pooled_g;  // for a shared input: sums over the samples, a row for each unit

  Rows rows_from(float* start) const { return {start, plan.stride}; }
  Rows g(Index sample) const { return rows_from(g_sheet + plan.in_sheet(sample, 0)); }

  // The sums of v and v x over a row; `also` sees each vector of v.
  template <class Also>
  FASTSB_INLINE TwoSums correlate(const float* v, Index activation, const Affine& unit,
                                  Also also) const {
    const float *row = tape + plan.preactivation(activation), slope = in.slope;
    TwoSums total = sum_vectors(geometry, [&](Index b, auto trim, Vec& s, Vec& sx) {
      const Vec value = load(v + b);
      also(b, value);
      s += value, sx = fma(value, trim(leaky(load(row + b), slope) - unit.mean), sx);
    });
    total.second *= unit.inverse_std;
    return total;
  }

  void set_mask_grad(Index at, const Affine& unit, TwoSums total) const {
    if (grads.masks) {
      grads.masks[at] = static_cast<float>(unit.gain * total.second + unit.shift * total.first);
    }
  }

  // Takes one sample's g through its masks: writes dz, and adds z g to the rows e(activation).
  template <class E>
  void through_masks(Index layer, Index sample, E e) const {
    const Range own = plan.within(plan.branch(layer, sample), mine);
    const float slope = in.slope, cutoff = plan.cutoff;
    const auto g_row = g(sample);
    if (plan.row_masks) this->load_row_masks(layer, sample, mine);
    for (Index i = own.begin; i < own.end; ++i) {
      const Index u = plan.units[i];
      if (!plan.updates(layer, sample, u)) continue;
      const Affine unit = affine(layer, i);
      const float *upstream = g_row(u), *row = tape + plan.preactivation(i);
      float* total = e(i);
      if (plan.row_masks) {
        float* mask = row_mask(sample, u);  // its gradient takes its place
        geometry.for_vectors({0, plan.columns}, [&](Index b, auto trim) {
          const Vec z = load(mask + b), v = load(upstream + b);
          store(mask + b, trim(abs(z) <= cutoff ? Vec{} : v * unit(leaky(load(row + b), slope))));
          store(total + b, trim(fma(apply_cutoff(z, cutoff), v, load(total + b))));
        });
      } else {
        const Index at = plan.mask_offset(sample, layer) + u;
        const Vec z = splat(in.masks[at]);
        const auto add = [=](Index b, Vec v) { store(total + b, fma(z, v, load(total + b))); };
        set_mask_grad(at, unit, correlate(upstream, i, unit, add));
      }
    }
    if (!plan.row_masks || !grads.masks) return;
    for (Index u = mine.begin; u < mine.end; ++u) {
      if (!plan.updates(layer, sample, u)) std::fill_n(row_mask(sample, u), plan.columns, 0.0f);
    }
    geometry.write_mask_grads(grads.masks + plan.mask_offset(sample, layer), mine,
                              rows_from(row_mask(sample, 0)));
  }

  // Writes the rows d(activation), given e as z times the rows v(activation). `masks` is the offset
  // of those z, whose gradients are then written too, or negative where v is e itself.
  template <class V, class D>
  void differentiate(Index layer, Range own, Index masks, V v, D d) const {
    const double share = batch_stats ? 1.0 / plan.values() : 0;
    const float slope = in.slope;
    for (Index begin = own.begin, step = rows_at_once(plan); begin < own.end; begin += step) {
      const Index end = std::min(begin + step, own.end);
      TwoSums totals[kMostRowsAtOnce];
      for (Index i = begin; i < end; ++i) {
        totals[i - begin] = correlate(v(i), i, affine(layer, i), [](Index, Vec) {});
      }
      for (Index i = begin; i < end; ++i) {
        const Index u = plan.units[i], parameter = layer * plan.width + u;
        const Affine unit = affine(layer, i);
        const float z = masks < 0 ? 1 : in.masks[masks + u];
        if (masks >= 0) set_mask_grad(masks + u, unit, totals[i - begin]);
        const double sum_e = z * totals[i - begin].first, sum_ex = z * totals[i - begin].second;
        const float mean_e = sum_e * share, tilt = -sum_ex * share * unit.inverse_std;
        const float scale = unit.gain * unit.inverse_std;
        const float *row = tape + plan.preactivation(i), *source = v(i);
        float* target = d(i);
        const TwoSums bias = sum_vectors(geometry, [&](Index b, auto trim, Vec& s, Vec&) {
          const Vec pre = load(row + b), centred = leaky(pre, slope) - unit.mean;
          const Vec da = fma(centred, splat(tilt), load(source + b) * z - mean_e) * scale;
          const Vec value = trim(pre > 0.0f ? da : da * slope);
          store(target + b, value);
          s += value;
        });
        if (grads.shift) grads.shift[parameter] += static_cast<float>(sum_e);
        if (grads.gain) grads.gain[parameter] += static_cast<float>(sum_ex);
        if (grads.bias) grads.bias[parameter] += static_cast<float>(bias.first);
      }
    }
  }

  // dW += d h^T and g += W^T d. Row i of d belongs to units[i], and `body` holds n columns.
  template <class D, class H>
  void products(Index layer, const Index* units, Range live, Range body, Index n, D d, H h,
                Rows g_row) const {
    if (live.size() == 0) return;
    const Index fan_in = plan.fan_in();
    if (grads.weight) {
      float* dw = grads.weight + layer * plan.width * fan_in;
      const auto dw_row = [=](Index i) { return dw + units[i] * fan_in; };
      if (kDense && live.size() >= kTransposeFrom) {
        if constexpr (kDense) transposed_product(live, mine, n, d, h, dw_row);
      } else {
        geometry.template with_taps<1>(
            [&](auto taps) { add_dots(live, mine, body, taps, d, h, dw_row); });
      }
    }
    if (layer == 0 && !grads.h) return;
    const float* weight = in.weight + layer * plan.width * fan_in;
    if constexpr (kDense) {
      if (plan.width > kPackFrom) {
        return packed_product(
            mine, body, live, [=](Index i) { return weight + units[i] * fan_in; }, d, g_row);
      }
    }
    const auto add = [=, trim = geometry.trim_product()](Index j) {
      return [=, row = g_row(j)](Index b, Vec v) { store(row + b, load(row + b) + trim(b, v)); };
    };
    geometry.template with_taps<-1>([&](auto taps) {
      product(
          mine, body, live, taps, [=](Index j) { return weight + j * taps.size(); },
          [=](Index i) { return units[i] * fan_in; }, d, add);
    });
  }

  void branch_products(Index layer, const Branch& branch, Rows d, Rows g_row) const {
    products(layer, plan.units.data(), branch.activations, plan.body, plan.batch, d,
             this->row_of(layer, branch.samples.begin), g_row);
  }

  void merged_products(Index layer, Range samples, Rows d) const {
    const std::vector<Index>& units = plan.merged_units(layer, samples.begin);
    const Merged h(plan, this->rows, Merged::kState, samples);
    const Merged all_d(plan, this->rows, Merged::kActivation, samples);
    const Merged all_g(plan, this->rows, Merged::kGradient, samples);
    if (grads.weight) h.gather(this->rows, layer, mine);
    all_d.clear(mine), all_g.clear(mine);
    for (Index s = samples.begin; s < samples.end; ++s) {
      const Range own = plan.within(plan.branch(layer, s), mine);
      for (Index i = own.begin; i < own.end; ++i) all_d.put(s, plan.units[i], d(i));
    }
    team.barrier();
    products(
        layer, units.data(), {0, static_cast<Index>(units.size())}, h.body(), h.columns(),
        [row = all_d.row, unit = units.data()](Index i) { return row(unit[i]); }, h.row, all_g.row);
    for (Index s = samples.begin; s < samples.end; ++s) {
      const Rows g_row = g(s);
      for (Index u = mine.begin; u < mine.end; ++u) {
        all_g.get(s, u, [row = g_row(u)](Index b, Vec v) { store(row + b, load(row + b) + v); });
      }
    }
    team.barrier();  // all_d has no second buffer
  }

  // The rows of d for these activations, in the buffer that no thread is still reading.
  Rows next_d(Range live) {
    std::swap(d_now, d_before);
    return {d_now, plan.stride, live.begin};
  }

  auto by_unit(Rows rows) const {
    return [rows, units = plan.units.data()](Index i) { return rows(units[i]); };
  }

  void run_layer(Index layer, Range samples) {
    const Range live = plan.activations(layer, samples);
    if (live.size() == 0) return;
    const auto d = next_d(live);
    for (Index s = samples.begin; s < samples.end; ++s) {
      const Range own = plan.within(plan.branch(layer, s), mine);
      if (plan.row_masks) {
        std::fill_n(d(own.begin), own.size() * plan.stride, 0.0f);
        through_masks(layer, s, d);
        differentiate(layer, own, -1, d, d);
      } else {
        differentiate(layer, own, plan.mask_offset(s, layer), by_unit(g(s)), d);
      }
    }
    if constexpr (kDense) {
      if (!plan.merged_units(layer, samples.begin).empty())
        return merged_products(layer, samples, d);
    }
    team.barrier();
    for (Index s = samples.begin; s < samples.end; ++s) {
      branch_products(layer, plan.branch(layer, s), d, g(s));
    }
  }

  // Adds a sample's part to the sums that the pooled first layer and the shared input receive.
  void pool(Index sample) const {
    if (plan.depth > 0) through_masks(0, sample, by_unit(rows_from(pooled_e)));
    const auto g_row = g(sample), total_row = rows_from(pooled_g);
    for (Index u = mine.begin; grads.h && u < mine.end; ++u) {
      float *total = total_row(u), *part = g_row(u);
      for (Index b = 0, end = plan.columns; b < end; b += kLanes) {
        store(total + b, sample == 0 ? load(part + b) : load(total + b) + load(part + b));
      }
    }
  }

  void run_pooled_layer() {
    const Branch& branch = plan.branch(0, 0);
    const auto d = next_d(branch.activations);
    differentiate(0, plan.within(branch, mine), -1, by_unit(rows_from(pooled_e)), d);
    team.barrier();
    branch_products(0, branch, d, rows_from(pooled_g));
  }

  // The states that enter each of a sample's live layers, which dW needs.
  void rebuild_states(Index sample) const {
    if (!plan.shared_input || sample == 0) this->load_input(sample, geometry.of_units(mine));
    Index last = plan.depth - 1;
    while (last > 0 && plan.branch(last, sample).activations.size() == 0) --last;
    for (Index layer = 0; layer < last; ++layer) {
      if (plan.row_masks) this->load_row_masks(layer, sample, mine);
      this->advance(layer, sample, plan.within(plan.branch(layer, sample), mine));
    }
  }

  void run(const float* grad_out) {
    const Index size = plan.values() * plan.width;
    const auto part = geometry.of_units(mine);
    if (grads.weight) {
      const Index layers = grads.weight_is_clear ? plan.depth : plan.layers;
      const Range share = team.share(layers * plan.width * plan.fan_in());
      std::fill_n(grads.weight + share.begin, share.size(), 0.0f);
    }
    if (plan.shared_input) {
      std::fill_n(rows_from(pooled_e)(mine.begin), mine.size() * plan.stride, 0.0f);
    }
    for (Index first = 0; first < plan.samples; first += plan.group) {
      const Range samples = plan.group_from(first);
      if (first > 0) team.barrier();  // state rows change hands between groups
      for (Index s = samples.begin; s < samples.end; ++s) {
        if (grads.weight) rebuild_states(s);
        geometry.read(grad_out + s * size, grads.out_is_channels_last, part, g(s));
      }
      for (Index layer = plan.depth - 1; layer >= 0 && !plan.pooled(layer); --layer) {
        run_layer(layer, samples);
      }
      for (Index s = samples.begin; s < samples.end; ++s) {
        if (plan.shared_input) {
          pool(s);
        } else if (grads.h) {
          geometry.write(grads.h + s * size, in.channels_last, part, g(s));
        }
      }
    }
    if (!plan.shared_input) return;
    if (plan.depth > 0) run_pooled_layer();
    if (grads.h) geometry.write(grads.h, in.channels_last, part, rows_from(pooled_g));
  }
};

template <class Geometry>
void backward(const StackPlan& plan, const StackInputs& in, bool batch_stats, const float* grad_out,
              const float* tape, const StackGrads& grads, float* scratch) {
  float *g = scratch + plan.forward_scratch(), *d = g + plan.sheet();
  float* pooled = d + 2 * plan.step_size();
  parallel(plan.threads, [&](Team team) {
    Backward<Geometry> pass{{plan, in, tape, scratch},
                            batch_stats,
                            grads,
                            team,
                            team.share(plan.width, kDotColumns),
                            g,
                            d,
                            d + plan.step_size(),
                            pooled,
                            plan.shared_input ? pooled + plan.width * plan.stride : nullptr};
    pass.run(grad_out);
  });
}

}  // namespace

void stack_backward(const StackPlan& plan, const StackInputs& in, bool batch_stats,
                    const float* grad_out, const float* tape, const StackGrads& grads,
                    float* scratch) {
  for (float* grad : {grads.bias, grads.gain, grads.shift}) {
    if (grad) std::fill_n(grad, plan.layers * plan.width, 0.0f);
  }
  if (grads.masks) std::fill_n(grads.masks, plan.mask_offset(plan.samples, 0), 0.0f);
  (plan.images ? backward<Images> : backward<Dense>)(plan, in, batch_stats, grad_out, tape, grads,
                                                     scratch);
}

}  // namespace fastsb::FASTSB_ISA
