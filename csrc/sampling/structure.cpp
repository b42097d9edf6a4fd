// Structure samples: Beta sticks, their products pi, Concrete masks and depths, in one pass.
#include <vector>

#include "entry_points.h"
#include "parallel.h"
#include "sampling/beta_draws.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {
namespace {

// A layer counts towards the depth when its masks add up to more than this.
constexpr double kDepthThreshold = 0.01;

int team_size(const Structure& st, int threads) {
  const Index per_sample = std::min<Index>(st.layers, 12) * (st.width + 64);
  return useful_threads(threads, st.samples * per_sample, 16384);
}

double log_add(double x, double y) {
  const double gap = std::abs(x - y);
  return std::max(x, y) + (gap > 40 ? 0 : std::log1p(std::exp(-gap)));
}

// One sample's sticks nu and their running products pi, for one vector of layers after another.
struct StickChain {
  LogProbability nu{}, pi{};

  void draw_next(const Structure& st, Index sample, Index first) {
    double on = pi.on[kWideLanes - 1], off = first ? pi.off[kWideLanes - 1] : -HUGE_VAL;
    nu = draw_sticks(st, sample, first);
    for (int i = 0; i < kWideLanes; ++i) pi.on[i] = on += nu.on[i];
    pi.off = log1mexp(pi.on);
    // While ln pi is too near zero to be accurate, 1 - pi is the sum of the sticks' 1 - nu.
    for (int i = 0; i < kWideLanes && pi.on[i] > -1e-200; ++i) {
      pi.off[i] = off = log_add(off, nu.off[i]);
    }
  }
};

// Replaces a layer's uniforms with its masks, and returns their sum.
float relax(const Structure& st, bool hard, float logit, float* row) {
  if (logit > kLogisticBound + (hard ? 0 : kSigmoidIsOneFrom * st.temperature)) {
    std::fill_n(row, st.width, 1.0f);
    return st.width;
  }
  Vec total{};
  for_vectors(st.width, [&](Index i, Index left) FASTSB_LAMBDA {
    const Vec u = first_lanes(load(row + i, left), left, 0.5f);
    const Vec z = concrete(splat(logit), u, st.temperature, hard);
    store(row + i, z, left);
    total += first_lanes(z, left);
  });
  return sum(total);
}

bool any_above(const float* values, Index n, float limit) {
  Ints above{};
  for_vectors(n,
              [&](Index i, Index left) FASTSB_LAMBDA { above |= load(values + i, left) > limit; });
  return any(above);
}

struct LayerOdds {
  float logit;
  float least_uniform;  // A layer with no larger uniform cannot count towards the depth.
};

// `odds` has room for the layers, rounded up to whole vectors.
Index draw_masks(const Structure& st, bool hard, Index sample, LayerOdds* odds, float* masks) {
  // A layer counts only if its logit and the noise of some unit add up to more than `least`. Noise
  // is bounded and pi only falls, so the first layer that cannot reach it ends the chain.
  const double least = hard ? 0 : st.temperature * std::log(kDepthThreshold / st.width);
  Index depth = 0;
  StickChain chain;
  for (Index first = 0; first < st.layers && depth == first; first += kWideLanes) {
    chain.draw_next(st, sample, first);
    const Wide logit = chain.pi.on - chain.pi.off;
    // The margins cover the rounding of the masks' float32 arithmetic.
    const Wide uniform = 1.0 / (1.0 + exp(logit - (least * 1.01 - 0.01))) - 0x1p-23;
    for (int i = 0; i < kWideLanes; ++i) {
      odds[first + i] = {static_cast<float>(logit[i]), static_cast<float>(uniform[i])};
      depth += depth == first + i && depth < st.layers && logit[i] >= least - kLogisticBound;
    }
  }
  uniforms(st.seed, sample, 0, depth * st.width, masks);
  for (; depth > 0; --depth) {
    float* row = masks + (depth - 1) * st.width;
    if (!any_above(row, st.width, odds[depth - 1].least_uniform)) continue;
    if (relax(st, hard, odds[depth - 1].logit, row) > kDepthThreshold) break;
  }
  for (Index k = 0; k + 1 < depth; ++k) relax(st, hard, odds[k].logit, masks + k * st.width);
  std::fill(masks + depth * st.width, masks + st.layers * st.width, 0.0f);
  return depth;
}

// One stick of one sample.
struct Link {
  double nu_on, nu_off, pi_on, pi_off;
  double grad_logit;  // This is the gradient of logit(nu).
};

bool is_zero(const float* values, Index n) { return !any_live(values, n, 0); }

// d logit(pi_k) / d logit(nu_j) = (1 - nu_j) / (1 - pi_k) for j <= k. The sum over k is carried
// from the last layer as a multiple of 1 / (1 - pi_j), so that no factor exceeds one.
void differentiate(const Structure& st, Index sample, Index depth, const float* grad_masks,
                   Link* links) {
  // Masks that have rounded to 0 or 1 often have no gradient at all.
  while (depth > 0 && is_zero(grad_masks + (depth - 1) * st.width, st.width)) --depth;
  StickChain chain;
  for (Index k = 0; k < depth; ++k) {
    const int i = k % kWideLanes;
    if (i == 0) chain.draw_next(st, sample, k);
    links[k] = {chain.nu.on[i], chain.nu.off[i], chain.pi.on[i], chain.pi.off[i], 0};
  }
  double carried = 0;
  for (Index k = depth - 1; k >= 0; --k) {
    Link& link = links[k];
    const float* upstream = grad_masks + k * st.width;
    const Vec logit = splat(static_cast<float>(link.pi_on - link.pi_off));
    Vec total{};
    if (!is_zero(upstream, st.width)) {
      for_uniforms(st.seed, sample, k * st.width, st.width, [&](Index i, Vec u, Index left) {
        total = fma(load(upstream + i, left), concrete_slope(logit, u, st.temperature), total);
      });
    }
    if (k + 1 < depth) carried *= std::exp(link.pi_off - links[k + 1].pi_off);
    carried += sum(total);
    link.grad_logit = carried * std::exp(link.nu_off - link.pi_off);
  }
}

}  // namespace

