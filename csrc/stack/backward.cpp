// The backward pass. A thread owns a run of units in every sample and layer: their rows of the
// gradient g of the state, their entries of the small gradients, and those columns of dW. Only the
// pre-activation gradients d are shared, in two alternating sheets, so threads meet once a layer.
//
// With x the standardised activation and e = sum over the branch's samples of z g:
//   dz = sum_b g (gain x + shift),  dshift = sum_b e,  dgain = sum_b e x,
//   d = leaky' gain / std (e - mean_b e - x mean_b(e x)),  dW += d h^T,  g += W^T d.
// Fixed statistics drop the two means.
#include "entry_points.h"
#include "simd/gemm.h"
#include "stack/residual.h"

namespace fastsb::FASTSB_ISA {
namespace {

struct Backward {
  const StackPlan& plan;
  const StackInputs& in;
  bool batch_stats;
  const float* tape;
  const StackGrads& grads;
  States states;
  float* scratch;  // three sheets

  float* g(Index sample, Index unit) const {
    return scratch + (sample * plan.width + unit) * plan.stride;
  }
  // The layer's sheet of d, whose first row belongs to the layer's first activation.
  float* d_sheet(Index layer) const { return scratch + (1 + layer % 2) * plan.sheet(); }

  // Takes one sample's g through its mask: writes dz, and returns the sums of z g and z g x. With
  // Store it also writes z g to e, or adds it if this is not the `first` sample. A row of per-row
  // masks is replaced by its gradient.
  template <bool Store>
  FASTSB_INLINE TwoSums gather(Index layer, Index sample, Index activation, const Affine& affine,
                               bool first, float* e) const {
    const Index unit = plan.units[activation];
    const float *row = tape + plan.preactivation(activation), *upstream = g(sample, unit);
    const float slope = in.slope, cutoff = plan.cutoff;
    if (Store && plan.row_masks) {
      float* mask = states.row_mask(sample, unit);
      return sum_vectors(plan.columns, plan.batch, [&](Index b, auto trim, Vec& s, Vec& sx) {
        const Vec a = leaky(load(row + b), slope), z = load(mask + b), v = load(upstream + b);
        const Vec zg = trim(apply_cutoff(z, cutoff) * v);
        store(mask + b, abs(z) <= cutoff ? Vec{} : v * affine(a));
        store(e + b, first ? zg : zg + load(e + b));
        s += zg, sx = fma(zg, trim(affine.standardise(a)), sx);
      });
    }
    const Index at = plan.mask_offset(sample, layer) + unit;
    const float z = in.masks[at];
    TwoSums total = sum_vectors(plan.columns, plan.batch, [&](Index b, auto trim, Vec& s, Vec& sx) {
      const Vec v = load(upstream + b);
      if (Store) store(e + b, first ? v * z : fma(v, splat(z), load(e + b)));
      s += v, sx = fma(v, trim(leaky(load(row + b), slope) - affine.mean), sx);
    });
    total.second *= affine.inverse_std;
    if (grads.masks) {
      grads.masks[at] = static_cast<float>(affine.gain * total.second + affine.shift * total.first);
    }
    return {z * total.first, z * total.second};
  }

