// The forward and backward passes of a network's operations, apart from its stacks.
#include "network/functions.h"
#include "network/values.h"
#include "simd/blocked.h"

namespace fastsb::FASTSB_ISA {
namespace {

// out(r) = bias[r] + sum over k of weight[r, k] in(k)
void multiply(const Values& v, const float* weight, const float* bias, Index rows, Index depth,
              ListedRows in, Rows out) {
  layer_product(
      v.owned(rows), {0, v.columns}, depth, [=](Index r) { return weight + r * depth; }, in, out,
      [=](Index r) { return value_or(bias, r, 0); });
}

// out(r) += sum over k of weight[k, r] in(k). Unless it `adds`, out(r) starts from zero.
void add_transposed_product(const Values& v, const float* weight, Index rows, Index depth,
                            ListedRows in, Rows out, bool adds = true) {
  if (rows >= kWideFrom && depth >= kLanes) {
    const auto weight_row = [=](Index k) { return weight + k * rows; };
    if (!adds) v.write(out, rows, [](Index) { return [](Index) { return Vec{}; }; });
    return blocked_product(v.owned(rows), {0, v.columns}, depth, LeftColumns(weight_row),
                           RightRows{in}, out, Accumulate{});
  }
  product(
      v.owned(rows), {0, v.columns}, {0, depth}, OneTap{}, [=](Index r) { return weight + r; },
      [=](Index k) { return k * rows; }, in,
      [=](Index r) FASTSB_LAMBDA {
        return [adds, row = out(r)](Index b, Vec x)
                   FASTSB_LAMBDA { store(row + b, adds ? load(row + b) + x : x); };
      });
}

// With enough rows, a weight's gradient is quicker from the transpose of the right operand.
bool repays_transposing(Index rows, Index width) { return rows >= 24 && width >= 16; }

// grad[r, c] += dot(left(r), right(c))
void add_outer_products(const Values& v, float* grad, Index rows, Index width, ListedRows left,
                        ListedRows right) {
  const Rows out{grad, width};
  // Threads share the longer side.
  const Range some_rows = rows > width ? v.owned(rows) : Range{0, rows};
  const Range some_columns = rows > width ? Range{0, width} : v.owned(width);
  if (some_rows.size() == 0 || some_columns.size() == 0) return;
  if (repays_transposing(rows, width)) {
    blocked_product(some_rows, some_columns, v.member.batch, LeftRows{left}, RightColumns{right},
                    out, Accumulate{});
  } else {
    add_dots(some_rows, some_columns, {0, v.columns}, OneTap{}, left, right, out);
  }
}

struct Passes {
  const Values& v;
  Index value;
  const Operation& op = v.net.operations[value - 1];
  const LayerArrays& parameters = op.values[v.member_number];
  const LayerArrays& grads = op.grads[v.member_number];
  const Index width = op.width, input = op.sources[0], inputs = v.net.width(input);
  const ListedRows x = v.source(op);
  const Range units = v.owned(width);

  float gain(Index u) const { return value_or(parameters.gain, u, 1); }
  float shift(Index u) const { return value_or(parameters.shift, u, 0); }

  void linear_forward(Rows out) const {
    v.team.barrier();
    if (!op.transposed)
      return multiply(v, parameters.weight, parameters.bias, width, inputs, x, out);
    v.write(out, width, [&](Index u) {
      return [bias = splat(value_or(parameters.bias, u, 0))](Index) { return bias; };
    });
    add_transposed_product(v, parameters.weight, width, inputs, x, out);
  }

  // Nothing else reads the source of a layer with a transposed weight.
  void linear_backward(Rows g) const {
    for (Index u = units.begin; grads.bias && u < units.end; ++u)
      grads.bias[u] += v.row_total(g(u));
    v.team.barrier();
    const ListedRows d = v.listed(g);
    if (grads.weight) {
      op.transposed ? add_outer_products(v, grads.weight, inputs, width, x, d)
                    : add_outer_products(v, grads.weight, width, inputs, d, x);
    }
    if (!v.net.needs_gradient(input)) return;
    const bool adds = std::exchange(v.slot(input).has_gradient, true);
    const Rows out = v.slot(input).gradient;
    op.transposed ? multiply(v, parameters.weight, nullptr, inputs, width, d, out)
                  : add_transposed_product(v, parameters.weight, inputs, width, d, out, adds);
  }