void structure_forward(const Structure& st, bool hard, float* masks, std::int64_t* depths,
                       int threads) {
  const int size = team_size(st, threads);
  const Index pitch = round_up(st.layers, kLanes);
  std::vector<LayerOdds> odds(size * pitch);
  parallel(size, [&](Team team) {
    const Range mine = team.share(st.samples);
    for (Index s = mine.begin; s < mine.end; ++s) {
      depths[s] = draw_masks(st, hard, s, odds.data() + team.rank * pitch,
                             masks + s * st.layers * st.width);
    }
  });
}

void structure_backward(const Structure& st, const std::int64_t* depths, const float* grad_masks,
                        float* grad_a, float* grad_b, int threads) {
  const Index deepest =
      std::clamp<Index>(*std::max_element(depths, depths + st.samples), 0, st.layers);
  std::vector<Link> links(st.samples * deepest);
  parallel(team_size(st, threads), [&](Team team) {
    const Range mine = team.share(st.samples);
    for (Index s = mine.begin; s < mine.end; ++s) {
      differentiate(st, s, std::clamp<Index>(depths[s], 0, deepest),
                    grad_masks + s * st.layers * st.width, links.data() + s * deepest);
    }
  });
  std::fill_n(grad_a, st.layers, 0.0f), std::fill_n(grad_b, st.layers, 0.0f);
  // The links that have a gradient are gathered into vectors, layer by layer.
  const Index count = links.size();
  double total_a = 0, total_b = 0;
  for (Index next = 0, summed_layer = 0; next < count;) {
    Wide a = wide(1), b = wide(1), grad_logit{};
    LogProbability nu{wide(-kLn2), wide(-kLn2)};
    Index layers[kWideLanes];
    int n = 0;
    for (; n < kWideLanes && next < count; ++next) {
      const Index k = next / st.samples;
      const Link& link = links[next % st.samples * deepest + k];
      if (link.grad_logit == 0) continue;
      a[n] = st.a[k], b[n] = st.b[k], nu.on[n] = link.nu_on, nu.off[n] = link.nu_off;
      grad_logit[n] = link.grad_logit, layers[n++] = k;
    }
    if (n == 0) break;
    const BetaGradient slope = stick_gradient(a, b, nu);
    for (int i = 0; i < n; ++i) {
      if (layers[i] != summed_layer) summed_layer = layers[i], total_a = total_b = 0;
      grad_a[summed_layer] = static_cast<float>(total_a += grad_logit[i] * slope.a[i]);
      grad_b[summed_layer] = static_cast<float>(total_b += grad_logit[i] * slope.b[i]);
    }
  }
}

}  // namespace fastsb::FASTSB_ISA
