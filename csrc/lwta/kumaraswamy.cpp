// Kumaraswamy sticks u and their products pi, each carried as ln(-ln .) in double precision.
// Only the running sum over the sticks is serial.
#include <vector>

#include "entry_points.h"
#include "parallel.h"
#include "sampling/noise.h"
#include "simd/doubles.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr double kEuler = 0.5772156649015329;
constexpr double kTiny = -36;  // Below this, e^x is negligible beside 1.

// Calls body(k, left) for each vector of sticks.
template <class Body>
void for_sticks(Index n, int threads, Body body) {
  parallel(useful_threads(threads, n, 1024), [&](Team team) {
    const Range mine = team.share(n, kWideLanes);
    for (Index k = mine.begin; k < mine.end; k += kWideLanes) body(k, n - k);
  });
}

// Computes digamma(b + 1) plus Euler's constant, and its derivative, by eight steps of the
// recurrence and then the asymptotic series.
struct Harmonic {
  Wide value{}, slope{};

  explicit Harmonic(Wide b) {
    for (int i = 1; i <= 8; ++i) {
      const Wide r = 1.0 / (b + static_cast<double>(i));
      value -= r, slope += r * r;
    }
    const Wide r = 1.0 / (b + 9.0), q = r * r;
    value += kEuler - log(r) - 0.5 * r - q * (1. / 12 - q * (1. / 120 - q * (1. / 252 - q / 240.)));
    slope += r + 0.5 * q + r * q * (1. / 6 - q * (1. / 30 - q * (1. / 42 - q / 30.)));
  }
};

// Holds t = ln(v) / b, the sticks, and their products.
struct Draw {
  std::vector<double> t, sticks, products;

  Draw(const Kumaraswamy& q, int threads) : t(q.n), sticks(q.n), products(q.n) {
    std::vector<float> v(q.n);
    uniforms(q.seed, 0, 0, q.n, v.data());
    for_sticks(q.n, threads, [&](Index k, Index left) {
      const Wide x = log(load_wide(&v[k], left)) * exp(-load_wide(q.log_b + k, left));
      const Wide stick = (x < kTiny ? x : log(-log1mexp(x))) - load_wide(q.log_a + k, left);
      store_wide(&t[k], x, left), store_wide(&sticks[k], stick, left);
    });
    double top = sticks[0], total = 0;  // The sum so far is total * e^top.
    for (Index k = 0; k < q.n; ++k) {
      if (sticks[k] > top) total *= std::exp(top - sticks[k]), top = sticks[k];
      total += std::exp(sticks[k] - top);
      products[k] = top + std::log(total);
    }
  }
};

}  // namespace

void kumaraswamy_forward(const Kumaraswamy& q, float* log_probs, float* kl, int threads) {
  const Draw draw(q, threads);
  std::vector<double> terms(q.n);
  for_sticks(q.n, threads, [&](Index k, Index left) {
    const Wide s = load_wide(&draw.products[k], left), on = -exp(s);
    store_wide(log_probs + k, on, left);
    store_wide(log_probs + q.n + k, s < kTiny ? s : log1mexp(on), left);
    const Wide log_a = load_wide(q.log_a + k, left), log_b = load_wide(q.log_b + k, left);
    const Wide cross = (q.alpha * exp(-log_a) - 1.0) * Harmonic(exp(log_b)).value;
    store_wide(&terms[k], cross + log_a + log_b + expm1(-log_b), left);
  });
  double total = -q.n * std::log(q.alpha);
  for (double term : terms) total += term;
  *kl = static_cast<float>(total);
}

// The gradient of stick j is e^(stick j - product j) R_j, where R_j is that of product j plus
// e^(product j - product j+1) R_j+1. No exponent is positive.
void kumaraswamy_backward(const Kumaraswamy& q, const float* grad_log_probs, double grad_kl,
                          float* grad_a, float* grad_b, int threads) {
  const Draw draw(q, threads);
  std::vector<double> later(q.n), decay(q.n);
  for_sticks(q.n, threads, [&](Index k, Index left) {
    const Wide s = load_wide(&draw.products[k], left), on = -exp(s);
    const Wide off_slope = s < kTiny ? wide(1) : on < -700.0 ? Wide{} : on * exp(on) / expm1(on);
    const Wide grad_off = load_wide(grad_log_probs + q.n + k, left);
    store_wide(&later[k], load_wide(grad_log_probs + k, left) * on + grad_off * off_slope, left);
    store_wide(&decay[k], exp(s - load_wide(&draw.products[k] + 1, left - 1)), left);
  });
  for (Index k = q.n - 2; k >= 0; --k) later[k] += decay[k] * later[k + 1];
  for_sticks(q.n, threads, [&](Index k, Index left) {
    const Wide share = exp(load_wide(&draw.sticks[k], left) - load_wide(&draw.products[k], left));
    const Wide grad = share * load_wide(&later[k], left), t = load_wide(&draw.t[k], left);
    const Wide slope = t < kTiny ? wide(1) : exp(t) / (expm1(t) * log1mexp(t));
    const Wide ratio = q.alpha * exp(-load_wide(q.log_a + k, left));
    const Wide b = exp(load_wide(q.log_b + k, left));
    const Harmonic harmonic(b);
    store_wide(grad_a + k, grad_kl * (1.0 - ratio * harmonic.value) - grad, left);
    const Wide kl_slope = (ratio - 1.0) * b * harmonic.slope + 1.0 - 1.0 / b;
    store_wide(grad_b + k, grad_kl * kl_slope - grad * slope * t, left);
  });
}

}  // namespace fastsb::FASTSB_ISA