  // A LeakyReLU's derivative is as quick to find again as to store.
  bool keeps_derivative() const {
    return v.call.learns && op.needs_gradient && op.function != Function::kLeakyRelu;
  }

  void activate_forward(Rows out) const {
    const Rows derivatives = keeps_derivative() ? v.spare(value) : out;
    with_function(op.function, [&](auto function) {
      for (Index u = units.begin; u < units.end; ++u) {
        v.for_columns([in = x(u), row = out(u), slopes = derivatives(u), a = op.a,
                       b = op.b](Index i) FASTSB_LAMBDA {
          constexpr Function kFunction = decltype(function)::value;
          const Activated y = apply<kFunction>(load(in + i), a, b);
          if (kFunction != Function::kLeakyRelu) store(slopes + i, y.derivative);
          store(row + i, y.value);
        });
      }
    });
    v.clear_padding(derivatives, width);  // The derivative at zero may be infinite.
  }

  void leaky_backward(Rows g) const {
    v.add_gradient(input, [&](Index u) FASTSB_LAMBDA {
      return [in = x(u), d = g(u), slope = slope(u)](Index b)
                 FASTSB_LAMBDA { return load(in + b) > 0.0f ? load(d + b) : load(d + b) * slope; };
    });
  }

  void multiply_gradient(Index to, Rows g, ListedRows factors) const {
    v.add_gradient(to, [&](Index u) FASTSB_LAMBDA {
      return [d = g(u), by = factors(u)](Index b)
                 FASTSB_LAMBDA { return load(d + b) * load(by + b); };
    });
  }

  template <class Factor>
  void scale_gradient(Index to, Rows g, Factor factor) const {
    v.add_gradient(to, [&](Index u) FASTSB_LAMBDA {
      return [d = g(u), by = factor(u)](Index b) FASTSB_LAMBDA { return load(d + b) * by; };
    });
  }

  Index slope_number(Index u) const { return op.vector_size == 1 ? 0 : u; }
  float slope(Index u) const { return op.kind == Kind::kPRelu ? gain(slope_number(u)) : op.a; }

  // The units may share a slope, so one thread sums all their terms.
  void prelu_backward(Rows g) const {
    v.team.barrier();
    for (Index u = 0; grads.gain && v.team.rank == 0 && u < width; ++u) {
      grads.gain[slope_number(u)] += v.row_sum([in = x(u), d = g(u)](Index b) {
        return load(in + b) > 0.0f ? Vec{} : load(in + b) * load(d + b);
      });
    }
    leaky_backward(g);
  }

  // A kScale is a batch norm with a fixed mean of zero and a fixed variance of one.
  bool measures() const { return op.kind == Kind::kBatchNorm && !op.fixed; }
  Affine affine(Index u, const float* moments) const {
    if (measures()) {
      return {moments[kMoments * u + kMean], moments[kMoments * u + kInverseStd], gain(u),
              shift(u)};
    }
    if (op.kind == Kind::kScale) return {0, 1, gain(u), shift(u)};
    const RunningStats& stats = op.stats[v.member_number];
    return {stats.mean[u], 1 / std::sqrt(stats.var[u] + op.eps), gain(u), shift(u)};
  }

