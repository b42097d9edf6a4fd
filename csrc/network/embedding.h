// The estimators' features: whitened and jittered numbers, and values read between a table's knots.
#pragma once

#include "network/network.h"
#include "sampling/noise.h"
#include "simd/gemm.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

// What the members share of a batch: its dense features, and for each row and entry of
// Embedding::knots a row of the table, with the shares of that and the next.
struct EmbeddedBatch {
  const Embedding& spec;
  Rows dense;
  float* shares;
  std::int32_t* knots;

  EmbeddedBatch(const Embedding& spec, const NetworkScratch& at, float* start)
      : spec(spec),
        dense{start + at.dense, round_up(spec.dense, kRowGrain)},
        shares(start + at.shares),
        knots(reinterpret_cast<std::int32_t*>(start + at.knots)) {}

  void read(const float* x, Index rows, Index inputs) const {
    const Index n = spec.dense, count = spec.knots.size();
    for (Index b = 0; b < rows; ++b, x += inputs) {
      for (Index j = 0; j < n; j += kLanes) {
        Vec v = spec.whitener ? Vec{} : load(x + j, n - j);
        for (Index i = 0; spec.whitener && i < n; ++i) {
          v = fma(splat(x[i]), load(spec.whitener + i * n + j, n - j), v);
        }
        store(dense(b) + j, v);
      }
      for (Index k = 0; k < count; ++k) {
        const Knots& own = spec.knots[k];
        const float position = x[own.column] * own.stretch;
        const int low = position >= own.last ? own.last : position > 0 ? position : 0;
        const float beyond = position - low;
        knots[b * count + k] = own.first + low;
        shares[2 * (b * count + k)] = (1 - beyond) * own.strength;
        shares[2 * (b * count + k) + 1] = beyond * own.strength;
      }
    }
  }

  // Dropout is sample 0 of the Philox stream, and jitter sample 1, each by flat position.
  void add_noise(std::uint64_t seed, Index rows, float* buffer) const {
    const Index n = spec.dense, count = spec.knots.size();
    const auto keep = [=](Index i, Vec v, Index) { store(buffer + i, v); };
    for_uniforms(seed, 0, 0, rows * count * 2, keep);
    for (Index k = 0; k < count; ++k) {
      const float dropout = spec.knots[k].dropout, scale[] = {0, 1 / spec.knots[k].divisor};
      for (Index i = 2 * k; i < 2 * rows * count; i += 2 * count) {
        shares[i] *= scale[buffer[i] >= dropout], shares[i + 1] *= scale[buffer[i + 1] >= dropout];
      }
    }
    if (spec.jitter == 0) return;
    for_normals(seed, 1, 0, rows * n, {buffer}, keep);
    for (Index b = 0; b < rows; ++b) {
      for (Index j = 0; j < n; j += kLanes) {
        const Vec noise = load(buffer + b * n + j, n - j);
        store(dense(b) + j, fma(noise, splat(spec.jitter), load(dense(b) + j)));
      }
    }
  }

  // A row's features, written in order as whole vectors. `table` is a member's first channel.
  FASTSB_INLINE void features(Index row, const float* table, Index step, float* out) const {
    for (Index j = 0; j < spec.dense; j += kLanes) store(out + j, load(dense(row) + j));
    const Index channels = spec.channels, grids = spec.grids, count = spec.knots.size();
    const std::int32_t* knot = knots + row * count;
    const float* share = shares + 2 * row * count;
    out += spec.dense;
    for (Index k = 0; k < count; k += grids, out += channels) {
      for (Index c = 0; c < channels; c += kLanes) {
        Vec v{};
        for (Index i = k; i < k + grids; ++i) {
          const float* low = table + knot[i] * step + c;
          v = fma(splat(share[2 * i]), load(low, channels - c), v);
          v = fma(splat(share[2 * i + 1]), load(low + step, channels - c), v);
        }
        store(out + c, v);
      }
    }
  }

  // Adds what the gradient of a row's features gives the table's, whose rows are whole vectors.
  FASTSB_INLINE void add_gradient(Index row, const float* grad, Rows table) const {
    const Index channels = spec.channels, grids = spec.grids, count = spec.knots.size();
    const std::int32_t* knot = knots + row * count;
    const float* share = shares + 2 * row * count;
    grad += spec.dense;
    for (Index k = 0; k < count; k += grids, grad += channels) {
      for (Index c = 0; c < channels; c += kLanes) {
        const Vec v = load(grad + c, channels - c);
        for (Index i = k; i < k + grids; ++i) {
          float *low = table(knot[i]) + c, *high = low + table.stride;
          store(low, fma(splat(share[2 * i]), v, load(low)));
          store(high, fma(splat(share[2 * i + 1]), v, load(high)));
        }
      }
    }
  }
};

// A member's input weight (features, width) times each input's gain, as a layer's (width,
// features).
struct GainedWeight {
  const Network& net;
  Index member;
  Rows padded;  // (features, width), in scratch memory

  Index features() const { return net.embedding.features(); }
  Index offset(Index feature) const { return (member * features() + feature) * net.width; }
  Index gain_of(Index feature) const {
    const Embedding& spec = net.embedding;
    const Index input =
        feature < spec.dense ? feature : spec.dense + (feature - spec.dense) / spec.channels;
    return member * (spec.dense + spec.columns()) + input;
  }
  float gain(Index feature) const {
    return net.values.log_gain ? std::exp(net.values.log_gain[gain_of(feature)]) : 1;
  }

  void write(float* out) const {
    for (Index f = 0, n = net.width; f < features(); ++f) {
      const float *source = net.values.input.weight + offset(f), factor = gain(f);
      for (Index u = 0; u < n; u += kLanes) store(padded(f) + u, load(source + u, n - u) * factor);
    }
    to_row_major(out, net.width, features(), {0, padded.stride}, {0, features()}, padded);
  }

  void set_gradients(const float* grad, const NetworkArrays& grads) const {
    to_unit_major(grad, net.width, features(), {0, padded.stride}, {0, features()}, padded);
    for (Index f = 0, n = net.width; f < features(); ++f) {
      const float *values = net.values.input.weight + offset(f), factor = gain(f);
      Vec total{};
      for (Index u = 0; u < n; u += kLanes) {
        const Vec v = load(padded(f) + u) * factor;
        store(grads.input.weight + offset(f) + u, v, n - u);
        total = fma(v, load(values + u, n - u), total);
      }
      if (grads.log_gain) grads.log_gain[gain_of(f)] += sum(total);
    }
  }
};

}  // namespace fastsb::FASTSB_ISA