  // Writes d for at most kGroup activations. One pass goes over all their rows before the next, so
  // that their reductions overlap. Without Store, e is one sample's g times a scalar, and is not
  // kept.
  static constexpr Index kGroup = 8;
  template <bool Store>
  void differentiate(Index layer, const Branch& branch, Range group) const {
    const Index first_row = plan.activations(layer).begin, sample = branch.samples.begin;
    const auto d_row = [&](Index i) { return d_sheet(layer) + (i - first_row) * plan.stride; };
    TwoSums totals[kGroup];
    for (Index i = group.begin; i < group.end; ++i) {
      const Affine affine = states.affine(layer, i);
      TwoSums& total = totals[i - group.begin];
      bool first = true;
      for (Index s = sample; s < (Store ? branch.samples.end : sample + 1); ++s) {
        if (Store && !plan.updates(layer, s, plan.units[i])) continue;
        const TwoSums part = gather<Store>(layer, s, i, affine, first, d_row(i));
        total.first += part.first, total.second += part.second, first = false;
      }
      if (branch.samples.size() > 1) {
        // The mean of e as it was rounded: 1 / std would magnify any difference between the two.
        total.first =
            sum_vectors(plan.columns, plan.batch, [e = d_row(i)](Index b, auto, Vec& s, Vec&) {
              s += load(e + b);
            }).first;
      }
    }
    const double share = batch_stats ? 1.0 / plan.batch : 0;
    for (Index i = group.begin; i < group.end; ++i) {
      const Index unit = plan.units[i], parameter = layer * plan.width + unit;
      const Affine affine = states.affine(layer, i);
      const TwoSums& total = totals[i - group.begin];
      const float mean_e = total.first * share, tilt = -total.second * share * affine.inverse_std;
      const float scale = affine.gain * affine.inverse_std, slope = in.slope;
      const float z = Store ? 1 : in.masks[plan.mask_offset(sample, layer) + unit];
      float* d = d_row(i);
      const float *row = tape + plan.preactivation(i), *e = Store ? d : g(sample, unit);
      const TwoSums bias =
          sum_vectors(plan.columns, plan.batch, [&](Index b, auto trim, Vec& s, Vec&) {
            const Vec pre = load(row + b), centred = leaky(pre, slope) - affine.mean;
            const Vec da = fma(centred, splat(tilt), load(e + b) * z - mean_e) * scale;
            const Vec v = trim(pre > 0.0f ? da : da * slope);
            store(d + b, v);
            s += v;
          });
      if (grads.shift) grads.shift[parameter] += static_cast<float>(total.first);
      if (grads.gain) grads.gain[parameter] += static_cast<float>(total.second);
      if (grads.bias) grads.bias[parameter] += static_cast<float>(bias.first);
    }
  }

  void store_row_mask_grads(Index layer, Range mine) const {
    for (Index s = 0; s < plan.samples; ++s) {
      for (Index u = mine.begin; u < mine.end; ++u) {
        if (!plan.updates(layer, s, u)) std::fill_n(states.row_mask(s, u), plan.columns, 0.0f);
      }
      to_row_major(grads.masks + plan.mask_offset(s, layer), plan.batch, plan.width,
                   {0, plan.columns}, mine, [&](Index u) { return states.row_mask(s, u); });
    }
  }

  void elementwise(Index layer, Range mine) const {
    if (plan.row_masks) states.load_row_masks(layer, mine);
    for (Index n = 0; n < plan.branch_count(layer); ++n) {
      const Branch& branch = plan.branch(layer, n);
      const Range own = plan.within(branch, mine);
      for (Index i = own.begin; i < own.end; i += kGroup) {
        const Range group{i, std::min(i + kGroup, own.end)};
        plan.row_masks || branch.samples.size() > 1 ? differentiate<true>(layer, branch, group)
                                                    : differentiate<false>(layer, branch, group);
      }
    }
    if (plan.row_masks && grads.masks) store_row_mask_grads(layer, mine);
  }

  // The states that enter each layer, which dW needs.
  void rebuild_states(Range mine) const {
    for (Index s = 0; s < plan.inputs(); ++s) states.load_input(s, {0, plan.columns}, mine);
    for (Index layer = 0; layer + 1 < plan.depth; ++layer) {
      if (plan.row_masks) states.load_row_masks(layer, mine);
      for (Index n = 0; n < plan.branch_count(layer); ++n) {
        const Branch& branch = plan.branch(layer, n);
        for (Index s = branch.samples.begin; s < branch.samples.end; ++s) {
          states.advance(layer, s, plan.within(branch, mine));
        }
      }
    }
  }

