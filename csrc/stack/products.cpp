// Dense layers, and convolutions of padded images. A thread computes the rows of its own units.
#include "stack/products.h"

#include "simd/blocked.h"
#include "stack/geometry.h"

namespace fastsb::FASTSB_ISA {
namespace {

template <class Geometry>
void multiply_in(const Products& p, const WeightPart& w, ListedRows h, const Addend& addend,
                 Rows out) {
  const Geometry geometry(p.plan);
  const Range mine = w.units.within(p.owned(p.plan.width));
  const auto emit = [=](Index i) FASTSB_LAMBDA {
    const float* base = addend.slots ? addend.rows(addend.slots[i]) : nullptr;
    const float bias = addend.bias ? addend.bias[w.units[i]] : 0;
    return [=, row = out(i)](Index b, Vec v)
               FASTSB_LAMBDA { store(row + b, v + (base ? load(base + b) : splat(bias))); };
  };
  geometry.template with_taps<1>([&](auto taps) {
    const auto left = [=](Index i) { return w.values + w.units[i] * w.fan_in * taps.size(); };
    const Range inner{0, w.inputs.size};
    if (addend.slots) {
      const auto step = [=, inputs = w.inputs](Index j) { return inputs[j] * taps.size(); };
      return product(mine, p.plan.body, inner, taps, left, step, h, emit);
    }
    if constexpr (std::is_same_v<Geometry, Dense>) {
      layer_product(mine, p.plan.body, w.fan_in, left, h, out,
                    [=](Index i) { return addend.bias ? addend.bias[w.units[i]] : 0; });
    } else {
      const auto step = [=](Index j) { return j * taps.size(); };
      product(mine, p.plan.body, inner, taps, left, step, h, emit);
    }
  });
}

template <class Geometry>
void input_gradient_in(const Products& p, const WeightPart& w, Rows d, Rows g) {
  const Geometry geometry(p.plan);
  const Range mine = w.inputs.within(p.owned(w.fan_in)), live{0, w.units.size};
  if constexpr (std::is_same_v<Geometry, Dense>) {
    if (w.has_every_input() && w.fan_in >= kWideFrom) {
      const auto weight_row = [=](Index i) { return w.values + w.units[i] * w.fan_in; };
      return blocked_product(mine, p.plan.body, live.end, LeftColumns(weight_row), RightRows{d}, g,
                             Accumulate{});
    }
  }
  const auto add = [=, trim = geometry.trim_product()](Index j) FASTSB_LAMBDA {
    return [=, row = g(w.inputs[j])](Index b, Vec v)
               FASTSB_LAMBDA { store(row + b, load(row + b) + trim(b, v)); };
  };
  geometry.template with_taps<-1>([&](auto taps) {
    product(
        mine, p.plan.body, live, taps,
        [=](Index j) { return w.values + w.inputs[j] * taps.size(); },
        [units = w.units, size = w.fan_in * taps.size()](Index i) { return units[i] * size; }, d,
        add);
  });
}

template <class Geometry>
void weight_gradient_in(const Products& p, const WeightPart& w, Rows d, ListedRows h) {
  constexpr bool kDense = std::is_same_v<Geometry, Dense>;
  // A thread takes the rows of dW for its own units, so that no cache line has two writers. If
  // there are too few to fill its tiles, it takes their columns instead.
  const bool many = kDense && w.units.size >= 24;
  const Range rows = many ? w.units.within(p.owned(p.plan.width)) : Range{0, w.units.size};
  const Range columns = many ? Range{0, w.inputs.size} : w.inputs.within(p.owned(w.fan_in));
  const Index taps = p.plan.taps.size();
  if (columns.size() == 0) return;
  // Some inputs' columns are summed side by side in scratch memory, and then put in their places.
  const bool in_place = w.has_every_input();
  const auto dw_row = [=](Index i) { return w.grads + w.units[i] * w.fan_in * taps; };
  const auto out = [=, compact = Rows{p.scratch, w.inputs.size * taps}](Index i) {
    return in_place ? dw_row(i) : compact(i);
  };
  for (Index i = rows.begin; !in_place && i < rows.end; ++i) {
    std::fill_n(out(i) + columns.begin * taps, columns.size() * taps, 0.0f);
  }
  // With enough rows to repay it, h is transposed, so that no sum runs across a vector's lanes.
  // That leaves out the last inputs if they would fill no more than half a vector.
  Range rest = columns;
  if (many && columns.end > kRowGrain + kRowGrain / 2) {
    rest.begin = std::min(columns.end, round_up(columns.end - kLanes / 2, kLanes));
    blocked_product(rows, {0, rest.begin}, p.plan.batch, LeftRows{d}, RightColumns{h}, out,
                    Accumulate{});
  }
  Geometry(p.plan).template with_taps<1>(
      [&](auto offsets) { add_dots(rows, rest, p.plan.body, offsets, d, h, out); });
  for (Index i = rows.begin; !in_place && i < rows.end; ++i) {
    float *target = dw_row(i), *source = out(i);
    for (Index j = columns.begin; j < columns.end; ++j) {
      for (Index t = 0; t < (kDense ? 1 : taps); ++t) {
        target[w.inputs[j] * taps + t] += source[j * taps + t];
      }
    }
  }
}

template <class Function>
Function* by_layout(const StackPlan& plan, Function* dense, Function* padded,
                    Function* interleaved) {
  return plan.layout == Layout::kDense    ? dense
         : plan.layout == Layout::kPadded ? padded
                                          : interleaved;
}

}  // namespace

void Products::multiply(const WeightPart& w, ListedRows h, const Addend& addend, Rows out) const {
  by_layout(plan, multiply_in<Dense>, multiply_in<Padded>, winograd_multiply)(*this, w, h, addend,
                                                                              out);
}

void Products::add_input_gradient(const WeightPart& w, Rows d, Rows g) const {
  if (w.inputs.size == 0) return;
  by_layout(plan, input_gradient_in<Dense>, input_gradient_in<Padded>, winograd_input_gradient)(
      *this, w, d, g);
}

void Products::add_weight_gradient(const WeightPart& w, Rows d, ListedRows h) const {
  if (w.inputs.size == 0 || !w.grads) return;
  by_layout(plan, weight_gradient_in<Dense>, weight_gradient_in<Padded>, winograd_weight_gradient)(
      *this, w, d, h);
}

}  // namespace fastsb::FASTSB_ISA