  // The second pass is about the first one's mean, since E[x^2] - E[x]^2 would cancel.
  void batch_norm_forward(Rows out, float* moments) const {
    const double share = 1.0 / v.member.batch;
    for (Index u = units.begin; measures() && u < units.end; ++u) {
      moments[kMoments * u + kMean] = v.row_total(x(u)) * share;
    }
    for (Index u = units.begin; measures() && u < units.end; ++u) {
      float* unit = moments + kMoments * u;
      const auto centred = [&, row = x(u), centre = unit[kMean]](Index b)
                               FASTSB_LAMBDA { return v.trim(b, load(row + b) - centre); };
      const double offset = v.row_sum(centred) * share;
      const double squares =
          v.row_sum([&](Index b) FASTSB_LAMBDA { return centred(b) * centred(b); });
      unit[kMean] += offset, unit[kVariance] = std::max(squares * share - offset * offset, 0.0);
      unit[kInverseStd] = 1 / std::sqrt(unit[kVariance] + op.eps);
    }
    v.write(out, width, [&](Index u) FASTSB_LAMBDA {
      return [row = x(u), normalise = affine(u, moments)](Index b)
                 FASTSB_LAMBDA { return normalise(load(row + b)); };
    });
  }

  void batch_norm_backward(Rows g, const float* moments) const {
    const double share = measures() ? 1.0 / v.member.batch : 0;
    const auto differentiate = [&](Index u) FASTSB_LAMBDA {
      const Affine unit = affine(u, moments);
      const float *row = x(u), *d = g(u);
      const double total = v.row_total(d);
      const double tilted = unit.inverse_std * v.row_sum([=](Index b) FASTSB_LAMBDA {
        return load(d + b) * (load(row + b) - unit.mean);
      });
      if (grads.shift) grads.shift[u] += total;
      if (grads.gain) grads.gain[u] += tilted;
      const float mean = total * share, tilt = -tilted * share * unit.inverse_std;
      return [=, scale = unit.gain * unit.inverse_std](Index b) FASTSB_LAMBDA {
        return v.trim(b, fma(load(row + b) - unit.mean, splat(tilt), load(d + b) - mean) * scale);
      };
    };
    if (v.net.needs_gradient(input)) return v.add_gradient(input, differentiate);
    for (Index u = units.begin; u < units.end; ++u) differentiate(u);
  }

  // Returns the mean of term(u) over a group's units. Four short chains overlap in the processor.
  template <class Term>
  static FASTSB_INLINE Vec group_mean(Range group, Term term) {
    Vec parts[4] = {};
    Index u = group.begin;
    for (; u + 4 <= group.end; u += 4) {
      FASTSB_UNROLL
      for (int i = 0; i < 4; ++i) parts[i] += term(u + i);
    }
    for (; u < group.end; ++u) parts[0] += term(u);
    return ((parts[0] + parts[1]) + (parts[2] + parts[3])) / static_cast<float>(group.size());
  }

  // A thread takes a run of the columns here, over all the units.
  template <class Body>
  FASTSB_INLINE void for_groups(Body body) const {
    v.team.barrier();
    const Range columns = v.owned_columns();
    for (Index b = columns.begin; b < columns.end; b += kLanes) {
      for (Index i = 0; i < op.groups; ++i) {
        body(b, split(width, op.groups, i), v.spare(value)(width + i) + b);
      }
    }
    v.team.barrier();
  }

  // The spare sheet keeps the normalised values, and then each group's inverse deviation.
  void layer_norm_forward(Rows out) const {
    const Rows normalised = v.spare(value);
    for_groups([&](Index b, Range group, float* inverse_std) FASTSB_LAMBDA {
      Vec centre{}, offset{};
      const auto centred = [&](Index u) FASTSB_LAMBDA { return load(x(u) + b) - centre - offset; };
      if (op.centred) centre = group_mean(group, centred), offset = group_mean(group, centred);
      const Vec variance = group_mean(group, [&](Index u) { return centred(u) * centred(u); });
      const Vec scale = v.trim(b, 1.0f / sqrt(variance + op.eps));
      store(inverse_std, scale);
      for (Index u = group.begin; u < group.end; ++u) {
        const Vec n = centred(u) * scale;
        store(normalised(u) + b, n), store(out(u) + b, fma(n, splat(gain(u)), splat(shift(u))));
      }
    });
  }

