// Gaussian weights behind gates. One pass over the parameters draws them, and one more gives the KL
// divergence and every gradient. A thread takes whole blocks, and vectors run along the inputs.
// The noise is sample 0 of the Philox stream for the gates, and sample 1 for the weights.
#include <vector>

#include "entry_points.h"
#include "parallel.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {
namespace {

// This many inputs are processed together, so that their gates stay in L1.
constexpr Index kRun = 1024;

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

// The gates of a run and, in the backward pass, their derivatives.
template <bool Backward>
void draw_gates(const GatedWeights& w, const GateNoise& noise, Index k, Index j, Index n, float* z,
                float* slope) {
  const Index padded = round_up(n, kLanes);
  if (w.gates == 0) return void(std::fill_n(z, padded, 1.0f));
  const bool shared = w.gates == 1, hard = noise.hard;
  const Index count = shared ? 1 : n, first = shared ? k : k * w.gates + j;
  const float inverse_temperature = 1 / noise.temperature, *logits = w.logits + first;
  float* kept = noise.kept ? noise.kept + first : nullptr;
  const float* logistic = Backward && kept ? kept : z;
  if (logistic == z) fill_logistic(noise.seed, 0, first, count, z);
  alignas(64) float e[kRun];
  for_vectors(count, [&](Index i, Index left) FASTSB_LAMBDA {
    const Vec drawn = load(logistic + i, left);
    if (!Backward && kept) store(kept + i, drawn, left);
    store(z + i, (load(logits + i, left) + drawn) * inverse_temperature);
  });
  fill_odds(z, count, e);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = load(z + i);
    const Odds odds(x, load(e + i));
    store(z + i, hard ? (x > 0.0f ? splat(1) : x <= 0.0f ? Vec{} : x) : odds.on());
    if constexpr (Backward) store(slope + i, odds.slope() * inverse_temperature);
  }
  if (shared) std::fill_n(z + 1, padded - 1, z[0]);
}

// Returns KL(N(mean, std^2) || N(0, 1)).
FASTSB_INLINE Vec weight_kl(Vec mean, Vec log_std, Vec variance) {
  return fma(fma(mean, mean, variance - 1.0f), splat(0.5f), -log_std);
}

// One block's sums.
struct BlockSums {
  double open, closed;  // These are the sums of its gates' p and 1 - p.
  double weights;       // This is the KL of its weights, unless `gates` includes that.
  double gates;         // This is the KL of its gates, but for the prior's terms.
  double grad_logit;    // This is the gradient through the draw of a gate on the whole block.
};

// The gradients of a run's weights and gates: through a draw, of the KL, or both.
template <bool Draws, bool Diverges>
struct RunGradients {
  const GatedWeights w;
  const GatedDraw draw;
  const GatedKl kl;
  const Index k, j, n;
  const bool weighted = kl.weighted && w.gates;
  // For each input: the drawn gate, its derivative and its gradient; the gate's two probabilities;
  // and the KL of the input's weights.
  alignas(64) float z[kRun], slope[kRun], grad_z[kRun], on[kRun], off[kRun], weights_kl[kRun];

  RunGradients(const GatedWeights& w, const GatedDraw* draw, const GatedKl* kl, Index k, Index j,
               Index n)
      : w(w), draw(Draws ? *draw : GatedDraw{}), kl(Diverges ? *kl : GatedKl{}), k(k), j(j), n(n) {
    if constexpr (Draws) {
      draw_gates<true>(w, draw->noise, k, j, n, z, slope);
      std::fill_n(grad_z, round_up(n, kLanes), 0.0f);
    }
    if constexpr (Diverges) {
      std::fill_n(weights_kl, round_up(n, kLanes), 0.0f);
      if (w.gates) find_probabilities();
    }
  }

  void find_probabilities() {
    for_vectors(n, [&](Index i, Index left) { store(on + i, logits_at(w, k, j + i, left)); });
    fill_odds(on, n, off);
    for (Index i = 0; i < n; i += kLanes) {
      const Odds odds(load(on + i), load(off + i));
      store(on + i, odds.on()), store(off + i, odds.off());
    }
  }

