// Draws the masks of a training step, and later takes their gradients and KL terms to the
// parameters of their distributions.
#include "entry_points.h"
#include "network/call.h"
#include "sampling/noise.h"
#include "simd/doubles.h"
#include "simd/math.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr double kCertain = 1e5;  // This is a + b of the stick that caps the keep rate.

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }
float sigmoid_of(float x) { return 1 / (1 + std::exp(-x)); }

struct MaskDraw {
  const NetworkCall& call;
  const Masks& spec;
  MaskValues& values;
  int threads;
  const Index all_samples = call.net.members * call.samples;
  const Index calls = call.net.separate_calls ? call.samples : 1;
  const Index per_call = all_samples / calls, layers = spec.hidden_layers() + spec.layers;

  float* drawn(Index call_number) const {
    return values.drawn.data() + call_number * per_call * values.sample_stride;
  }
  Structure structure(Index call_number) const {
    return {values.sticks->a.data(),
            values.sticks->b.data(),
            per_call,
            layers,
            spec.width,
            values.seeds[call_number],
            static_cast<float>(spec.temperature)};
  }

  bool draw() const {
    values.layer_stride = spec.width * (spec.per_row() ? call.batch.rows : 1);
    values.sample_stride = layers * values.layer_stride;
    values.drawn.resize(all_samples * values.sample_stride);
    values.start = values.drawn.data();
    if (spec.kind == MaskKind::kSticks) return draw_from_sticks();
    values.grads.assign(spec.learns() * values.drawn.size(), 0);
    spec.kind == MaskKind::kIbp         ? draw_with_unit_rates()
    : spec.kind == MaskKind::kBernoulli ? draw_with_one_rate()
                                        : draw_with_layer_rates();
    return true;
  }

  bool draw_from_sticks() const {
    const bool logs = spec.softplus_floor == 0;
    Sticks& sticks = values.sticks.emplace(spec.first, spec.second, spec.layers, logs);
    for (Index k = 0; !logs && k < spec.layers; ++k) {
      sticks.a[k] = softplus(sticks.a[k]) + spec.softplus_floor;
      sticks.b[k] = softplus(sticks.b[k]) + spec.softplus_floor;
    }
    if (!sticks.valid()) return false;
    if (spec.hidden_layers()) {
      const auto rounded = [](double v) { return std::exp(static_cast<float>(std::log(v))); };
      sticks.a.insert(sticks.a.begin(), rounded(kCertain * spec.rate));
      sticks.b.insert(sticks.b.begin(), rounded(kCertain * (1 - spec.rate)));
    }
    values.depths.resize(all_samples), values.grads.resize(spec.learns() * values.drawn.size());
    for (Index c = 0; c < calls; ++c) {
      structure_forward(structure(c), false, drawn(c), &values.depths[c * per_call], 1);
    }
    for (Index s = 0; spec.learns() && s < all_samples; ++s) {
      std::fill_n(&values.grads[s * values.sample_stride], values.depths[s] * spec.width, 0.0f);
    }
    return true;
  }

  float keep_rate(Index layer) const {
    return spec.kind == MaskKind::kBernoulli ? 1 - spec.rate
                                             : 1 / (1 + std::exp(-spec.first[layer]));
  }

  // Draws one sample's Concrete masks of a layer from element `first` of its noise on, multiplies
  // them by `scale`, and keeps their slopes z (1 - z), which z itself would give inexactly near
  // one. `logits` are the units', and repeat for a further vector.
  void draw_relaxed(std::uint64_t seed, Index sample, Index first, const float* logits, float scale,
                    Index target) const {
    constexpr Index kBatch = 512;
    alignas(64) float x[kBatch], odds[kBatch];
    const Index size = values.layer_stride, width = spec.width, step = kLanes % width;
    const float temperature = spec.temperature;
    for (Index begin = 0, unit = 0; begin < size; begin += kBatch) {
      const Index count = std::min(kBatch, size - begin);
      fill_logistic(seed, sample, first + begin, count, x);
      for (Index i = 0; i < count; i += kLanes) {
        store(x + i, (load(logits + unit) + load(x + i)) / temperature);
        unit += unit + step < width ? step : step - width;
      }
      fill_odds(x, count, odds);
      float *z = &values.drawn[target + begin], *slope = &values.slopes[target + begin];
      for_vectors(count, [&](Index i, Index left) FASTSB_LAMBDA {
        const Odds gate(load(x + i), load(odds + i));
        store(z + i, gate.on() * scale, left), store(slope + i, gate.slope(), left);
      });
    }
  }