  void layer_norm_backward(Rows g) const {
    const Rows normalised = v.spare(value);
    for (Index u = units.begin; u < units.end; ++u) {
      if (grads.shift) grads.shift[u] += v.row_total(g(u));
      if (grads.gain) grads.gain[u] += v.dot(g(u), normalised(u));
    }
    if (!v.net.needs_gradient(input)) return;
    const Rows to = v.gradient(input);
    for_groups([&](Index b, Range group, const float* inverse_std) FASTSB_LAMBDA {
      const auto d = [&](Index u) FASTSB_LAMBDA { return load(g(u) + b) * gain(u); };
      const Vec mean = op.centred ? group_mean(group, d) : Vec{}, scale = load(inverse_std);
      const Vec tilt = group_mean(group, [&](Index u) { return d(u) * load(normalised(u) + b); });
      for (Index u = group.begin; u < group.end; ++u) {
        const Vec dx = fma(load(normalised(u) + b), -tilt, d(u) - mean);
        store(to(u) + b, fma(dx, scale, load(to(u) + b)));
      }
    });
  }

  // The spare sheet keeps the probabilities.
  void log_softmax_forward(Rows out) const {
    const Rows probabilities = v.spare(value);
    for_groups([&](Index b, Range, float*) FASTSB_LAMBDA {
      Vec largest = load(x(0) + b), total{};
      for (Index u = 1; u < width; ++u) {
        largest = load(x(u) + b) > largest ? load(x(u) + b) : largest;
      }
      for (Index u = 0; u < width; ++u) {
        const Vec power = exp_negative(load(x(u) + b) - largest);
        store(probabilities(u) + b, power), total += power;
      }
      const Vec log_total = log_of_any(total), share = 1.0f / total;
      for (Index u = 0; u < width; ++u) {
        store(out(u) + b, (load(x(u) + b) - largest) - log_total);
        store(probabilities(u) + b, load(probabilities(u) + b) * share);
      }
    });
  }

  void log_softmax_backward(Rows g) const {
    if (!v.net.needs_gradient(input)) return;
    const Rows to = v.gradient(input), probabilities = v.spare(value);
    for_groups([&](Index b, Range, float*) FASTSB_LAMBDA {
      Vec total{};
      for (Index u = 0; u < width; ++u) total += load(g(u) + b);
      for (Index u = 0; u < width; ++u) {
        store(to(u) + b, load(to(u) + b) + fma(load(probabilities(u) + b), -total, load(g(u) + b)));
      }
    });
  }

  template <class Combine>
  void combine_sources(Rows out, Combine combine) const {
    v.write(out, width, [&, right = v.source(op, 1)](Index u) FASTSB_LAMBDA {
      return [combine, a = x(u), b = right(u)](Index i)
                 FASTSB_LAMBDA { return combine(load(a + i), load(b + i)); };
    });
  }

  const float* joined_row(Index u) const {
    Index i = 0;
    for (; u >= v.net.width(op.sources[i]); ++i) u -= v.net.width(op.sources[i]);
    return v.source(op, i)(u);
  }

  void units_backward(Rows g) const {
    v.team.barrier();
    if (!v.net.needs_gradient(input)) return;
    const Rows to = v.gradient(input);
    const Range mine = v.owned(inputs);
    for (Index u = std::max(mine.begin, op.start); u < std::min(mine.end, op.start + width); ++u) {
      v.for_columns([row = to(u), d = g(u - op.start)](Index b) {
        store(row + b, load(row + b) + load(d + b));
      });
    }
  }

