// The passes of few_rows.h. A thread owns a run of units, and threads meet before each product. The
// formulas are those of passes.h.
#include "stack/few_rows.h"

#include "entry_points.h"
#include "simd/blocked.h"
#include "stack/activation.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {
namespace {

// Locates a vector of units of one sample in one layer.
struct Cell {
  Index sample, unit, left;  // `left` units remain from this one on
  const float *pre, *moments;
  Vec gain, shift;
};

struct FewRows {
  const FewRowsPlan& plan;
  const StackInputs& in;
  float *tape, *scratch;
  Team team;
  Range mine = team.share(plan.width, kRowGrain);

  Rows sheet(float* start) const { return {start, plan.pitch}; }
  float* on_tape(Index k) const { return tape + plan.taped * k * plan.layer_size(); }
  Rows input(Index k) const { return sheet(on_tape(k)); }
  Rows preactivations(Index k) const { return sheet(on_tape(k) + plan.sheet()); }
  float* moments(Index k, Index sample) const {
    return on_tape(k) + 2 * plan.sheet() + sample * kMoments * plan.pitch;
  }
  Layer layer(Index k, const LayerArrays& grads = {}) const {
    return layer_of(in.layers, grads, in.norm, k, plan.width, plan.width * plan.width);
  }
  UnitList units(Index k) const {
    return {plan.units[k].data(), static_cast<Index>(plan.units[k].size())};
  }
  Index source(Index k, Index sample) const { return plan.sources(k) == 1 ? 0 : sample; }
  Vec mask(Index k, const Cell& cell, Index row) const {
    return load(in.masks + plan.mask_offset(cell.sample, k, row) + cell.unit, cell.left);
  }

  template <class Body>
  FASTSB_INLINE void for_cells(Index k, Index samples, Body body) const {
    const LayerArrays values = layer(k).values;
    for (Index s = 0; s < samples; ++s) {
      for (Index u = mine.begin; u < mine.end; u += kLanes) {
        const Index left = plan.width - u;
        body(Cell{s, u, left, preactivations(k)(source(k, s) * plan.rows) + u,
                  moments(k, source(k, s)) + u,
                  values.gain ? load(values.gain + u, left) : splat(1),
                  values.shift ? load(values.shift + u, left) : Vec{}});
      }
    }
  }
  FASTSB_INLINE Vec activation(const Cell& cell, Index row) const {
    return activate(load(cell.pre + row * plan.pitch), plan.activation, in.slope).value;
  }

  void copy(const float* from, Index from_pitch, float* to, Index to_pitch, Index rows,
            bool padded) const {
    for (Index n = 0; n < rows; ++n) {
      for (Index u = mine.begin; u < mine.end; u += kLanes) {
        const Vec v = load(from + n * from_pitch + u, plan.width - u);
        store(to + n * to_pitch + u, v, padded ? kLanes : plan.width - u);
      }
    }
  }

  void multiply(Index k, Rows h) const {
    const Index n = plan.sources(k) * plan.rows, width = plan.width;
    const Range columns{0, round_up(n, kLanes)};
    const Rows turned{scratch + 3 * plan.sheet(), plan.columns | kRowGrain};
    const Rows result{turned(width), turned.stride};
    const LayerArrays values = layer(k).values;
    const UnitList live = units(k);
    team.barrier();
    to_unit_major(h.start, n, plan.pitch, columns, mine, turned);
    std::fill_n(result(mine.begin), mine.size() * result.stride, 0.0f);
    team.barrier();
    layer_product(
        live.within(mine), columns, width, [=](Index i) { return values.weight + live[i] * width; },
        turned, [=](Index i) { return result(live[i]); },
        [=](Index i) { return value_or(values.bias, live[i], 0); });
    to_row_major(preactivations(k).start, n, plan.pitch, columns, mine, result);
  }

  void measure(Index k) const {
    const Layer own = layer(k);
    const float share = 1.0f / plan.rows;
    for_cells(k, plan.sources(k), [&](const Cell& cell) FASTSB_LAMBDA {
      Vec mean{}, var{}, scale = splat(1);
      if (own.batch_stats) {
        Vec offset{};
        for (Index b = 0; b < plan.rows; ++b) mean += activation(cell, b);
        mean *= share;
        for (Index b = 0; b < plan.rows; ++b) {
          const Vec d = activation(cell, b) - mean;
          offset += d, var = fma(d, d, var);
        }
        offset *= share, mean += offset, var = abs(var * share - offset * offset);
      } else if (own.mean) {
        mean = load(own.mean + cell.unit, cell.left), var = load(own.var + cell.unit, cell.left);
      }
      if (in.norm.on) scale = 1.0f / sqrt(var + kNormEpsilon);
      float* to = moments(k, cell.sample) + cell.unit;
      store(to + kMean * plan.pitch, mean), store(to + kVariance * plan.pitch, var);
      store(to + kInverseStd * plan.pitch, scale);
    });
  }

