// Local winner-take-all. A run of blocks is copied into planes, one for each competitor, so that
// a lane is a block whatever the layout. The Philox sample is the competitor; two competitors
// need only sample 0, as the difference of two Gumbel variables is logistic.
#include <vector>

#include "entry_points.h"
#include "lwta/winner.h"
#include "parallel.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {
namespace {

template <int Half>
struct Unpair {
  static constexpr int lane(int i) { return 2 * i + Half; }
};
template <int Half>
struct Pair {
  static constexpr int lane(int i) { return Half * kLanes / 2 + i / 2 + (i & 1) * kLanes; }
};

Index run_length(const Blocks& c) { return std::clamp<Index>(2048 / c.size / 32 * 32, 32, 512); }
Index count_runs(const Blocks& c) { return ceil_div(c.outer * c.inner, run_length(c)); }

// The blocks [first, first + n), and working memory for sets of planes.
struct Run {
  const Blocks& c;
  Index number, first, n, stride;
  float* scratch;

  float* planes(int set) const { return scratch + set * c.size * stride; }

  // Calls move(position in the array, position in the planes, length) for contiguous pieces.
  template <class Move>
  FASTSB_INLINE void for_pieces(Index from, Move move) const {
    if (c.inner == 1) {
      for (Index u = 0; u < c.size; ++u) {
        for (Index i = from; i < n; ++i) move((first + i) * c.size + u, u * stride + i, 1);
      }
      return;
    }
    for (Index i = 0; i < n;) {
      const Index outer = (first + i) / c.inner, inner = (first + i) % c.inner;
      const Index length = std::min(c.inner - inner, n - i);
      for (Index u = 0; u < c.size; ++u) {
        move((outer * c.size + u) * c.inner + inner, u * stride + i, length);
      }
      i += length;
    }
  }

  // The blocks that are moved as whole vectors of neighbouring pairs.
  Index paired() const { return c.size == 2 && c.inner == 1 ? n / kLanes * kLanes : 0; }

  float* gather(const float* source, int set) const {
    float* p = planes(set);
    for (Index u = 0; u < c.size; ++u) store(p + u * stride + (n - 1) / kLanes * kLanes, Vec{});
    for (Index i = 0, end = paired(); i < end; i += kLanes) {
      const Vec a = load(source + 2 * (first + i)), b = load(source + 2 * (first + i) + kLanes);
      store(p + i, shuffle<Unpair<0>>(a, b, LaneSequence{}));
      store(p + stride + i, shuffle<Unpair<1>>(a, b, LaneSequence{}));
    }
    for_pieces(paired(), [&](Index at, Index in, Index length) FASTSB_LAMBDA {
      std::memcpy(p + in, source + at, length * sizeof(float));
    });
    return p;
  }

  void scatter(const float* p, float* target) const {
    for (Index i = 0, end = paired(); i < end; i += kLanes) {
      const Vec a = load(p + i), b = load(p + stride + i);
      store(target + 2 * (first + i), shuffle<Pair<0>>(a, b, LaneSequence{}));
      store(target + 2 * (first + i) + kLanes, shuffle<Pair<1>>(a, b, LaneSequence{}));
    }
    for_pieces(paired(), [&](Index at, Index in, Index length) FASTSB_LAMBDA {
      std::memcpy(target + at, p + in, length * sizeof(float));
    });
  }
};

template <class Body>
void for_runs(const Blocks& c, int sets, int threads, Body body) {
  const Index length = run_length(c), blocks = c.outer * c.inner, each = sets * c.size * length;
  threads = useful_threads(threads, blocks * c.size, 8192);
  std::vector<float> scratch(threads * each);
  parallel(threads, [&](Team team) {
    const Range mine = team.share(count_runs(c));
    for (Index r = mine.begin; r < mine.end; ++r) {
      const Index n = std::min(length, blocks - r * length);
      body(Run{c, r, r * length, n, length, scratch.data() + team.rank * each});
    }
  });
}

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

// The planes xi of the draw and q = softmax(h), and for each block the mean of h under q and the
// sum of q ln q.
struct Posterior {
  float *xi, *q;
  alignas(64) float top[512], excess[512], negentropy[512];  // the mean of h is top + excess

  Posterior(const Run& run, const float* h, const WinnerNoise& noise)
      : xi(run.planes(1)), q(run.planes(2)) {
    const Index size = run.c.size, stride = run.stride;
    for (Index u = 0; u < size; ++u) {
      for_uniforms(noise.seed, u, run.first, run.n, [&](Index i, Vec v, Index) FASTSB_LAMBDA {
        store(xi + u * stride + i, load(h + u * stride + i) + gumbel(v));
      });
    }
    for (Index i = 0; i < run.n; i += kLanes) {
      Vec most, mean{};
      softmax(xi + i, 1 / noise.temperature, size, stride, xi + i, most);
      const Vec log_all = softmax(h + i, 1, size, stride, q + i, most);
      for (Index at = i; at < size * stride; at += stride) {
        mean = fma(load(q + at), load(h + at) - most, mean);
      }
      store(top + i, most), store(excess + i, mean), store(negentropy + i, mean - log_all);
    }
  }
};

// Two competitors: the first's lead, and that lead with noise, over the temperature.
struct PairOdds {
  alignas(64) float lead[512], noisy[512], of_lead[512], of_noisy[512];

  PairOdds(const Run& run, const float* h, const WinnerNoise& noise) {
    const float inverse_temperature = 1 / noise.temperature;
    fill_logistic(noise.seed, 0, run.first, run.n, noisy);
    for (Index i = 0; i < run.n; i += kLanes) {
      store(lead + i, load(h + i) - load(h + run.stride + i));
      store(noisy + i, (load(lead + i) + load(noisy + i)) * inverse_temperature);
    }
    fill_odds(lead, run.n, of_lead), fill_odds(noisy, run.n, of_noisy);
  }