  void forward(float* moments) const {
    const Rows out = v.start_value(value);
    switch (op.kind) {
      case Kind::kLinear:
        linear_forward(out);
        break;
      case Kind::kActivate:
        activate_forward(out);
        break;
      case Kind::kPRelu:
        v.write(out, width, [&](Index u) {
          return [row = x(u), slope = slope(u)](Index b) { return leaky(load(row + b), slope); };
        });
        break;
      case Kind::kScale:
      case Kind::kBatchNorm:
        batch_norm_forward(out, moments);
        break;
      case Kind::kLayerNorm:
        layer_norm_forward(out);
        break;
      case Kind::kLogSoftmax:
        log_softmax_forward(out);
        break;
      case Kind::kAdd:
        combine_sources(out, [factor = splat(op.a)](Vec a, Vec b) { return fma(b, factor, a); });
        break;
      case Kind::kMultiply:
        combine_sources(out, [](Vec a, Vec b) { return a * b; });
        break;
      case Kind::kJoin:
        v.team.barrier();
        v.write(out, width, [&](Index u) { return row_term(joined_row(u)); });
        break;
      default:
        v.team.barrier();
        v.write(out, width, [&](Index u) { return row_term(x(op.start + u)); });
    }
    v.clear_padding(out, width);
  }

  void backward(const float* moments) const {
    const Rows g = v.slot(value).gradient;
    switch (op.kind) {
      case Kind::kLinear:
        return linear_backward(g);
      case Kind::kActivate:
        return keeps_derivative() ? multiply_gradient(input, g, v.listed(v.spare(value)))
                                  : leaky_backward(g);
      case Kind::kPRelu:
        return prelu_backward(g);
      case Kind::kScale:
      case Kind::kBatchNorm:
        return batch_norm_backward(g, moments);
      case Kind::kLayerNorm:
        return layer_norm_backward(g);
      case Kind::kLogSoftmax:
        return log_softmax_backward(g);
      case Kind::kAdd:
        for (int i = 0; i < 2; ++i) {
          scale_gradient(op.sources[i], g, [factor = i ? op.a : 1.0f](Index) { return factor; });
        }
        return;
      case Kind::kMultiply:
        for (int i = 0; i < 2; ++i) multiply_gradient(op.sources[i], g, v.source(op, 1 - i));
        return;
      case Kind::kJoin: {
        v.team.barrier();
        Index first = 0;
        for (Index part : op.sources) {
          v.add_gradient(part, [&](Index u) { return row_term(g(first + u)); });
          first += v.net.width(part);
        }
        return;
      }
      default:
        return units_backward(g);
    }
  }
};

// A linear layer of which only the `live` units matter. The others have no gradient.
struct PartialLinear : Passes {
  Range listed;
  const Index* live = v.member.live_units.data() + listed.begin;
  const Index count = listed.size();
  // These are the positions in `live` of this thread's units.
  const Range mine{std::lower_bound(live, live + count, units.begin) - live,
                   std::lower_bound(live, live + count, units.end) - live};

  auto live_rows(Rows rows) const {
    return [rows, live = live](Index i) { return rows(live[i]); };
  }

  void forward() const {
    const Rows out = v.start_value(value);
    v.team.barrier();
    v.write(out, width, [](Index) { return [](Index) { return Vec{}; }; });
    layer_product(
        mine, {0, v.columns}, inputs, [&](Index i) { return parameters.weight + live[i] * inputs; },
        x, live_rows(out), [&](Index i) { return value_or(parameters.bias, live[i], 0); });
    v.clear_padding(out, width);
  }

  void backward() const {
    const auto d = live_rows(v.slot(value).gradient);
    for (Index i = mine.begin; grads.bias && i < mine.end; ++i) {
      grads.bias[live[i]] += v.row_total(d(i));
    }
    v.team.barrier();
    if (grads.weight && mine.size() > 0) {
      const auto out = live_rows({grads.weight, inputs});
      if (repays_transposing(count, inputs)) {
        blocked_product(mine, {0, inputs}, v.member.batch, LeftRows{d}, RightColumns{x}, out,
                        Accumulate{});
      } else {
        add_dots(mine, {0, inputs}, {0, v.columns}, OneTap{}, d, x, out);
      }
    }
    if (!v.net.needs_gradient(input)) return;
    const Rows out = v.gradient(input);
    if (count == 0) return;
    product(
        v.owned(inputs), {0, v.columns}, {0, count}, OneTap{},
        [&](Index r) { return parameters.weight + r; }, [&](Index i) { return live[i] * inputs; },
        d,
        [=](Index r) FASTSB_LAMBDA {
          return [row = out(r)](Index b, Vec sum)
                     FASTSB_LAMBDA { store(row + b, load(row + b) + sum); };
        });
  }
};

// A dead mask adds nothing, not even a NaN, and has no gradient. Masks for each row wait in the
// spare sheet, where their gradients then take their place.
struct MaskPasses : Passes {
  Index sample;
  const Masks& spec = v.net.masks[op.masks];
  const float* masks = v.call.masks_of(op, v.member_number, sample);
  const bool has_residual = op.sources.size() > 1;

