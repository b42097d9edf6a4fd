// Concrete and Gumbel-softmax draws. Threads share the logits; backward regenerates the noise and
// sums over the samples in order.
#include <limits>
#include <vector>

#include "entry_points.h"
#include "parallel.h"
#include "sampling/noise.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr Index kBlockValues = 2048;

Index rows_per_block(const Relaxation& r) { return std::max<Index>(1, kBlockValues / r.classes); }

int team_size(const Relaxation& r, int threads) {
  return useful_threads(threads, r.samples * r.rows * r.classes, 8192);
}

// Calls body(rank, sample, first, n) for blocks of whole rows, counted in values. With `ordered`,
// one thread sees all the samples of a block, in order.
template <class Body>
void for_blocks(const Relaxation& r, int threads, bool ordered, Body body) {
  const Index block = rows_per_block(r), blocks = ceil_div(r.rows, block);
  parallel(team_size(r, threads), [&](Team team) {
    const Range mine = team.share(blocks * r.samples, ordered ? r.samples : 1);
    for (Index task = mine.begin; task < mine.end; ++task) {
      const Index row = task / r.samples * block;
      body(team.rank, task % r.samples, row * r.classes, std::min(block, r.rows - row) * r.classes);
    }
  });
}

// A hard draw is on if its uniform exceeds sigmoid(-logit), and a run of equal logits needs that
// threshold only once. A uniform within rounding of it is decided by the definition.
void draw_hard(std::uint64_t seed, Index sample, Index first, Index n, const float* logits,
               float* z) {
  Vec last_logit{}, threshold = splat(0.5f);
  for_uniforms(seed, sample, first, n, [&](Index i, Vec u, Index left) FASTSB_LAMBDA {
    const Vec logit = load(logits + i, left);
    if (any(logit != last_logit)) last_logit = logit, threshold = sigmoid(-logit);
    const bool close = any(~(abs(u - threshold) > 2e-6f));
    store(z + i, close ? concrete(logit, u, 1, true) : u > threshold ? splat(1) : Vec{}, left);
  });
}

// Sets y = logits + Gumbel noise.
void perturb(const Relaxation& r, Index sample, Index first, Index n, float* y) {
  for_uniforms(r.seed, sample, first, n, [&](Index i, Vec u, Index left) {
    store(y + i, load(r.logits + first + i, left) + gumbel(u), left);
  });
}

// Row operations take whole vectors while they can, so short rows run as plain scalar loops.
float row_max(const float* y, Index n) {
  float top = -std::numeric_limits<float>::infinity();
  Index i = 0;
  if (n >= kLanes) {
    Vec tops = splat(top);
    for (; i + kLanes <= n; i += kLanes) tops = load(y + i) > tops ? load(y + i) : tops;
    for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  }
  for (; i < n; ++i) top = std::max(top, y[i]);
  return top;
}

// Returns the sum of y, times `weights` if given.
FASTSB_INLINE float row_sum(const float* y, const float* weights, Index n) {
  double total = 0;
  Index i = 0;
  while (i + kLanes <= n) {
    Vec part{};
    for (int step = 0; step < 32 && i + kLanes <= n; ++step, i += kLanes) {
      part = weights ? fma(load(y + i), load(weights + i), part) : part + load(y + i);
    }
    total += sum(part);
  }
  for (; i < n; ++i) total += weights ? y[i] * weights[i] : y[i];
  return static_cast<float>(total);
}

void softmax_rows(float* y, Index n, Index classes, float temperature) {
  for (float* row = y; row < y + n; row += classes) {
    const float top = row_max(row, classes);
    for (Index c = 0; c < classes; ++c) row[c] -= top;
  }
  for (Index i = 0; i < n; i += kLanes) {
    store(y + i, exp_negative(load(y + i, n - i) / temperature), n - i);
  }
  for (float* row = y; row < y + n; row += classes) {
    const float scale = 1 / row_sum(row, nullptr, classes);
    for (Index c = 0; c < classes; ++c) row[c] *= scale;
  }
}

// A row whose softmax would be NaN is NaN here too.
void one_hot_rows(float* y, Index n, Index classes) {
  for (float* row = y; row < y + n; row += classes) {
    const float top = row_max(row, classes);
    bool valid = std::isfinite(top);
    Index winner = 0;
    for (Index c = classes - 1; c >= 0; --c) {
      winner = row[c] == top ? c : winner, valid &= row[c] == row[c];
    }
    const float fill = valid ? 0 : std::numeric_limits<float>::quiet_NaN();
    for (Index c = 0; c < classes; ++c) row[c] = fill + (c == winner);
  }
}

}  // namespace

void uniforms(std::uint64_t seed, Index sample, Index first, Index n, float* out) {
  for_uniforms(seed, sample, first, n,
               [&](Index i, Vec u, Index left) { store(out + i, u, left); });
}

void concrete_forward(const Relaxation& r, bool hard, float* out, int threads) {
  for_blocks(r, threads, false, [&](int, Index s, Index first, Index n) {
    float* z = out + s * r.rows + first;
    const float* logits = r.logits + first;
    if (hard) return draw_hard(r.seed, s, first, n, logits, z);
    // Short loops let the processor overlap the chains of several vectors.
    alignas(64) float noise[kBlockValues];
    fill_logistic(r.seed, s, first, n, noise);
    for_vectors(n, [=, &noise, temperature = r.temperature](Index i, Index left) FASTSB_LAMBDA {
      store(z + i, sigmoid((load(logits + i, left) + load(noise + i)) / temperature), left);
    });
  });
}

void concrete_backward(const Relaxation& r, const float* grad_out, float* grad, int threads) {
  for_blocks(r, threads, true, [&](int, Index s, Index first, Index n) {
    const float* upstream = grad_out + s * r.rows + first;
    for_uniforms(r.seed, s, first, n, [&](Index i, Vec u, Index left) {
      const Vec slope = concrete_slope(load(r.logits + first + i, left), u, r.temperature);
      const Vec before = s == 0 ? Vec{} : load(grad + first + i, left);
      store(grad + first + i, fma(load(upstream + i, left), slope, before), left);
    });
  });
}

void gumbel_forward(const Relaxation& r, bool hard, float* out, int threads) {
  for_blocks(r, threads, false, [&](int, Index s, Index first, Index n) {
    float* y = out + s * r.rows * r.classes + first;
    perturb(r, s, first, n, y);
    hard ? one_hot_rows(y, n, r.classes) : softmax_rows(y, n, r.classes, r.temperature);
  });
}

// Sets dlogits = sum over samples of p (g - <p, g>) / temperature.
void gumbel_backward(const Relaxation& r, const float* grad_out, float* grad, int threads) {
  const Index classes = r.classes, block = rows_per_block(r) * classes;
  const float inverse_temperature = 1 / r.temperature;
  std::vector<float> scratch(team_size(r, threads) * block);
  for_blocks(r, threads, true, [&](int rank, Index s, Index first, Index n) {
    float *p = scratch.data() + rank * block, *total = grad + first;
    const float* g = grad_out + s * r.rows * classes + first;
    perturb(r, s, first, n, p);
    softmax_rows(p, n, classes, r.temperature);
    if (s == 0) std::fill_n(total, n, 0.0f);
    for (Index row = 0; row < n; row += classes) {
      const float mean = row_sum(p + row, g + row, classes);
      for (Index i = row; i < row + classes; ++i)
        total[i] += p[i] * (g[i] - mean) * inverse_temperature;
    }
  });
}

}  // namespace fastsb::FASTSB_ISA