  // Calls body(call, sample of that call, layer, offset of its masks, room for its logits).
  template <class Body>
  void for_layers_of_samples(Body body) const {
    values.slopes.resize(values.drawn.size());
    parallel(useful_threads(threads, values.drawn.size(), 8192), [&](Team team) {
      std::vector<float> logits(spec.width + kLanes);
      const Range mine = team.share(all_samples * layers, 1);
      for (Index i = mine.begin; i < mine.end; ++i) {
        body(i / layers / per_call, i / layers % per_call, i % layers, i * values.layer_stride,
             logits);
      }
    });
  }

  // These masks and the next are divided by their layer's keep rate.
  void draw_with_layer_rates() const {
    for_layers_of_samples([&](Index c, Index s, Index k, Index at, std::vector<float>& logits) {
      std::fill(logits.begin(), logits.end(), spec.first[k]);
      draw_relaxed(values.seeds[c], s, k * values.layer_stride, logits.data(), 1 / keep_rate(k),
                   at);
    });
  }

  void draw_with_one_rate() const {
    const float logit = std::log1p(-spec.rate) - std::log(spec.rate), scale = 1 / keep_rate(0);
    values.logits.resize(values.sample_stride, logit);
    for (Index c = 0; c < calls; ++c) {
      concrete_forward(
          {values.logits.data(), per_call, values.sample_stride, 1, values.seeds[c], 1}, true,
          drawn(c), threads);
    }
    for (float& mask : values.drawn) mask *= scale;
  }

  // A keep rate is pi = (1 - u^(1/b))^(1/a), with t = ln(u) / b. The limits are IBPDropout's.
  struct UnitRate {
    Wide free_t, t, inverse_a, log_pi;

    UnitRate(const Masks& spec, const float* uniforms, Index unit, Index left) {
      const Wide u = load_wide(uniforms + unit, left);
      free_t = log(u < 1e-300 ? wide(1e-300) : u) * exp(-load_wide(spec.second + unit, left));
      t = free_t < -30.0 ? wide(-30) : free_t > -1e-30 ? wide(-1e-30) : free_t;
      inverse_a = exp(-load_wide(spec.first + unit, left));
      log_pi = log1mexp(t) * inverse_a;
      log_pi = log_pi > -1e-30 ? wide(-1e-30) : log_pi;
    }
  };

  // All the masks of a call take their noise from its sample zero.
  void draw_with_unit_rates() const {
    const Index n = spec.width;
    values.uniforms.resize(all_samples * layers * n);
    for_layers_of_samples([&](Index c, Index s, Index k, Index at, std::vector<float>& logits) {
      float* own = &values.uniforms[(c * per_call + s) * layers * n];
      uniforms(values.seeds[2 * c], s, k * n, n, own + k * n);
      for (Index u = 0; u < n; u += kWideLanes) {
        const Wide log_pi = UnitRate(spec, own, k * n + u, n - u).log_pi;
        store_wide(&logits[u], log_pi - log1mexp(log_pi), n - u);
      }
      for (Index u = n; u < n + kLanes; ++u) logits[u] = logits[u - n];
      const Index first = (s * layers + k) * values.layer_stride;
      draw_relaxed(values.seeds[2 * c + 1], 0, first, logits.data(), 1, at);
    });
  }

  // Writes the gradients, and returns the weighted KL term.
  double differentiate(double kl_weight) const {
    std::vector<float> first(layers * (spec.kind == MaskKind::kIbp ? spec.width : 1));
    std::vector<float> second(first.size());
    const double kl = spec.kind == MaskKind::kSticks ? of_sticks(kl_weight, first, second)
                      : spec.kind == MaskKind::kIbp  ? of_unit_rates(kl_weight, first, second)
                                                     : of_layer_rates(kl_weight, first);
    const Index hidden = spec.hidden_layers();
    if (spec.grad_first) std::copy(first.begin() + hidden, first.end(), spec.grad_first);
    if (spec.grad_second) std::copy(second.begin() + hidden, second.end(), spec.grad_second);
    return kl;
  }