  void forward(float* out) const {
    const Index rows = plan.rows, pitch = plan.pitch;
    if (plan.taped) {  // This leaves no part of the tape undefined.
      const Range share = team.share(plan.tape_size());
      std::fill_n(tape + share.begin, share.size(), 0.0f);
      team.barrier();
    }
    const auto state = [&](Index k) {
      return plan.taped && k < plan.depth ? input(k) : sheet(scratch + k % 2 * plan.sheet());
    };
    copy(in.h, plan.width, state(0).start, pitch, plan.sources(0) * rows, true);
    for (Index k = 0; k < plan.depth; ++k) {
      multiply(k, state(k)), measure(k);
      const Rows before = state(k), after = state(k + 1);
      for_cells(k, plan.samples, [&](const Cell& cell) FASTSB_LAMBDA {
        const Vec mean = load(cell.moments + kMean * pitch);
        const Vec scale = cell.gain * load(cell.moments + kInverseStd * pitch);
        for (Index b = 0; b < rows; ++b) {
          const Vec z = mask(k, cell, b), y = fma(activation(cell, b) - mean, scale, cell.shift);
          const Vec h = load(before(source(k, cell.sample) * rows + b) + cell.unit);
          store(after(cell.sample * rows + b) + cell.unit,
                abs(z) <= plan.cutoff ? h : fma(y, z, h));
        }
      });
      if (in.norm.running.count && !in.norm.fixed && rows > 1) track(k);
    }
    copy(state(plan.depth).start, pitch, out, plan.width, plan.samples * rows, false);
  }

  void track(Index k) const {
    for (Index u = mine.begin; u < mine.end; ++u) {
      double mean = 0, var = 0, seen = 0;
      for (Index s = 0; s < plan.samples; ++s) {
        if (!plan.live[(s * plan.depth + k) * plan.width + u]) continue;
        const float* own = moments(k, source(k, s)) + u;
        mean += own[kMean * plan.pitch], var += own[kVariance * plan.pitch], seen += 1;
      }
      const double unbias = plan.rows / (plan.rows - 1.0);
      if (seen) observe(in.norm.running, k * plan.width + u, mean / seen, unbias * var / seen);
    }
  }

  // Writes the masks' and the units' gradients, and d. With one source, d and g end as sums.
  void differentiate(Index k, const StackGrads& grads, Rows g, Rows d) const {
    const Layer own = layer(k, grads.layers);
    const Index rows = plan.rows, pitch = plan.pitch;
    const float share = own.batch_stats ? 1.0f / rows : 0;
    for_cells(k, plan.samples, [&](const Cell& cell) FASTSB_LAMBDA {
      const Vec mean = load(cell.moments + kMean * pitch);
      const Vec scale = load(cell.moments + kInverseStd * pitch);
      const Index first = cell.sample * rows, u = cell.unit;
      Vec sum_e{}, sum_ex{}, dz{}, sum_d{};
      Ints used{};
      for (Index b = 0; b < rows; ++b) {
        const Vec z = mask(k, cell, b), v = load(g(first + b) + u);
        const Vec x = (activation(cell, b) - mean) * scale;
        const Ints dead = abs(z) <= plan.cutoff;
        used |= ~dead, sum_e += dead ? Vec{} : z * v, sum_ex += dead ? Vec{} : z * v * x;
        dz = fma(v, fma(x, cell.gain, cell.shift), plan.row_masks ? Vec{} : dz);
        if (grads.masks && (plan.row_masks || b + 1 == rows)) {
          const Vec wanted = dead || (plan.saturated && z == 1.0f) ? Vec{} : dz;
          store(grads.masks + plan.mask_offset(cell.sample, k, b) + u, wanted, cell.left);
        }
      }
      for (Index b = 0; b < rows; ++b) {
        const Vec v = load(g(first + b) + u), e = apply_cutoff(mask(k, cell, b), plan.cutoff) * v;
        const Activated a = activate(load(cell.pre + b * pitch), plan.activation, in.slope);
        const Vec x = (a.value - mean) * scale;
        const Vec da = (e - sum_e * share - x * (sum_ex * share)) * (cell.gain * scale);
        const Vec value = used ? da * a.derivative : Vec{};
        sum_d += value;
        if (source(k, cell.sample) == cell.sample) {
          store(d(first + b) + u, value);
        } else {
          store(d(b) + u, load(d(b) + u) + value), store(g(b) + u, load(g(b) + u) + v);
        }
      }
      const auto add = [&](float* to, Vec v) FASTSB_LAMBDA {
        if (to) store(to + u, load(to + u, cell.left) + v, cell.left);
      };
      add(own.grads.shift, sum_e), add(own.grads.gain, sum_ex), add(own.grads.bias, sum_d);
    });
  }