  void write_row(Index row, const GatedGrads grads) {
    const Index at = offset(w, k, row, j);
    for_vectors(n, [&](Index i, Index left) FASTSB_LAMBDA {
      const Vec mean = load(w.mean + at + i, left);
      Vec grad_mean{}, grad_log_std{};
      if constexpr (Diverges) {
        const Vec log_std = load(w.log_std + at + i, left), variance = exp(log_std + log_std);
        const Vec scale = weighted ? load(on + i) * kl.weight : splat(kl.weight);
        grad_mean = scale * mean, grad_log_std = scale * (variance - 1.0f);
        store(weights_kl + i, load(weights_kl + i) + weight_kl(mean, log_std, variance));
      }
      if constexpr (Draws) {
        const Vec spread = load(draw.spreads + at + i, left);
        const Vec upstream = load(draw.grad_out + at + i, left), gated = upstream * load(z + i);
        grad_mean += gated, grad_log_std += gated * spread;
        store(grad_z + i, fma(upstream, mean + spread, load(grad_z + i)));
      }
      store(grads.mean + at + i, grad_mean, left);
      store(grads.log_std + at + i, grad_log_std, left);
    });
  }

  // This is for a gate on each input. The KL's gradient for a logit is p (1 - p) (logit - logit
  // pi), and the KL of its weights joins the last factor if it is weighted.
  void write_gates(float* grad_logits, BlockSums& sums) {
    const Index first = k * w.gates + j;
    const float prior_logit = Diverges ? kl.prior[k] - kl.prior[w.blocks + k] : 0;
    if constexpr (Diverges) sums.open += total(on, n), sums.closed += total(off, n);
    for_vectors(n, [&](Index i, Index left) FASTSB_LAMBDA {
      Vec grad = Draws ? load(grad_z + i) * load(slope + i) : Vec{};
      if constexpr (Diverges) {
        const Vec logit = load(w.logits + first + i, left), p = load(on + i), q = load(off + i);
        const Vec weights = weighted ? load(weights_kl + i) : Vec{};
        grad += p * q * (logit - prior_logit + weights) * kl.weight;
        store(weights_kl + i, fma(p, weights, -abs(logit) * (p > q ? q : p)));
        store(on + i, first_lanes(p > q ? p : q, left, 1));
      }
      store(grad_logits + first + i, grad, left);
    });
    if constexpr (Diverges) {
      // The likelier outcomes' probabilities are at least a half, so 64 can share one logarithm.
      for (Index i = 0; i < n;) {
        Vec product = splat(1);
        for (const Index end = std::min(i + 64 * kLanes, n); i < end; i += kLanes) {
          product *= load(on + i);
        }
        sums.gates += sum(log(product));
      }
      sums.gates += total(weights_kl, n);
    }
  }

  void write(const GatedGrads& grads, BlockSums& sums) {
    for (Index row = 0; row < w.rows; ++row) write_row(row, grads);
    if (Diverges && (w.gates <= 1 || !weighted)) sums.weights += total(weights_kl, n);
    if (Draws && w.gates == 1) sums.grad_logit += total(grad_z, n) * slope[0];
    if (w.gates > 1) write_gates(grads.logits, sums);
  }
};

// Adds the terms of a gate on the whole of block k to the sums.
void add_block_gate(const GatedWeights& w, const GatedKl& kl, Index k, BlockSums& sums) {
  const Vec logit = splat(w.logits[k]);
  const Odds odds(logit);
  sums.open = odds.on()[0], sums.closed = odds.off()[0], sums.gates = -odds.entropy(logit)[0];
  const float prior_logit = kl.prior[k] - kl.prior[w.blocks + k];
  const double pull = w.logits[k] - prior_logit + (kl.weighted ? sums.weights : 0);
  sums.grad_logit += sums.open * sums.closed * pull * kl.weight;
  if (kl.weighted) sums.weights *= sums.open;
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

void gated_gradients(const GatedWeights& w, const GatedDraw* draw, const GatedKl* kl,
                     const GatedGrads& grads, int threads) {
  std::vector<BlockSums> blocks(w.blocks);
  for_runs(w, threads, [&](Index k, Index j, Index n) {
    if (!kl) return RunGradients<true, false>(w, draw, kl, k, j, n).write(grads, blocks[k]);
    if (!draw) return RunGradients<false, true>(w, draw, kl, k, j, n).write(grads, blocks[k]);
    RunGradients<true, true>(w, draw, kl, k, j, n).write(grads, blocks[k]);
  });
  double all = 0;
  for (Index k = 0; k < w.blocks; ++k) {
    BlockSums& sums = blocks[k];
    if (kl && w.gates == 1) add_block_gate(w, *kl, k, sums);
    if (w.gates == 1) grads.logits[k] = static_cast<float>(sums.grad_logit);
    if (!kl) continue;
    const Index off = w.blocks + k;
    kl->grad_prior[k] = -kl->weight * sums.open, kl->grad_prior[off] = -kl->weight * sums.closed;
    all += sums.weights + sums.gates - sums.open * kl->prior[k] - sums.closed * kl->prior[off];
  }
  if (kl) *kl->value = static_cast<float>(kl->weight * all);
}

}  // namespace fastsb::FASTSB_ISA
