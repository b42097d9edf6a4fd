// Gaussian weights behind gates: draws and KL divergence, each in one pass over the parameters.
// A thread takes whole blocks, and vectors run along the inputs. The noise is sample 0 of the
// Philox stream for the gates, which backward regenerates, and sample 1 for the weights, which is
// kept.
#include <vector>

#include "entry_points.h"
#include "parallel.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr Index kRun = 1024;  // inputs at a time, so that their gates stay in L1

// Calls body(k, j, n) for runs of n inputs from j on. One thread sees all of block k, in order.
template <class Body>
void for_runs(const GatedWeights& w, int threads, Body body) {
  parallel(useful_threads(threads, w.blocks * w.rows * w.inputs, 8192), [&](Team team) {
    const Range mine = team.share(w.blocks);
    for (Index k = mine.begin; k < mine.end; ++k) {
      for (Index j = 0; j < w.inputs; j += kRun) body(k, j, std::min(kRun, w.inputs - j));
    }
  });
}

Index offset(const GatedWeights& w, Index k, Index row, Index j) {
  return (k * w.rows + row) * w.inputs + j;
}

// The logits of a run, where one gate may serve the whole block.
FASTSB_INLINE Vec logits_at(const GatedWeights& w, Index k, Index j, Index left) {
  return w.gates == 1 ? splat(w.logits[k]) : load(w.logits + k * w.gates + j, left);
}

// The gates of a run and, with Slopes, their derivatives.
template <bool Slopes>
void draw_gates(const GatedWeights& w, const GateNoise& noise, Index k, Index j, Index n, float* z,
                float* slope) {
  const Index padded = round_up(n, kLanes);
  if (w.gates == 0) return void(std::fill_n(z, padded, 1.0f));
  const bool shared = w.gates == 1, hard = noise.hard;
  const Index count = shared ? 1 : n;
  const float inverse_temperature = 1 / noise.temperature;
  const float* logits = w.logits + (shared ? k : k * w.gates + j);
  alignas(64) float e[kRun];
  fill_logistic(noise.seed, 0, logits - w.logits, count, z);
  for_vectors(count, [&](Index i, Index left) FASTSB_LAMBDA {
    store(z + i, (load(logits + i, left) + load(z + i)) * inverse_temperature);
  });
  fill_odds(z, count, e);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = load(z + i);
    const Odds odds(x, load(e + i));
    store(z + i, hard ? (x > 0.0f ? splat(1) : x <= 0.0f ? Vec{} : x) : odds.on());
    if constexpr (Slopes) store(slope + i, odds.slope() * inverse_temperature);
  }
  if (shared) std::fill_n(z + 1, padded - 1, z[0]);
}

// KL(N(mean, std^2) || N(0, 1))
FASTSB_INLINE Vec weight_kl(Vec mean, Vec log_std, Vec variance) {
  return fma(fma(mean, mean, variance - 1.0f), splat(0.5f), -log_std);
}

}  // namespace

void gated_weights_forward(const GatedWeights& w, const GateNoise& noise, float* out,
                           float* spreads, int threads) {
  for_runs(w, threads, [&](Index k, Index j, Index n) {
    alignas(64) float z[kRun];
    draw_gates<false>(w, noise, k, j, n, z, nullptr);
    for (Index row = 0; row < w.rows; ++row) {
      const Index at = offset(w, k, row, j);
      const float *mean = w.mean + at, *log_std = w.log_std + at;
      for_normals(noise.seed, 1, at, n, {w.mean, w.log_std, out, spreads},
                  [&](Index i, Vec normal, Index left) FASTSB_LAMBDA {
                    const Vec spread = exp(load(log_std + i, left)) * normal;
                    const Vec weight = load(mean + i, left) + spread;
                    store(spreads + at + i, spread, left);
                    store(out + at + i, weight * load(z + i), left);
                  });
    }
  });
}