  void products(Index layer, const Branch& branch, Range mine) const {
    const Index width = plan.width, stride = plan.stride, sample = branch.samples.begin;
    const Index* units = plan.units.data() + branch.activations.begin;
    const Range live{0, branch.activations.size()};
    if (live.size() == 0) return;
    const float* sheet =
        d_sheet(layer) + (branch.activations.begin - plan.activations(layer).begin) * stride;
    const auto d = [=](Index i) { return sheet + i * stride; };
    if (grads.weight) {
      add_dots(live, mine, plan.columns, d, states.row_of(layer, sample),
               [=, dw = grads.weight + layer * width * width](Index i) {
                 return dw + units[i] * width;
               });
    }
    if (layer == 0 && !grads.h) return;
    product(
        mine, plan.columns, live,
        [w = in.weight + layer * width * width](Index j) { return w + j; },
        [=](Index i) { return units[i] * width; }, d,
        [=, rows = g(sample, 0)](Index j) {
          return [row = rows + j * stride](Index b, Vec v) { store(row + b, load(row + b) + v); };
        });
  }

  // A shared input receives the sum of the samples' gradients, gathered in the first sample's rows.
  void merge_samples(Range mine) const {
    const Index columns = plan.columns;
    for (Index u = mine.begin; u < mine.end; ++u) {
      float* total = g(0, u);
      for (Index s = 1; s < plan.samples; ++s) {
        const float* part = g(s, u);
        for (Index b = 0; b < columns; b += kLanes) {
          store(total + b, load(total + b) + load(part + b));
        }
      }
    }
  }

  void run(Team team, const float* grad_out) const {
    const Index batch = plan.batch, width = plan.width, stride = plan.stride;
    const Range mine = team.share(width, kDotColumns), columns{0, plan.columns};
    const auto rows_of = [&](Index s) {
      return [=, rows = g(s, 0)](Index u) { return rows + u * stride; };
    };
    if (grads.weight) {
      const Range part =
          team.share((grads.weight_is_clear ? plan.depth : plan.layers) * width * width);
      std::fill_n(grads.weight + part.begin, part.size(), 0.0f);
      rebuild_states(mine);
    }
    for (Index s = 0; s < plan.samples; ++s) {
      to_unit_major(grad_out + s * batch * width, batch, width, columns, mine, rows_of(s));
    }
    const bool merge = plan.shared_input && grads.h;
    if (merge && plan.depth == 0) merge_samples(mine);
    for (Index layer = plan.depth - 1; layer >= 0; --layer) {
      elementwise(layer, mine);
      if (merge && layer == 0) merge_samples(mine);
      team.barrier();
      for (Index n = 0; n < plan.branch_count(layer); ++n) {
        products(layer, plan.branch(layer, n), mine);
      }
    }
    for (Index s = 0; grads.h && s < plan.inputs(); ++s) {
      to_row_major(grads.h + s * batch * width, batch, width, columns, mine, rows_of(s));
    }
  }
};

}  // namespace

void stack_backward(const StackPlan& plan, const StackInputs& in, bool batch_stats,
                    const float* grad_out, const float* tape, const StackGrads& grads,
                    float* scratch) {
  for (float* grad : {grads.bias, grads.gain, grads.shift}) {
    if (grad) std::fill_n(grad, plan.layers * plan.width, 0.0f);
  }
  for (Index s = 0; grads.masks && s < plan.samples; ++s) {
    std::fill(grads.masks + plan.mask_offset(s, plan.row_masks ? plan.depth : 0),
              grads.masks + plan.mask_offset(s + 1, 0), 0.0f);
  }
  const States states{plan, in, tape, scratch, scratch + plan.states_size()};
  const Backward backward{
      plan, in, batch_stats, tape, grads, states, scratch + plan.forward_scratch()};
  parallel(plan.threads, [&](Team team) { backward.run(team, grad_out); });
}

}  // namespace fastsb::FASTSB_ISA