  FASTSB_INLINE Odds posterior(Index i) const { return {load(lead + i), load(of_lead + i)}; }
  FASTSB_INLINE Odds draw(Index i) const { return {load(noisy + i), load(of_noisy + i)}; }
};

}  // namespace

void compete_forward(const Blocks& c, const WinnerNoise& noise, float* out, float* kl,
                     int threads) {
  std::vector<double> totals(count_runs(c));
  const float log_size = std::log(static_cast<double>(c.size));
  for_runs(c, c.size == 2 ? 1 : 3, threads, [&](const Run& run) {
    alignas(64) float terms[512];
    float* h = run.gather(c.h, 0);
    if (c.size == 2) {
      float* other = h + run.stride;
      const PairOdds odds(run, h, noise);
      for (Index i = 0; i < run.n; i += kLanes)
        store(terms + i, log(1.0f + load(odds.of_lead + i)));
      for (Index i = 0; i < run.n; i += kLanes) {
        const Odds q = odds.posterior(i), xi = odds.draw(i);
        const Vec entropy = fma(abs(load(odds.lead + i)), q.e * q.likelier, load(terms + i));
        const Vec a = load(h + i), b = load(other + i);
        store(terms + i, log_size - entropy);
        store(h + i, noise.scaled ? a * xi.on() : xi.on());
        store(other + i, noise.scaled ? b * xi.off() : xi.off());
      }
    } else {
      const Posterior p(run, h, noise);
      for (Index i = 0; i < run.n; i += kLanes) {
        store(terms + i, load(p.negentropy + i) + log_size);
        for (Index at = i; at < c.size * run.stride; at += run.stride) {
          store(h + at, noise.scaled ? load(h + at) * load(p.xi + at) : load(p.xi + at));
        }
      }
    }
    run.scatter(h, out);
    totals[run.number] = total(terms, run.n);
  });
  double all = 0;
  for (double part : totals) all += part;
  *kl = static_cast<float>(all);
}

// With a the gradient of xi: dh = xi (a - <xi, a>) / temperature + grad_kl q (h - <q, h>), and
// g xi more if the output is scaled.
void compete_backward(const Blocks& c, const WinnerNoise& noise, const float* grad_out,
                      float grad_kl, float* grad, int threads) {
  const float inverse_temperature = 1 / noise.temperature;
  for_runs(c, c.size == 2 ? 2 : 4, threads, [&](const Run& run) {
    float *h = run.gather(c.h, 0), *g = run.gather(grad_out, c.size == 2 ? 1 : 3);
    const auto grad_xi = [&](Index at) FASTSB_LAMBDA {
      return noise.scaled ? load(g + at) * load(h + at) : load(g + at);
    };
    const auto direct = [&](Index at, Vec xi)
                            FASTSB_LAMBDA { return noise.scaled ? load(g + at) * xi : Vec{}; };
    if (c.size == 2) {
      const PairOdds odds(run, h, noise);
      for (Index i = 0; i < run.n; i += kLanes) {
        const Index j = run.stride + i;
        const Odds xi = odds.draw(i);
        const Vec through = (grad_xi(i) - grad_xi(j)) * xi.slope() * inverse_temperature;
        const Vec shift = fma(odds.posterior(i).slope(), load(odds.lead + i) * grad_kl, through);
        store(g + i, direct(i, xi.on()) + shift), store(g + j, direct(j, xi.off()) - shift);
      }
    } else {
      const Posterior p(run, h, noise);
      for (Index i = 0; i < run.n; i += kLanes) {
        Vec mean{};
        for (Index at = i; at < c.size * run.stride; at += run.stride) {
          mean = fma(load(p.xi + at), grad_xi(at), mean);
        }
        for (Index at = i; at < c.size * run.stride; at += run.stride) {
          const Vec xi = load(p.xi + at), centred = load(h + at) - load(p.top + i);
          const Vec pull = load(p.q + at) * (centred - load(p.excess + i)) * grad_kl;
          store(g + at, fma(xi * inverse_temperature, grad_xi(at) - mean, direct(at, xi) + pull));
        }
      }
    }
    run.scatter(g, grad);
  });
}

void keep_winners(const Blocks& c, const float* values, float* out, int threads) {
  if (c.size == 2 && c.inner == 1) {
    const Index n = 2 * c.outer;
    return parallel(useful_threads(threads, n, 32768), [&](Team team) {
      const Range mine = team.share(n, kLanes);
      for (Index i = mine.begin; i < mine.end; i += kLanes) {
        const Ints won = wins_pair(load(c.h + i, n - i));
        store(out + i, (Vec)((Ints)load(values + i, n - i) & won), n - i);
      }
    });
  }
  for_runs(c, 2, threads, [&](const Run& run) {
    float *h = run.gather(c.h, 0), *v = values == c.h ? h : run.gather(values, 1);
    for (Index i = 0; i < run.n; i += kLanes) {
      Vec best = load(h + i);
      Ints winner{};
      for (int u = 1; u < c.size; ++u) {
        const Vec rival = load(h + u * run.stride + i);
        const Ints better = beats(rival, best);
        best = better ? rival : best, winner = better ? Ints{} + u : winner;
      }
      for (int u = 0; u < c.size; ++u) {
        store(v + u * run.stride + i, winner == u ? load(v + u * run.stride + i) : Vec{});
      }
    }
    run.scatter(v, out);
  });
}

}  // namespace fastsb::FASTSB_ISA