void gated_weights_backward(const GatedWeights& w, const GateNoise& noise, const float* grad_out,
                            const float* spreads, const GatedGrads& grads, int threads) {
  if (w.gates == 1 && !grads.adds) std::fill_n(grads.logits, w.blocks, 0.0f);
  const auto put = [adds = grads.adds](float* target, Vec v, Index left)
                       FASTSB_LAMBDA { store(target, adds ? load(target, left) + v : v, left); };
  for_runs(w, threads, [&](Index k, Index j, Index n) {
    alignas(64) float z[kRun], slope[kRun], grad_z[kRun];
    draw_gates<true>(w, noise, k, j, n, z, slope);
    std::fill_n(grad_z, round_up(n, kLanes), 0.0f);
    for (Index row = 0; row < w.rows; ++row) {
      const Index at = offset(w, k, row, j);
      const float *means = w.mean + at, *own = spreads + at, *upstream = grad_out + at;
      float *grad_mean = grads.mean + at, *grad_log_std = grads.log_std + at;
      for_vectors(n, [&](Index i, Index left) FASTSB_LAMBDA {
        const Vec spread = load(own + i, left), weight = load(means + i, left) + spread;
        const Vec g = load(upstream + i, left), gated = g * load(z + i);
        put(grad_mean + i, gated, left);
        put(grad_log_std + i, gated * spread, left);
        store(grad_z + i, fma(g, weight, load(grad_z + i)));
      });
    }
    if (w.gates == 1) {
      double total = 0;
      for (Index i = 0; i < n; i += kLanes) total += sum(load(grad_z + i));
      grads.logits[k] += total * slope[0];
    } else if (w.gates) {
      for (Index i = 0; i < n; i += kLanes) {
        put(grads.logits + k * w.gates + j + i, load(grad_z + i) * load(slope + i), n - i);
      }
    }
  });
}

// A logit's gradient is p (1 - p) (logit - logit pi + the KL of its weights, if weighted).
void gated_kl(const GatedWeights& w, const float* prior, bool weighted, float weight, float* kl,
              const GatedGrads& grads, float* grad_prior, int threads) {
  struct Sums {
    double open, closed, weights, rest;  // p, 1 - p, the weights' KL, and the other terms of the KL
  };
  std::vector<Sums> sums(w.blocks);
  const auto prior_logit = [&](Index k) { return prior[k] - prior[w.blocks + k]; };
  const bool gated = weighted && w.gates;
  for_runs(w, threads, [&](Index k, Index j, Index n) {
    alignas(64) float on[kRun], off[kRun], terms[kRun];
    alignas(64) float logits[kRun];
    if (w.gates) {
      for_vectors(n, [&](Index i, Index left) { store(logits + i, logits_at(w, k, j + i, left)); });
      fill_odds(logits, n, off);
    }
    for (Index i = 0; w.gates && i < n; i += kLanes) {
      const Odds odds(load(logits + i), load(off + i));
      store(on + i, odds.on()), store(off + i, odds.off());
    }
    std::fill_n(terms, round_up(n, kLanes), 0.0f);
    for (Index row = 0; row < w.rows; ++row) {
      const Index at = offset(w, k, row, j);
      const float *means = w.mean + at, *log_std = w.log_std + at;
      float *grad_mean = grads.mean + at, *grad_log_std = grads.log_std + at;
      for_vectors(n, [&, weight](Index i, Index left) FASTSB_LAMBDA {
        const Vec mean = load(means + i, left), s = load(log_std + i, left);
        const Vec variance = exp(s + s), scale = gated ? load(on + i) * weight : splat(weight);
        store(grad_mean + i, scale * mean, left);
        store(grad_log_std + i, scale * (variance - 1.0f), left);
        store(terms + i, load(terms + i) + weight_kl(mean, s, variance));
      });
    }
    Sums& own = sums[k];
    if (w.gates <= 1 || !gated) own.weights += total(terms, n);
    if (w.gates <= 1) return;
    own.open += total(on, n), own.closed += total(off, n);
    for_vectors(n, [&, weight, pi = prior_logit(k), grad = grads.logits + k * w.gates + j](
                       Index i, Index left) FASTSB_LAMBDA {
      const Vec logit = load(logits + i), weights = gated ? load(terms + i) : Vec{};
      const Vec p = load(on + i), q = load(off + i);
      store(grad + i, p * q * (logit - pi + weights) * weight, left);
      store(terms + i, fma(p, weights, -abs(logit) * (p > q ? q : p)));
      store(on + i, p > q ? p : q);
    });
    for (Index i = 0; i < n; i += kLanes) store(terms + i, load(terms + i) + log(load(on + i)));
    own.rest += total(terms, n);
  });
  double all = 0;
  for (Index k = 0; k < w.blocks; ++k) {
    Sums& own = sums[k];
    if (w.gates == 1) {
      const Vec logit = splat(w.logits[k]);
      const Odds odds(logit);
      own.open = odds.on()[0], own.closed = odds.off()[0], own.rest = -odds.entropy(logit)[0];
      const double pull = w.logits[k] - prior_logit(k) + (gated ? own.weights : 0);
      store(grads.logits + k, splat(own.open * own.closed * pull * weight), 1);
      if (gated) own.weights *= own.open;
    }
    grad_prior[k] = -weight * own.open, grad_prior[w.blocks + k] = -weight * own.closed;
    all += own.weights + own.rest - own.open * prior[k] - own.closed * prior[w.blocks + k];
  }
  *kl = static_cast<float>(weight * all);
}

}  // namespace fastsb::FASTSB_ISA