  float unit_mask(Index u) const { return is_live(masks[u], op.cutoff) ? masks[u] : 0; }

  void forward() const {
    const Rows out = v.start_value(value), z = v.spare(value);
    if (spec.per_row()) {
      to_unit_major(masks, v.member.batch, width, {0, v.columns}, units, z);
      return v.write(out, width, [&](Index u) FASTSB_LAMBDA {
        return [y = x(u), mask = z(u), cutoff = op.cutoff](Index b)
                   FASTSB_LAMBDA { return load(y + b) * apply_cutoff(load(mask + b), cutoff); };
      });
    }
    const ListedRows h = v.source(op, has_residual);
    v.write(out, width, [&](Index u) FASTSB_LAMBDA {
      const float mask = unit_mask(u), kept = has_residual ? 1 - op.a * mask : 0;
      return [=, y = mask == 0 ? h(u) : x(u), state = h(u)](Index b)
                 FASTSB_LAMBDA { return fma(load(y + b), splat(mask), load(state + b) * kept); };
    });
  }

  void backward() const {
    const Rows g = v.slot(value).gradient, z = v.spare(value);
    float* grad_masks = spec.learns() ? v.call.masks[op.masks].grads.data() +
                                            v.call.mask_offset(op, v.member_number, sample)
                                      : nullptr;
    if (spec.per_row()) {
      v.add_gradient(input, [&](Index u) FASTSB_LAMBDA {
        return [d = g(u), mask = z(u), cutoff = op.cutoff](Index b)
                   FASTSB_LAMBDA { return load(d + b) * apply_cutoff(load(mask + b), cutoff); };
      });
      if (!grad_masks) return;
      v.write(z, width, [&](Index u) {
        return [d = g(u), y = x(u), mask = z(u), cutoff = op.cutoff](Index b) {
          return abs(load(mask + b)) <= cutoff ? Vec{} : load(d + b) * load(y + b);
        };
      });
      return to_row_major(grad_masks, v.member.batch, width, {0, v.columns}, units, z);
    }
    const ListedRows h = v.source(op, has_residual);
    for (Index u = units.begin; grad_masks && u < units.end; ++u) {
      if (!is_live(masks[u], op.cutoff)) continue;
      grad_masks[u] = v.row_sum([d = g(u), y = x(u), state = h(u), a = op.a](Index b) {
        return load(d + b) * (load(y + b) - a * load(state + b));
      });
    }
    scale_gradient(input, g, [&](Index u) { return unit_mask(u); });
    if (!has_residual) return;
    scale_gradient(op.sources[1], g, [&](Index u) { return 1 - op.a * unit_mask(u); });
  }
};

}  // namespace

void run_forward(const Values& values, Index operation, float* moments) {
  Passes{values, operation + 1}.forward(moments);
}

void run_backward(const Values& values, Index operation, const float* moments) {
  Passes{values, operation + 1}.backward(moments);
}

void partial_linear_forward(const Values& values, const Path& path) {
  PartialLinear{{values, path.partial_linear + 1}, path.live}.forward();
}

void partial_linear_backward(const Values& values, const Path& path) {
  PartialLinear{{values, path.partial_linear + 1}, path.live}.backward();
}

void mask_forward(const Values& values, Index operation, Index sample) {
  MaskPasses{{values, operation + 1}, sample}.forward();
}

void mask_backward(const Values& values, Index operation, Index sample) {
  MaskPasses{{values, operation + 1}, sample}.backward();
}

}  // namespace fastsb::FASTSB_ISA