  double of_sticks(double kl_weight, std::vector<float>& grad_a, std::vector<float>& grad_b) const {
    const Sticks& sticks = *values.sticks;
    const Index hidden = spec.hidden_layers();
    std::vector<float> a(layers), b(layers);
    const auto add = [&](Index from) {
      for (Index k = from; k < layers; ++k) grad_a[k] += a[k], grad_b[k] += b[k];
    };
    for (Index c = 0; spec.learns() && c < calls; ++c) {
      structure_backward(structure(c), &values.depths[c * per_call],
                         &values.grads[c * per_call * values.sample_stride], a.data(), b.data(), 1);
      add(0);
    }
    double kl = 0;
    if (const double weight = kl_weight * spec.kl_scale; weight != 0) {
      const Index priors = spec.prior_alpha.size(), each = spec.layers / priors;
      for (Index p = 0, k = hidden; p < priors; ++p, k += each) {
        float term;
        beta_kl({&sticks.a[k], &sticks.b[k], each, spec.prior_alpha[p], spec.prior_beta[p], weight},
                &term, &a[k], &b[k]);
        kl += term;
      }
      add(hidden);
    }
    // From here on the gradients are those for ln a and ln b.
    for (Index k = 0; k < layers; ++k) grad_a[k] *= sticks.a[k], grad_b[k] *= sticks.b[k];
    kl += charge_for_size(kl_weight * spec.layer_cost, &grad_a[hidden], &grad_b[hidden]);
    for (Index k = hidden; !sticks.logs && k < layers; ++k) {
      grad_a[k] *= sigmoid_of(spec.first[k - hidden]) / sticks.a[k];
      grad_b[k] *= sigmoid_of(spec.second[k - hidden]) / sticks.b[k];
    }
    return kl;
  }

  // The charge is cost E[pi_j] for each layer j that is not free. Its gradient in ln a_k, for
  // k <= j, is that times 1 - E[nu_k].
  double charge_for_size(double cost, float* grad_a, float* grad_b) const {
    if (cost == 0) return 0;
    const float* a = &values.sticks->a[spec.hidden_layers()];
    const float* b = &values.sticks->b[spec.hidden_layers()];
    const auto mean = [=](Index k) { return 1 / (1 + double{b[k]} / a[k]); };
    std::vector<double> rates(spec.layers);
    for (Index k = 0; k < spec.layers; ++k) rates[k] = mean(k) * (k ? rates[k - 1] : 1);
    double total = 0;
    for (Index k = spec.layers - 1; k >= 0; --k) {
      if (k >= spec.free_layers) total += cost * rates[k];
      const float gradient = static_cast<float>((1 - mean(k)) * total);
      grad_a[k] += gradient, grad_b[k] -= gradient;
    }
    return total;
  }

  // A mask is m = z / keep, and dz / dlogit = z (1 - z) / temperature. A layer's KL term is
  // l^2 |W|^2 / (2 keep) - M H(keep), where a masked input has no W.
  double of_layer_rates(double kl_weight, std::vector<float>& grad_logits) const {
    const Operation& stack = call.net.operations[spec.stack];
    const double decay = spec.alpha * spec.alpha;
    const float sharpness = 1 / spec.temperature;
    double kl = 0;
    for (Index k = 0; k < layers; ++k) {
      const float keep = keep_rate(k);
      const double logit = spec.first[k];
      double gradient = 0, squares = 0;
      for (Index s = 0; spec.learns() && s < all_samples; ++s) {
        const Index at = s * values.sample_stride + k * values.layer_stride;
        gradient += sum_over(values.layer_stride, [&](Index i, Index left) FASTSB_LAMBDA {
          const Vec m = load(&values.drawn[at + i], left), g = load(&values.grads[at + i], left);
          return g * (load(&values.slopes[at + i], left) * (sharpness / keep) - m * (1 - keep));
        });
      }
      if (const Index offset = (k - stack.layer) * stack.weight_size; offset >= 0) {
        const float *weight = stack.values[0].weight + offset, factor = kl_weight * decay / keep;
        float* grad = stack.grads[0].weight ? stack.grads[0].weight + offset : nullptr;
        squares = sum_over(stack.weight_size, [=](Index i, Index left) FASTSB_LAMBDA {
          const Vec w = load(weight + i, left);
          if (grad) store(grad + i, fma(w, splat(factor), load(grad + i, left)), left);
          return w * w;
        });
      }
      const double log_total = std::max(logit, 0.0) + std::log1p(std::exp(-std::abs(logit)));
      const double penalty = decay / 2 * squares / keep;
      kl += penalty - spec.width * (log_total - keep * logit);
      grad_logits[k] = gradient + kl_weight * (1 - keep) * (spec.width * logit * keep - penalty);
    }
    return kl_weight * kl;
  }

