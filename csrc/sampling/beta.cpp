#include "sampling/beta.h"

#include "entry_points.h"
#include "gaussian.h"
#include "sampling/beta_draws.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {
namespace {

// The asymptotic series below are good to 1e-12 from here on; recurrences lift smaller arguments.
constexpr int kSeriesFrom = 8;

// Evaluates c[0] + c[1] x + c[2] x^2 + ...
template <int N>
FASTSB_INLINE Wide polynomial(Wide x, const double (&c)[N]) {
  Wide total = wide(c[N - 1]);
  for (int i = N - 2; i >= 0; --i) total = total * x + c[i];
  return total;
}

// ln Gamma and its first two derivatives. The compiler drops those that a caller does not read.
struct LogGamma {
  Wide value, digamma, trigamma;
};

FASTSB_INLINE LogGamma log_gamma(Wide x) {
  // The sum of 1 / x over the recurrence is slope / product, and that of 1 / x^2 is
  // squares / product^2.
  Wide product = wide(1), slope{}, squares{};
  for (int step = 0; step < kSeriesFrom; ++step) {
    const WideMask small = x < double{kSeriesFrom};
    squares = small ? squares * x * x + product * product : squares;
    slope = small ? slope * x + product : slope;
    product = small ? product * x : product;
    x = small ? x + 1.0 : x;
  }
  const Wide r = 1.0 / x, r2 = r * r, log_x = log(x);
  return {(x - 0.5) * log_x - x + kLogRootTwoPi - log(product) +
              r * polynomial(r2, {1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188}),
          log_x - 0.5 * r - slope / product -
              r2 * polynomial(r2, {1. / 12, -1. / 120, 1. / 252, -1. / 240, 1. / 132}),
          squares / (product * product) + 0.5 * r2 +
              r * polynomial(r2, {1., 1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66})};
}

// Loads the first n parameters. The other lanes hold 1, which is valid too.
Wide load_parameters(const float* values, Index n) {
  const Wide v = load_wide(values, n);
  return v == 0.0 ? wide(1) : v;
}

// Holds a value with its derivatives in a and b.
struct Dual {
  Wide value, a{}, b{};
};
FASTSB_INLINE Dual operator+(Dual x, Dual y) { return {x.value + y.value, x.a + y.a, x.b + y.b}; }
FASTSB_INLINE Dual operator+(Dual x, double y) { return {x.value + y, x.a, x.b}; }
FASTSB_INLINE Dual operator*(Dual x, Wide y) { return {x.value * y, x.a * y, x.b * y}; }
FASTSB_INLINE Dual operator*(Dual x, Dual y) {
  return {x.value * y.value, x.a * y.value + x.value * y.a, x.b * y.value + x.value * y.b};
}
FASTSB_INLINE Dual inverse(Dual x) {
  const Wide r = 1.0 / x.value;
  return {r, -x.a * r * r, -x.b * r * r};
}

// Returns C in F(x) = x^a (1 - x)^b C / (a B(a, b)): the continued fraction 1 / (1 + d1 / (1 + d2 /
// ...)) of DLMF 8.17.22, by Lentz's method. It converges quickly for x < (a + 1) / (a + b + 2).
Dual cdf_fraction(Wide a_value, Wide b_value, Wide x) {
  const Dual a{a_value, wide(1), Wide{}}, b{b_value, Wide{}, wide(1)};
  Dual upper{wide(1)}, lower = inverse((a + b) * inverse(a + 1) * -x + 1), fraction = lower;
  WideMask pending = ~WideMask{};
  for (double m = 1; m < 1e4 && any(pending); ++m) {
    const Dual even = (b + -m) * inverse((a + (2 * m - 1)) * (a + 2 * m)) * (m * x);
    const Dual odd = (a + m) * (a + b + m) * inverse((a + 2 * m) * (a + (2 * m + 1))) * -x;
    Dual factor{wide(1)};
    for (const Dual& term : {even, odd}) {
      lower = inverse(term * lower + 1), upper = term * inverse(upper) + 1;
      factor = factor * (upper * lower);
    }
    // A lane that has converged keeps its value.
    fraction = fraction * Dual{pending ? factor.value : wide(1), pending ? factor.a : Wide{},
                               pending ? factor.b : Wide{}};
    pending &= abs(factor.value - 1.0) + abs(factor.a) + abs(factor.b) >= 1e-11;
  }
  return fraction;
}

}  // namespace

