// Local winner-take-all on planes, one for each competitor, in which a lane is a block. The Philox
// sample is the competitor. Two competitors need only sample 0, as the difference of two Gumbel
// variables is logistic.
#pragma once

#include "lwta/winner.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {

constexpr Index kLongestRun = 512;

// The planes of noise that a block of `size` competitors needs.
constexpr Index noise_planes(Index size) { return size == 2 ? 1 : size; }

// Writes one plane's noise for the blocks [first, first + n), padded to whole vectors.
inline void fill_winner_noise(std::uint64_t seed, Index size, Index plane, Index first, Index n,
                              float* out) {
  if (size == 2) return fill_logistic(seed, 0, first, n, out);
  for_uniforms(seed, plane, first, n,
               [=](Index i, Vec u, Index) FASTSB_LAMBDA { store(out + i, gumbel(u)); });
}

// A run of n blocks, at most kLongestRun. In every array the planes lie `stride` apart, and are
// padded to whole vectors.
struct Competition {
  const float *h, *noise;
  Index size, stride, n;
  float temperature;
  bool scaled;  // The output is the draw times h.
  float* work;  // More than two competitors need room for two sets of planes.
};

// Writes softmax(scale x) of one vector of blocks, whose planes are `stride` apart, and returns
// what its logarithm falls short of scale (x - top). `x` and `p` may be the same.
FASTSB_INLINE Vec softmax(const float* x, float scale, Index size, Index stride, float* p,
                          Vec& top) {
  top = load(x);
  for (Index u = 1; u < size; ++u) top = load(x + u * stride) > top ? load(x + u * stride) : top;
  Vec all{};
  for (Index u = 0; u < size; ++u) {
    const Vec e = exp_negative((load(x + u * stride) - top) * scale);
    store(p + u * stride, e), all += e;
  }
  const Vec inverse = 1.0f / all;
  for (Index u = 0; u < size; ++u) store(p + u * stride, load(p + u * stride) * inverse);
  return log(all);
}

// The planes xi of the draw and q = softmax(h), and for each block the mean of h under q, which is
// top + excess, and the sum of q ln q.
struct Posterior {
  float *xi, *q;
  alignas(64) float top[kLongestRun], excess[kLongestRun], negentropy[kLongestRun];

  explicit Posterior(const Competition c) : xi(c.work), q(c.work + c.size * c.stride) {
    for (Index i = 0; i < c.n; i += kLanes) {
      for (Index at = i; at < c.size * c.stride; at += c.stride) {
        store(xi + at, load(c.h + at) + load(c.noise + at));
      }
      Vec most, mean{};
      softmax(xi + i, 1 / c.temperature, c.size, c.stride, xi + i, most);
      const Vec log_all = softmax(c.h + i, 1, c.size, c.stride, q + i, most);
      for (Index at = i; at < c.size * c.stride; at += c.stride) {
        mean = fma(load(q + at), load(c.h + at) - most, mean);
      }
      store(top + i, most), store(excess + i, mean), store(negentropy + i, mean - log_all);
    }
  }
};

// For two competitors, holds the first one's lead, and that lead plus noise divided by the
// temperature.
struct PairOdds {
  alignas(64) float lead[kLongestRun], noisy[kLongestRun];
  alignas(64) float of_lead[kLongestRun], of_noisy[kLongestRun];

  explicit PairOdds(const Competition c) {
    const float inverse_temperature = 1 / c.temperature;
    for (Index i = 0; i < c.n; i += kLanes) {
      // A backward pass reads these from main memory, in runs too short for the hardware to
      // foresee.
      for (const float* plane : {c.h, c.h + c.stride, c.noise}) {
        __builtin_prefetch(plane + i + 2 * kLongestRun);
      }
      const Vec ahead = load(c.h + i) - load(c.h + c.stride + i);
      const Vec drawn = (ahead + load(c.noise + i)) * inverse_temperature;
      store(lead + i, ahead), store(of_lead + i, exp_negative(-abs(ahead)));
      store(noisy + i, drawn), store(of_noisy + i, exp_negative(-abs(drawn)));
    }
  }

  FASTSB_INLINE Odds posterior(Index i) const { return {load(lead + i), load(of_lead + i)}; }
  FASTSB_INLINE Odds draw(Index i) const { return {load(noisy + i), load(of_noisy + i)}; }
};