  void backward(const float* grad_out, const StackGrads& grads) const {
    const Index width = plan.width;
    const Rows g = sheet(scratch);
    copy(grad_out, width, g.start, plan.pitch, plan.samples * plan.rows, true);
    for (Index k = plan.layers - 1; k >= 0; --k) {
      const Layer own = layer(k, grads.layers);
      const UnitList live = k < plan.depth ? units(k) : UnitList{nullptr, 0};
      const Range slots = live.within(mine);
      const auto dw = [=](Index u) { return own.grads.weight + u * width; };
      for (Index u = mine.begin, i = slots.begin; u < mine.end; ++u) {
        if (i < slots.end && live[i] == u) {
          ++i;
        } else if (own.grads.weight && !grads.weight_is_clear) {
          std::fill_n(dw(u), width, 0.0f);
        }
      }
      if (k >= plan.depth) continue;
      // The other sheet may still be read.
      const Rows d = sheet(scratch + (1 + k % 2) * plan.sheet());
      const Index n = plan.sources(k) * plan.rows;
      differentiate(k, grads, g, d);
      // A tile of rows at a time, as the whole of dW is written once and in order.
      for_runs(own.grads.weight ? slots : Range{}, kTileRows, 1, [&](Range some) {
        product(
            some, {0, round_up(width, kLanes)}, {0, n}, OneTap{},
            [=](Index i) { return d.start + live[i]; }, [=](Index row) { return row * d.stride; },
            input(k),
            [=](Index i) FASTSB_LAMBDA {
              return [=, row = dw(live[i])](Index j, Vec v)
                         FASTSB_LAMBDA { store(row + j, v, width - j); };
            });
      });
      if (k == 0 && !grads.h) break;
      team.barrier();
      add_input_gradient(own.values.weight, live, n, d, g);
    }
    if (grads.h) copy(g.start, plan.pitch, grads.h, width, plan.sources(0) * plan.rows, false);
  }

  // Computes g += d W, from a copy of a few whole rows of W at a time, which are read in order.
  void add_input_gradient(const float* weight, UnitList live, Index n, Rows d, Rows g) const {
    constexpr Index kTerms = 48, kColumns = 512, kPitch = kColumns + 16;
    alignas(64) float block[kTerms * kPitch];
    for_runs(mine, kColumns, kRowGrain, [&](Range across) {
      for_runs({0, live.size}, kTerms, 1, [&](Range terms) {
        for (Index i = terms.begin; i < terms.end; ++i) {
          const auto row = [&](Index j) { return weight + live[j] * plan.width + across.begin; };
          prefetch(row(std::min(i + 2, live.size - 1)), across.size());
          for (Index c = 0; c < across.size(); c += kLanes) {
            store(block + (i - terms.begin) * kPitch + c, load(row(i) + c, across.size() - c));
          }
        }
        product(
            {0, n}, {0, round_up(across.size(), kLanes)}, terms, OneTap{}, d,
            [=](Index i) { return live[i]; },
            [=, start = &block[0], first = terms.begin](Index i) {
              return start + (i - first) * kPitch;
            },
            [=](Index r) FASTSB_LAMBDA {
              return [row = g(r) + across.begin](Index c, Vec v)
                         FASTSB_LAMBDA { store(row + c, load(row + c) + v); };
            });
      });
    });
  }
};

}  // namespace

void few_rows_forward(const FewRowsPlan& plan, const StackInputs& in, float* out, float* tape,
                      float* scratch) {
  parallel(plan.threads, [&](Team team) { FewRows{plan, in, tape, scratch, team}.forward(out); });
}

void few_rows_backward(const FewRowsPlan& plan, const StackInputs& in, const float* grad_out,
                       float* tape, const StackGrads& grads, float* scratch) {
  parallel(plan.threads,
           [&](Team team) { FewRows{plan, in, tape, scratch, team}.backward(grad_out, grads); });
}

}  // namespace fastsb::FASTSB_ISA
