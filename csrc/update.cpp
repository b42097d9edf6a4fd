// Optimiser steps on the leading layers of packed parameters, with a step count for each layer.
#include "entry_points.h"
#include "parallel.h"
#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {
namespace {

// The moments of a dead unit decay for ever, and subnormal arithmetic is slow on many CPUs.
FASTSB_INLINE Vec flush(Vec v) { return abs(v) < 1e-36f ? Vec{} : v; }

// Caches 1 - beta^step for the last step that was asked for, which most slices share.
struct BiasCorrection {
  std::int64_t step = 0;
  double first, second;
};

void adamw(const Update u, const UpdateRule& rule, const BiasCorrection& bias, Range range) {
  const float keep = 1 - u.lr * u.weight_decay, eps = rule.eps;
  const float rate1 = 1 - rule.beta1, beta2 = rule.beta2, rate2 = 1 - rule.beta2;
  const float lr = u.lr / bias.first, unbias = 1 / std::sqrt(bias.second);
  for_vectors(range.size(), [=](Index i, Index left) FASTSB_LAMBDA {
    i += range.begin;
    const Vec g = load(u.grad + i, left), before = load(u.first + i, left);
    const Vec m = flush(fma(g - before, splat(rate1), before));
    const Vec v = flush(fma(g * rate2, g, load(u.second + i, left) * beta2));
    const Vec move = m * lr / fma(sqrt(v), splat(unbias), splat(eps));
    store(u.first + i, m, left);
    store(u.second + i, v, left);
    store(u.param + i, fma(load(u.param + i, left), splat(keep), -move), left);
  });
}

void sgd(const Update u, const UpdateRule& rule, Range range) {
  const Vec lr = splat(u.lr), decay = splat(u.weight_decay), momentum = splat(rule.beta1);
  for_vectors(range.size(), [=](Index i, Index left) FASTSB_LAMBDA {
    i += range.begin;
    const Vec p = load(u.param + i, left), g = fma(p, decay, load(u.grad + i, left));
    const Vec m = flush(fma(load(u.first + i, left), momentum, g));
    store(u.first + i, m, left);
    store(u.param + i, fma(m, -lr, p), left);
  });
}

}  // namespace

// Threads share each slice as a walk shares its units, so most values stay in one core's cache.
void update(const Update* updates, Index count, const UpdateRule& rule, int threads) {
  Index values = 0;
  for (const Update* u = updates; u < updates + count; ++u) {
    for (Index k = 0; k < u->layers; ++k) ++u->steps[k], values += u->size;
  }
  parallel(useful_threads(threads, values, 8192), [&](Team team) {
    BiasCorrection bias{};
    for (const Update* u = updates; u < updates + count; ++u) {
      const Range mine = team.share(u->size, 16);
      for (Index k = 0; k < u->layers && mine.size() > 0; ++k) {
        const Range part{k * u->size + mine.begin, k * u->size + mine.end};
        if (const std::int64_t step = u->steps[k]; rule.adam && step != bias.step) {
          bias = {step, 1 - std::pow(rule.beta1, step), 1 - std::pow(rule.beta2, step)};
        }
        rule.adam ? adamw(*u, rule, bias, part) : sgd(*u, rule, part);
      }
    }
  });
}

}  // namespace fastsb::FASTSB_ISA
