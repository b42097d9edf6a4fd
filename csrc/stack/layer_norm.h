// Layer norm of a layer's input, over the units and without a gain or a shift.
//
//   n = (h - mean_u h) r,  r = 1 / std_u h,  dh = r (dn - mean_u dn - n mean_u(dn n)).
//
// A thread takes a run of the columns, over all the units, so the team meets before and after. The
// padding of h and dn is zero, and so is that of the results.
#pragma once

#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

// Siblings that correct a shared product (see plan.h) normalise after it. With m = mean_u h, the
// sums w = W 1 and d' = r d, where d is the gradient of the pre-activations:
//
//   W n = r v,  v = W h - m w,  dW = d' h^T - (d' . m) 1^T,
//   dh = W^T d' - (w . d' + (h - m) r^2 (v . d')) / width.
//
// So the products of h serve as they do without a norm. This holds the rest, for one base.
struct NormCorrection {
  NormCorrection(const StackPlan& plan, float* memory)
      : mean(memory),
        inverse_std(mean + plan.stride),
        centred_product{inverse_std + plan.stride, plan.stride},
        weight_sums(centred_product(plan.width)),
        gradient_offsets(weight_sums + round_up(plan.width, kRowGrain)) {}

  float *mean, *inverse_std;  // These rows belong to the sibling that is being walked.
  Rows centred_product;       // This is that sibling's v, by slot.
  float* weight_sums;         // This is w, by unit.
  float* gradient_offsets;    // This is the sum of d' . m over the siblings, by unit.
};

class LayerNorm {
 public:
  // `memory` has a row for r, a sheet for n, and for the backward pass one for dn.
  LayerNorm(const StackPlan& plan, Team team, float* memory)
      : plan_(plan), columns_(team.share(plan.columns, kRowGrain)), memory_(memory) {}

  ListedRows output() const { return {memory_ + plan_.stride, plan_.in_order()}; }
  Rows output_gradient() const { return {memory_ + plan_.stride + plan_.sheet(), plan_.stride}; }

  void forward(ListedRows h) const {
    const Rows n{memory_ + plan_.stride, plan_.stride};
    for (Index b = columns_.begin; b < columns_.end; b += kRowGrain) {
      Vec centre[kVectors], offset[kVectors], scale[kVectors];
      measure(h, b, centre, offset, scale);
      for (int v = 0; v < kVectors; ++v) store(memory_ + b + v * kLanes, scale[v]);
      for_units({0, plan_.width}, [&](Index u, int v) FASTSB_LAMBDA {
        const Index at = b + v * kLanes;
        store(n(u) + at, (load(h(u) + at) - centre[v] - offset[v]) * scale[v]);
      });
    }
  }

  // Adds dh to g, for the state that `forward` last saw.
  void backward(Rows g) const {
    const Rows n{memory_ + plan_.stride, plan_.stride}, dn = output_gradient();
    for (Index b = columns_.begin; b < columns_.end; b += kRowGrain) {
      Vec mean[kVectors], tilt[kVectors];
      means(plan_.width, mean, tilt, [&](Index u, int v, Vec& s, Vec& sn) FASTSB_LAMBDA {
        const Vec d = load(dn(u) + b + v * kLanes);
        s += d, sn = fma(d, load(n(u) + b + v * kLanes), sn);
      });
      for_units({0, plan_.width}, [&](Index u, int v) FASTSB_LAMBDA {
        const Index at = b + v * kLanes;
        const Vec d = fma(load(n(u) + at), -tilt[v], load(dn(u) + at) - mean[v]);
        store(g(u) + at, fma(d, load(memory_ + at), load(g(u) + at)));
      });
    }
  }

  void measure(ListedRows h, const NormCorrection& kept) const {
    for (Index b = columns_.begin; b < columns_.end; b += kRowGrain) {
      Vec centre[kVectors], offset[kVectors], scale[kVectors];
      measure(h, b, centre, offset, scale);
      for (int v = 0; v < kVectors; ++v) {
        store(kept.mean + b + v * kLanes, centre[v] + offset[v]);
        store(kept.inverse_std + b + v * kLanes, scale[v]);
      }
    }
  }

  // Adds to g all of dh but W^T d', given the rows d'(slot) of the `live` units.
  void add_correction_terms(ListedRows h, UnitList live, Rows d, const NormCorrection& kept,
                            Rows g) const {
    for (Index b = columns_.begin; b < columns_.end; b += kRowGrain) {
      Vec shift[kVectors], tilt[kVectors], mean[kVectors];
      means(live.size, shift, tilt, [&](Index i, int v, Vec& s, Vec& sn) FASTSB_LAMBDA {
        const Vec value = load(d(i) + b + v * kLanes);
        s = fma(value, splat(kept.weight_sums[live[i]]), s);
        sn = fma(value, load(kept.centred_product(i) + b + v * kLanes), sn);
      });
      for (int v = 0; v < kVectors; ++v) {
        const Vec r = load(kept.inverse_std + b + v * kLanes);
        tilt[v] *= r * r, mean[v] = load(kept.mean + b + v * kLanes);
      }
      for_units({0, plan_.width}, [&](Index u, int v) FASTSB_LAMBDA {
        const Index at = b + v * kLanes;
        store(g(u) + at, load(g(u) + at) - fma(load(h(u) + at) - mean[v], tilt[v], shift[v]));
      });
    }
  }

 private:
  static constexpr int kVectors = kRowGrain / kLanes;

  // The mean of the columns from b on is centre + offset, and `scale` is their r.
  FASTSB_INLINE void measure(ListedRows h, Index b, Vec* centre, Vec* offset, Vec* scale) const {
    means(plan_.width, centre, scale,
          [&](Index u, int v, Vec& s, Vec&) FASTSB_LAMBDA { s += load(h(u) + b + v * kLanes); });
    means(plan_.width, offset, scale, [&](Index u, int v, Vec& s, Vec& squares) FASTSB_LAMBDA {
      const Vec d = load(h(u) + b + v * kLanes) - centre[v];
      s += d, squares = fma(d, d, squares);
    });
    for (int v = 0; v < kVectors; ++v) {
      const Vec variance = fma(-offset[v], offset[v], scale[v]);
      scale[v] = 1.0f / sqrt((variance < 0.0f ? Vec{} : variance) + kNormEpsilon);
    }
  }

  template <class Body>
  static FASTSB_INLINE void for_units(Range units, Body body) {
    for (Index u = units.begin; u < units.end; ++u) {
      FASTSB_UNROLL
      for (int v = 0; v < kVectors; ++v) body(u, v);
    }
  }

  // Sums what body(row, vector, first, second) adds for the given number of rows, in short chains,
  // and divides the sums by the width.
  template <class Body>
  FASTSB_INLINE void means(Index rows, Vec* first, Vec* second, Body body) const {
    constexpr Index kChain = 16;
    Vec totals[2][kVectors] = {};
    for (Index begin = 0; begin < rows; begin += kChain) {
      Vec a[kVectors] = {}, b[kVectors] = {};
      for_units({begin, std::min(begin + kChain, rows)},
                [&](Index u, int v) FASTSB_LAMBDA { body(u, v, a[v], b[v]); });
      for (int v = 0; v < kVectors; ++v) totals[0][v] += a[v], totals[1][v] += b[v];
    }
    const float count = plan_.width;
    for (int v = 0; v < kVectors; ++v) {
      first[v] = totals[0][v] / count, second[v] = totals[1][v] / count;
    }
  }

  const StackPlan& plan_;
  const Range columns_;
  float* const memory_;
};

}  // namespace fastsb::FASTSB_ISA