// Writes the relaxed winners to `out`, which may be h. Returns each lane's sum of the blocks' KL.
inline Vec relax_winners(const Competition c, float* out) {
  Vec kl{};
  if (c.size == 2) {
    // A pair's KL is ln(2 p) - |lead| (1 - p), where p is the likelier one's probability. The
    // factors 2 p lie in [1, 2], so 32 of them can share one logarithm.
    const PairOdds odds(c);
    for (Index i = 0; i < c.n;) {
      Vec product = splat(1), shortfall{};
      for (const Index end = std::min(i + 32 * kLanes, c.n); i < end; i += kLanes) {
        const Odds q = odds.posterior(i), xi = odds.draw(i);
        product *= first_lanes(q.likelier + q.likelier, c.n - i, 1);
        shortfall += first_lanes(abs(load(odds.lead + i)) * q.e * q.likelier, c.n - i);
        const Vec a = load(c.h + i), b = load(c.h + c.stride + i);
        store(out + i, c.scaled ? a * xi.on() : xi.on());
        store(out + c.stride + i, c.scaled ? b * xi.off() : xi.off());
      }
      kl += log(product) - shortfall;
    }
    return kl;
  }
  const Posterior p(c);
  const float log_size = std::log(static_cast<double>(c.size));
  for (Index i = 0; i < c.n; i += kLanes) {
    kl += first_lanes(load(p.negentropy + i) + log_size, c.n - i);
    for (Index at = i; at < c.size * c.stride; at += c.stride) {
      store(out + at, c.scaled ? load(c.h + at) * load(p.xi + at) : load(p.xi + at));
    }
  }
  return kl;
}

// Replaces the output's gradient g by that of h. With a the gradient of xi, it is
// xi (a - <xi, a>) / temperature + grad_kl q (h - <q, h>), and g xi more if the output is scaled.
inline void relax_winners_backward(const Competition c, Vec grad_kl, float* g) {
  const float inverse_temperature = 1 / c.temperature;
  const auto grad_xi = [&](Index at) FASTSB_LAMBDA {
    return c.scaled ? load(g + at) * load(c.h + at) : load(g + at);
  };
  const auto direct = [&](Index at, Vec xi)
                          FASTSB_LAMBDA { return c.scaled ? load(g + at) * xi : Vec{}; };
  if (c.size == 2) {
    const PairOdds odds(c);
    for (Index i = 0; i < c.n; i += kLanes) {
      const Index j = c.stride + i;
      const Odds xi = odds.draw(i);
      const Vec through = (grad_xi(i) - grad_xi(j)) * xi.slope() * inverse_temperature;
      const Vec shift = fma(odds.posterior(i).slope(), load(odds.lead + i) * grad_kl, through);
      store(g + i, direct(i, xi.on()) + shift), store(g + j, direct(j, xi.off()) - shift);
    }
    return;
  }
  const Posterior p(c);
  for (Index i = 0; i < c.n; i += kLanes) {
    Vec mean{};
    for (Index at = i; at < c.size * c.stride; at += c.stride) {
      mean = fma(load(p.xi + at), grad_xi(at), mean);
    }
    for (Index at = i; at < c.size * c.stride; at += c.stride) {
      const Vec xi = load(p.xi + at), centred = load(c.h + at) - load(p.top + i);
      const Vec pull = load(p.q + at) * (centred - load(p.excess + i)) * grad_kl;
      store(g + at, fma(xi * inverse_temperature, grad_xi(at) - mean, direct(at, xi) + pull));
    }
  }
}

// Copies `values` to `out` where h is the largest of its block, and writes zeros elsewhere.
inline void keep_largest(const float* h, Index size, Index stride, Index n, const float* values,
                         float* out) {
  for (Index i = 0; i < n; i += kLanes) {
    Vec best = load(h + i);
    Ints winner{};
    for (int u = 1; u < size; ++u) {
      const Vec rival = load(h + u * stride + i);
      const Ints better = beats(rival, best);
      best = better ? rival : best, winner = better ? Ints{} + u : winner;
    }
    for (int u = 0; u < size; ++u) {
      store(out + u * stride + i, winner == u ? load(values + u * stride + i) : Vec{});
    }
  }
}

}  // namespace fastsb::FASTSB_ISA
