#include "sampling/beta.h"

#include <algorithm>
#include <cmath>

#include "sampling/philox.h"

namespace fastsb {
namespace {

constexpr double kPi = 3.14159265358979323846;

// The asymptotic series below are good to 1e-12 from here on; recurrences lift smaller arguments.
constexpr double kSeriesFrom = 8;

// c[0] + c[1] x + c[2] x^2 + ...
template <int N>
double polynomial(double x, const double (&c)[N]) {
  double total = c[N - 1];
  for (int i = N - 2; i >= 0; --i) total = total * x + c[i];
  return total;
}

struct LogGamma {
  double value, slope;  // ln Gamma and digamma
};

LogGamma log_gamma(double x) {
  double product = 1, product_slope = 0;
  for (; x < kSeriesFrom; x += 1) product_slope = product_slope * x + product, product *= x;
  const double r = 1 / x, r2 = r * r, log_x = std::log(x);
  return {(x - 0.5) * log_x - x + 0.5 * std::log(2 * kPi) - std::log(product) +
              r * polynomial(r2, {1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188}),
          log_x - 0.5 * r - product_slope / product -
              r2 * polynomial(r2, {1. / 12, -1. / 120, 1. / 252, -1. / 240, 1. / 132})};
}

double trigamma(double x) {
  double top = 0, bottom = 1;  // the sum of 1 / x^2 as one fraction
  for (; x < kSeriesFrom; x += 1) top = top * x * x + bottom, bottom *= x * x;
  const double r = 1 / x, r2 = r * r;
  return top / bottom + 0.5 * r2 +
         r * polynomial(r2, {1., 1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66});
}

double log_add(double x, double y) {
  return std::max(x, y) + std::log1p(std::exp(-std::abs(x - y)));
}

// ln of a Gamma(shape) draw: Marsaglia and Tsang's Gamma(shape + 1), times u^(1 / shape). Each
// attempt has a counter of its own, in the odd streams (`stream` = 1) or the even ones (2).
double draw_log_gamma(double shape, std::uint64_t seed, Index sample, Index layer,
                      std::uint32_t stream) {
  const double d = shape + 2.0 / 3, c = 1 / std::sqrt(9 * d);
  for (;; stream += 2) {
    std::uint32_t words[4] = {static_cast<std::uint32_t>(layer),
                              static_cast<std::uint32_t>(layer >> 32),
                              static_cast<std::uint32_t>(sample), stream};
    philox(seed, words, [](std::uint64_t x, std::uint32_t m, auto& high, auto& low) {
      high = static_cast<std::uint32_t>(x * m >> 32), low = static_cast<std::uint32_t>(x * m);
    });
    const auto uniform = [&](int i) { return (words[i] + 0.5) * 0x1p-32; };
    const double x = std::sqrt(-2 * std::log(uniform(0))) * std::cos(2 * kPi * uniform(1));
    if (c * x <= -1) continue;
    const double root = 1 + c * x, v = root * root * root;
    const bool squeezed = uniform(2) < 1 - 0.0331 * (x * x) * (x * x);
    if (squeezed || std::log(uniform(2)) < 0.5 * x * x + d * (1 - v + std::log(v))) {
      return std::log(d * v) + std::log(uniform(3)) / shape;
    }
  }
}

// A value with its derivatives in a and b.
struct Dual {
  double value, a = 0, b = 0;
};
Dual operator+(Dual x, Dual y) { return {x.value + y.value, x.a + y.a, x.b + y.b}; }
Dual operator+(Dual x, double y) { return {x.value + y, x.a, x.b}; }
Dual operator*(Dual x, double y) { return {x.value * y, x.a * y, x.b * y}; }
Dual operator*(Dual x, Dual y) {
  return {x.value * y.value, x.a * y.value + x.value * y.a, x.b * y.value + x.value * y.b};
}
Dual inverse(Dual x) {
  const double r = 1 / x.value;
  return {r, -x.a * r * r, -x.b * r * r};
}

// C in F(x) = x^a (1 - x)^b C / (a B(a, b)): the continued fraction 1 / (1 + d1 / (1 + d2 / ...))
// of DLMF 8.17.22, by Lentz's method. It converges quickly for x < (a + 1) / (a + b + 2).
Dual cdf_fraction(double a_value, double b_value, double x) {
  const Dual a{a_value, 1, 0}, b{b_value, 0, 1};
  Dual upper{1}, lower = inverse((a + b) * inverse(a + 1) * -x + 1), fraction = lower;
  for (double m = 1; m < 1e4; ++m) {
    const Dual even = (b + -m) * inverse((a + (2 * m - 1)) * (a + 2 * m)) * (m * x);
    const Dual odd = (a + m) * (a + b + m) * inverse((a + 2 * m) * (a + (2 * m + 1))) * -x;
    Dual factor{1};
    for (const Dual& term : {even, odd}) {
      lower = inverse(term * lower + 1), upper = term * inverse(upper) + 1;
      factor = factor * (upper * lower);
    }
    fraction = fraction * factor;
    if (std::abs(factor.value - 1) + std::abs(factor.a) + std::abs(factor.b) < 1e-11) break;
  }
  return fraction;
}

}  // namespace

LogProbability draw_stick(double a, double b, std::uint64_t seed, Index sample, Index layer) {
  const double logit =
      draw_log_gamma(a, seed, sample, layer, 1) - draw_log_gamma(b, seed, sample, layer, 2);
  const double tail = std::log1p(std::exp(-std::abs(logit)));
  return {std::min(logit, 0.0) - tail, std::min(-logit, 0.0) - tail};
}

// 1 - p q = (1 - p) + p (1 - q)
LogProbability operator*(LogProbability p, LogProbability q) {
  return {p.on + q.on, log_add(p.off, p.on + q.off)};
}

BetaGradient stick_gradient(double a, double b, LogProbability nu) {
  // Past the fraction's range, use 1 - nu ~ Beta(b, a), whose logit is the negative.
  const bool mirrored = std::exp(nu.on) > (a + 1) / (a + b + 2);
  if (mirrored) std::swap(a, b), std::swap(nu.on, nu.off);
  const Dual c = cdf_fraction(a, b, std::exp(nu.on));
  const double both = log_gamma(a + b).slope;
  const double da = (c.value * (nu.on + both - log_gamma(a + 1).slope) + c.a) / a;
  const double db = (c.value * (nu.off + both - log_gamma(b).slope) + c.b) / a;
  return mirrored ? BetaGradient{db, da} : BetaGradient{-da, -db};
}

void beta_kl(const BetaKL& kl, float* out, float* grad_a, float* grad_b) {
  const auto [a, b, n, alpha, beta, weight] = kl;
  const double prior =
      log_gamma(alpha).value + log_gamma(beta).value - log_gamma(alpha + beta).value;
  double total = 0;
  for (Index i = 0; i < n; ++i) {
    const LogGamma x = log_gamma(a[i]), y = log_gamma(b[i]), z = log_gamma(double{a[i]} + b[i]);
    const double value = prior - (x.value + y.value - z.value) +
                         (a[i] - alpha) * (x.slope - z.slope) + (b[i] - beta) * (y.slope - z.slope);
    const double da = a[i] - alpha, db = b[i] - beta;
    const double both = (da + db) * trigamma(double{a[i]} + b[i]);
    grad_a[i] = static_cast<float>(weight.value_or(1) * (da * trigamma(a[i]) - both));
    grad_b[i] = static_cast<float>(weight.value_or(1) * (db * trigamma(b[i]) - both));
    total += value;
    if (!weight) out[i] = static_cast<float>(value);
  }
  if (weight) *out = static_cast<float>(*weight * total);
}

}  // namespace fastsb
