// Layer norm of a layer's input, over the units and without a gain or a shift.
//
//   n = (h - mean_u h) r,  r = 1 / std_u h,  dh = r (dn - mean_u dn - n mean_u(dn n)).
//
// A thread takes a run of the columns, over all the units, so the team meets before and after. The
// padding of h and dn is zero, and so is that of the results.
#pragma once

#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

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
      means(centre, scale,
            [&](Index u, int v, Vec& s, Vec&) FASTSB_LAMBDA { s += load(h(u) + b + v * kLanes); });
      means(offset, scale, [&](Index u, int v, Vec& s, Vec& squares) FASTSB_LAMBDA {
        const Vec d = load(h(u) + b + v * kLanes) - centre[v];
        s += d, squares = fma(d, d, squares);
      });
      for (int v = 0; v < kVectors; ++v) {
        const Vec variance = fma(-offset[v], offset[v], scale[v]);
        scale[v] = 1.0f / sqrt((variance < 0.0f ? Vec{} : variance) + kNormEpsilon);
        store(memory_ + b + v * kLanes, scale[v]);
      }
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
      means(mean, tilt, [&](Index u, int v, Vec& s, Vec& sn) FASTSB_LAMBDA {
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

 private:
  static constexpr int kVectors = kRowGrain / kLanes;

  template <class Body>
  static FASTSB_INLINE void for_units(Range units, Body body) {
    for (Index u = units.begin; u < units.end; ++u) {
      FASTSB_UNROLL
      for (int v = 0; v < kVectors; ++v) body(u, v);
    }
  }

  // The means over the units of what body(unit, vector, first, second) adds, in short chains.
  template <class Body>
  FASTSB_INLINE void means(Vec* first, Vec* second, Body body) const {
    constexpr Index kChain = 16;
    const Index width = plan_.width;
    Vec totals[2][kVectors] = {};
    for (Index begin = 0; begin < width; begin += kChain) {
      Vec a[kVectors] = {}, b[kVectors] = {};
      for_units({begin, std::min(begin + kChain, width)},
                [&](Index u, int v) FASTSB_LAMBDA { body(u, v, a[v], b[v]); });
      for (int v = 0; v < kVectors; ++v) totals[0][v] += a[v], totals[1][v] += b[v];
    }
    const float count = width;
    for (int v = 0; v < kVectors; ++v) {
      first[v] = totals[0][v] / count, second[v] = totals[1][v] / count;
    }
  }

  const StackPlan& plan_;
  const Range columns_;
  float* const memory_;
};

}  // namespace fastsb::FASTSB_ISA