  template <class Term>
  static double sum_over(Index n, Term term) {
    double total = 0;
    for (Index i = 0; i < n;) {
      Vec part{};
      for (int step = 0; step < 32 && i < n; ++step, i += kLanes) part += term(i, n - i);
      total += sum(part);
    }
    return total;
  }

  double of_unit_rates(double kl_weight, std::vector<float>& grad_a,
                       std::vector<float>& grad_b) const {
    const Index units = layers * spec.width, n = spec.width;
    const Kumaraswamy rates{spec.first, spec.second, units, 0, spec.alpha};
    std::vector<float> unused(2 * units), grad_logits(units);
    kumaraswamy_backward(rates, unused.data(), kl_weight, grad_a.data(), grad_b.data(), 1);
    float kl;
    kumaraswamy_forward(rates, unused.data(), &kl, 1);
    for (Index s = 0; spec.learns() && s < all_samples; ++s) {
      for (Index k = 0; k < layers; ++k) {
        const Index at = s * values.sample_stride + k * values.layer_stride;
        for_vectors(n, [&](Index u, Index left) {
          Vec total{};
          for (Index i = at + u; i < at + values.layer_stride; i += n) {
            total = fma(load(&values.grads[i], left), load(&values.slopes[i], left), total);
          }
          store(&grad_logits[k * n + u], total / static_cast<float>(spec.temperature), left);
        });
      }
      for (Index u = 0; u < units; u += kWideLanes) {
        const Index left = units - u;
        const UnitRate rate(spec, &values.uniforms[s * units], u, left);
        const Wide slope = load_wide(&grad_logits[u], left) / -expm1(rate.log_pi);
        const Wide of_log_pi = rate.log_pi < -1e-30 ? slope : Wide{};
        const Wide of_t = of_log_pi * rate.inverse_a * exp(rate.t) / expm1(rate.t);
        const Wide of_log_b = rate.t == rate.free_t ? -of_t * rate.t : Wide{};
        store_wide(&grad_a[u], load_wide(&grad_a[u], left) - of_log_pi * rate.log_pi, left);
        store_wide(&grad_b[u], load_wide(&grad_b[u], left) + of_log_b, left);
      }
    }
    return kl_weight * kl;
  }
};

}  // namespace

bool network_draw(NetworkCall& call, const std::int64_t* seeds, int threads) {
  const std::vector<Masks>& specs = call.net.masks;
  for (MaskValues& values : call.masks) values.seeds.clear();
  for (Index c = 0; c < (call.net.separate_calls ? call.samples : 1); ++c) {
    for (size_t i = 0; i < specs.size(); ++i) {
      for (Index n = 0; n < specs[i].seeds_per_draw(); ++n) call.masks[i].seeds.push_back(*seeds++);
    }
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    if (!specs[i].seeds_per_draw()) continue;
    if (!MaskDraw{call, specs[i], call.masks[i], threads}.draw()) return false;
  }
  return true;
}

double network_kl(NetworkCall& call, double kl_weight) {
  double kl = 0;
  for (size_t i = 0; i < call.masks.size(); ++i) {
    const Masks& spec = call.net.masks[i];
    if (spec.first) kl += MaskDraw{call, spec, call.masks[i], 1}.differentiate(kl_weight);
  }
  return kl;
}

}  // namespace fastsb::FASTSB_ISA
