// The states h_k, built from the tape. The forward pass writes them to scratch memory and the
// backward pass rebuilds them, bit for bit, which more than halves what is kept between the two.
#pragma once

#include "stack/activation.h"
#include "stack/geometry.h"

namespace fastsb::FASTSB_ISA {

template <class Geometry>
struct States {
  const StackPlan& plan;
  const StackInputs& in;
  const float* tape;
  float* rows;  // addressed by plan.state(); a sheet of per-row masks follows them
  Geometry geometry{plan};

  auto row_of(Index layer, Index sample) const {
    return [base = rows, state = plan.state(layer, sample)](Index u) { return base + state[u]; };
  }

  float* row_mask(Index sample, Index unit) const {
    return rows + plan.states_size() + plan.in_sheet(sample, unit);
  }

  FASTSB_INLINE Affine affine(Index layer, Index activation) const {
    const float* moments = tape + plan.moments(activation);
    return {in, layer * plan.width + plan.units[activation], moments[kMean], moments[kInverseStd]};
  }

  void load_input(Index sample, typename Geometry::Part part) const {
    geometry.read(in.h + sample * plan.values() * plan.width, in.channels_last, part,
                  row_of(0, sample));
  }

  void load_row_masks(Index layer, Index sample, Range units) const {
    geometry.read_masks(in.masks + plan.mask_offset(sample, layer), units,
                        [start = row_mask(sample, 0), stride = plan.stride](Index u) {
                          return start + u * stride;
                        });
  }

  // h_{k+1} = h_k + z y for some of a branch's activations.
  void advance(Index layer, Index sample, Range activations) const {
    const Index *before = plan.state(layer, sample), *after = plan.state(layer + 1, sample);
    const float slope = in.slope, cutoff = plan.cutoff;
    const float* masks = in.masks + plan.mask_offset(sample, layer);
    for (Index i = activations.begin; i < activations.end; ++i) {
      const Index u = plan.units[i];
      if (before[u] == after[u]) continue;
      const float *row = tape + plan.preactivation(i), *source = rows + before[u];
      float* target = rows + after[u];
      const Affine normalise = affine(layer, i);
      const auto write = [&](auto mask) FASTSB_LAMBDA {
        geometry.for_vectors({0, plan.columns}, [&](Index b, auto trim) {
          const Vec y = normalise(leaky(load(row + b), slope));
          store(target + b, trim(fma(y, mask(b), load(source + b))));
        });
      };
      if (plan.row_masks) {
        write([=, z = row_mask(sample, u)](Index b) { return apply_cutoff(load(z + b), cutoff); });
      } else {
        write([z = splat(masks[u])](Index) { return z; });
      }
    }
  }
};

}  // namespace fastsb::FASTSB_ISA
