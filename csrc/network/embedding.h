// The estimators' features: whitened and jittered numbers, and values read between a table's knots.
#pragma once

#include "network/call.h"
#include "sampling/noise.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

// Holds what the members share of a batch: its dense features, and for each row and entry of
// Embedding::knots a row of the table, with the shares of that and the next.
struct EmbeddedBatch {
  const Embedding& spec;
  Rows dense;
  float* shares;
  std::int32_t* knots;

  EmbeddedBatch(const NetworkCall& call, float* start)
      : spec(call.net.embedding),
        dense{start + call.dense, round_up(spec.dense, kRowGrain)},
        shares(start + call.shares),
        knots(reinterpret_cast<std::int32_t*>(start + call.knots)) {}

  void read(const Batch& batch, Index inputs) const {
    const Index n = spec.dense, count = spec.knots.size();
    for (Index b = 0; b < batch.rows; ++b) {
      const float* x = batch.x + batch.row(b) * inputs;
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

  // Writes a row's features in order, as whole vectors. `table` points at a member's first channel.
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

}  // namespace fastsb::FASTSB_ISA