// A Beta draw is the ratio of two Gamma draws, each of them Marsaglia and Tsang's Gamma(shape + 1)
// times u^(1 / shape). Every attempt has a Philox counter of its own, in the odd streams for a and
// the even ones for b. The two share a vector of words, in its even and odd lanes.
LogProbability draw_sticks(const Structure& structure, Index sample, Index first) {
  const Index n = structure.layers - first;
  const Wide shapes[2] = {load_parameters(structure.a + first, n),
                          load_parameters(structure.b + first, n)};
  const Words lanes = (Words)lane_numbers();
  Wide log_gammas[2] = {};
  WideMask pending[2];
  pending[0] = pending[1] =
      (WideMask)((Ints)(lanes >> 1) < static_cast<int>(std::min<Index>(n, kLanes)));
  for (Words stream = 1 + (lanes & 1); any(pending[0] | pending[1]); stream += 2) {
    PhiloxWords words[4] = {
        PhiloxWords((lanes >> 1) + static_cast<std::uint32_t>(first)), PhiloxWords(Words{}),
        PhiloxWords(Words{} + static_cast<std::uint32_t>(sample)), PhiloxWords(stream)};
    philox(structure.seed, words, multiply_words);
    FASTSB_UNROLL
    for (int side = 0; side < 2; ++side) {
      const auto uniform = [&](int i) FASTSB_LAMBDA {
        const Longs word = (Longs)Words(words[i]) >> 32 * side & 0xffffffff;
        return ((Wide)(word | (Longs)wide(0x1p52)) - 0x1p52 + 0.5) * 0x1p-32;
      };
      const Wide d = shapes[side] + 2.0 / 3;
      const Wide x = sqrt(-2.0 * log(uniform(0))) * cos_of_turn(uniform(1));
      const Wide root = 1.0 + x / sqrt(9.0 * d), v = root * root * root, log_v = log(v);
      const WideMask accepted =
          pending[side] & (root > 0.0) & (log(uniform(2)) < 0.5 * x * x + d * (1.0 - v + log_v));
      const Wide draw = log(d) + log_v + log(uniform(3)) / shapes[side];
      log_gammas[side] = accepted ? draw : log_gammas[side];
      pending[side] &= ~accepted;
    }
  }
  const Wide logit = log_gammas[0] - log_gammas[1], tail = log1p(exp(-abs(logit)));
  return {(logit < 0.0 ? logit : Wide{}) - tail, (logit > 0.0 ? -logit : Wide{}) - tail};
}

BetaGradient stick_gradient(Wide a_given, Wide b_given, LogProbability nu) {
  // Past the fraction's range, use 1 - nu ~ Beta(b, a), whose logit is the negative.
  const WideMask mirrored = exp(nu.on) > (a_given + 1.0) / (a_given + b_given + 2.0);
  const Wide a = mirrored ? b_given : a_given, b = mirrored ? a_given : b_given;
  const Wide on = mirrored ? nu.off : nu.on, off = mirrored ? nu.on : nu.off;
  const Dual c = cdf_fraction(a, b, on < -200.0 ? Wide{} : exp(on));  // This avoids subnormals.
  const Wide both = log_gamma(a + b).digamma;
  const Wide da = (c.value * (on + both - log_gamma(a + 1.0).digamma) + c.a) / a;
  const Wide db = (c.value * (off + both - log_gamma(b).digamma) + c.b) / a;
  return {mirrored ? db : -da, mirrored ? da : -db};
}

void beta_divergence(const BetaKL& kl, float* out, float* grad_a, float* grad_b) {
  const Wide prior = log_gamma(wide(kl.alpha)).value + log_gamma(wide(kl.beta)).value -
                     log_gamma(wide(kl.alpha + kl.beta)).value;
  const double weight = kl.weight.value_or(1);
  double total = 0;
  for (Index i = 0; i < kl.n; i += kWideLanes) {
    const Index n = std::min<Index>(kl.n - i, kWideLanes);
    const Wide a = load_parameters(kl.a + i, n), b = load_parameters(kl.b + i, n);
    const LogGamma x = log_gamma(a), y = log_gamma(b), z = log_gamma(a + b);
    const Wide da = a - kl.alpha, db = b - kl.beta, both = (da + db) * z.trigamma;
    const Wide value = prior - (x.value + y.value - z.value) + da * (x.digamma - z.digamma) +
                       db * (y.digamma - z.digamma);
    store_wide(grad_a + i, weight * (da * x.trigamma - both), n);
    store_wide(grad_b + i, weight * (db * y.trigamma - both), n);
    if (!kl.weight) store_wide(out + i, value, n);
    for (Index lane = 0; lane < n; ++lane) total += value[lane];
  }
  if (kl.weight) *out = static_cast<float>(weight * total);
}

}  // namespace fastsb::FASTSB_ISA
