// Structure samples: Beta sticks, their products pi, Concrete masks and depths, in one pass.
#include <vector>

#include "entry_points.h"
#include "parallel.h"
#include "sampling/beta.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {
namespace {

// A layer counts towards the depth when its masks add up to more than this.
constexpr double kDepthThreshold = 0.01;

int team_size(const Structure& st, int threads) {
  const Index per_sample = std::min<Index>(st.layers, 12) * (st.width + 200);
  return useful_threads(threads, st.samples * per_sample, 4096);
}

LogProbability stick(const Structure& st, Index sample, Index layer) {
  return draw_stick(st.a[layer], st.b[layer], st.seed, sample, layer);
}

Index draw_masks(const Structure& st, bool hard, Index sample, float* masks) {
  // Noise is bounded and pi only falls, so below this logit no layer can count any more.
  const double hopeless =
      -kLogisticBound + (hard ? 0 : st.temperature * std::log(kDepthThreshold / st.width));
  Index depth = 0;
  LogProbability pi{};
  for (Index k = 0; k < st.layers; ++k) {
    pi = k == 0 ? stick(st, sample, k) : pi * stick(st, sample, k);
    if (pi.logit() < hopeless) break;
    const Vec logit = splat(static_cast<float>(pi.logit()));
    Vec total{};
    for_uniforms(st.seed, sample, k * st.width, st.width, [&](Index i, Vec u, Index left) {
      const Vec z = concrete(logit, u, st.temperature, hard);
      store(masks + k * st.width + i, z, left);
      total += first_lanes(z, left);
    });
    if (sum(total) > kDepthThreshold) depth = k + 1;
  }
  std::fill(masks + depth * st.width, masks + st.layers * st.width, 0.0f);
  return depth;
}

struct Link {
  LogProbability nu, pi;
  BetaGradient grad;
};

// d logit(pi_k) / d logit(nu_j) = (1 - nu_j) / (1 - pi_k) for j <= k. The sum over k is carried
// from the last layer as a multiple of 1 / (1 - pi_j), so that no factor exceeds one.
void differentiate(const Structure& st, Index sample, Index depth, const float* grad_masks,
                   Link* chain) {
  for (Index k = 0; k < depth; ++k) {
    chain[k].nu = stick(st, sample, k);
    chain[k].pi = k == 0 ? chain[k].nu : chain[k - 1].pi * chain[k].nu;
  }
  double carried = 0;
  for (Index k = depth - 1; k >= 0; --k) {
    Link& link = chain[k];
    const Vec logit = splat(static_cast<float>(link.pi.logit()));
    Vec total{};
    for_uniforms(st.seed, sample, k * st.width, st.width, [&](Index i, Vec u, Index left) {
      const Vec g = load(grad_masks + k * st.width + i, left);
      total = fma(g, concrete_slope(logit, u, st.temperature), total);
    });
    if (k + 1 < depth) carried *= std::exp(link.pi.off - chain[k + 1].pi.off);
    carried += sum(total);
    const double grad_logit = carried * std::exp(link.nu.off - link.pi.off);
    const BetaGradient slope = stick_gradient(st.a[k], st.b[k], link.nu);
    link.grad = {grad_logit * slope.a, grad_logit * slope.b};
  }
}

}  // namespace

void structure_forward(const Structure& st, bool hard, float* masks, std::int64_t* depths,
                       int threads) {
  parallel(team_size(st, threads), [&](Team team) {
    const Range mine = team.share(st.samples);
    for (Index s = mine.begin; s < mine.end; ++s) {
      depths[s] = draw_masks(st, hard, s, masks + s * st.layers * st.width);
    }
  });
}

void structure_backward(const Structure& st, const std::int64_t* depths, const float* grad_masks,
                        float* grad_a, float* grad_b, int threads) {
  const Index deepest =
      std::clamp<Index>(*std::max_element(depths, depths + st.samples), 0, st.layers);
  std::vector<Link> chains(st.samples * deepest);
  parallel(team_size(st, threads), [&](Team team) {
    const Range mine = team.share(st.samples);
    for (Index s = mine.begin; s < mine.end; ++s) {
      differentiate(st, s, std::clamp<Index>(depths[s], 0, deepest),
                    grad_masks + s * st.layers * st.width, chains.data() + s * deepest);
    }
  });
  for (Index k = 0; k < st.layers; ++k) {
    BetaGradient total{};
    for (Index s = 0; k < deepest && s < st.samples; ++s) {
      total.a += chains[s * deepest + k].grad.a, total.b += chains[s * deepest + k].grad.b;
    }
    grad_a[k] = static_cast<float>(total.a), grad_b[k] = static_cast<float>(total.b);
  }
}

}  // namespace fastsb::FASTSB_ISA
