// Optimiser steps on the leading layers of a packed parameter, with a step count for each layer.
#include "entry_points.h"
#include "parallel.h"
#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {
namespace {

// Calls rule(step)(offset, left) for each vector of each layer.
template <class Rule>
void for_layers(const Update& u, int threads, Rule rule) {
  for (Index k = 0; k < u.layers; ++k) ++u.steps[k];
  parallel(useful_threads(threads, u.layers * u.size, 16384), [&](Team team) {
    const Range mine = team.share(u.size, kLanes);
    for (Index k = 0; k < u.layers; ++k) {
      const auto apply = rule(u.steps[k]);
      for (Index i = mine.begin; i < mine.end; i += kLanes) apply(k * u.size + i, mine.end - i);
    }
  });
}

// The moments of a dead unit decay for ever, and subnormal arithmetic is slow on many CPUs.
FASTSB_INLINE Vec flush(Vec v) { return abs(v) < 1e-36f ? Vec{} : v; }

}  // namespace

void adamw(const Update& u, int threads) {
  for_layers(u, threads, [&](double step) {
    const float keep = 1 - u.lr * u.weight_decay, eps = u.eps;
    const float rate1 = 1 - u.beta1, beta2 = u.beta2, rate2 = 1 - u.beta2;
    const float lr = u.lr / (1 - std::pow(u.beta1, step));
    const float unbias = 1 / std::sqrt(1 - std::pow(u.beta2, step));
    return [=](Index i, Index left) FASTSB_LAMBDA {
      const Vec g = load(u.grad + i, left), before = load(u.first + i, left);
      const Vec m = flush(fma(g - before, splat(rate1), before));
      const Vec v = flush(fma(g * rate2, g, load(u.second + i, left) * beta2));
      const Vec move = m * lr / fma(sqrt(v), splat(unbias), splat(eps));
      store(u.first + i, m, left);
      store(u.second + i, v, left);
      store(u.param + i, fma(load(u.param + i, left), splat(keep), -move), left);
    };
  });
}

// beta1 is the momentum.
void sgd(const Update& u, int threads) {
  for_layers(u, threads, [&](double) {
    const Vec lr = splat(u.lr), decay = splat(u.weight_decay), momentum = splat(u.beta1);
    return [=](Index i, Index left) FASTSB_LAMBDA {
      const Vec p = load(u.param + i, left), g = fma(p, decay, load(u.grad + i, left));
      const Vec m = flush(fma(load(u.first + i, left), momentum, g));
      store(u.first + i, m, left);
      store(u.param + i, fma(m, -lr, p), left);
    };
  });
}

}  // namespace fastsb::FASTSB_ISA
