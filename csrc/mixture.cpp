// The central intervals of mixtures of Gaussians, one in each lane. The method is described in
// kernels/reference/_mixture.py.
#include "entry_points.h"
#include "parallel.h"
#include "simd/math.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr int kMostSteps = 200;
constexpr float kLeastScale = 1e-30f;

// These return `bound` for a NaN.
FASTSB_INLINE Vec at_least(Vec x, Vec bound) { return x > bound ? x : bound; }
FASTSB_INLINE Vec at_most(Vec x, Vec bound) { return x < bound ? x : bound; }

// The mixtures of `left` columns, from `first` on. A sign of -1 mirrors them.
struct Columns {
  const MixtureInterval& all;
  Index first, left;
  float sign;

  FASTSB_INLINE Vec mean(Index c) const {
    return sign * load(all.means + c * all.columns + first, left);
  }
  FASTSB_INLINE Vec scale(Index c) const {
    const float* scales = all.scales + c * all.scale_component_stride;
    const Vec scale = all.scale_column_stride ? load(scales + first, left) : splat(*scales);
    return scale < kLeastScale ? splat(kLeastScale) : scale;
  }
};

// The distribution function at a point, and its first two derivatives.
struct Expansion {
  Vec cdf{}, density{}, slope{};
};

template <bool SharedScale>
FASTSB_INLINE Expansion expand(const Columns& columns, Vec x) {
  Expansion sum;
  Vec inverse = 1.0f / columns.scale(0);
  for (Index c = 0; c < columns.all.components; ++c) {
    if (!SharedScale) inverse = 1.0f / columns.scale(c);
    // Beyond 12 scales a tail is negligible beside the least level, and products stay normal.
    const Vec t = at_most(at_least((x - columns.mean(c)) * inverse, splat(-12)), splat(12));
    const Normal normal = standard_normal(t);
    const Vec weight = splat(columns.all.weights[c]);
    const Vec height = abs(t) < 12.0f ? weight * inverse * normal.density : Vec{};
    sum.cdf = fma(weight, normal.cdf, sum.cdf);
    sum.density += height;
    sum.slope = fma(height, -t * inverse, sum.slope);
  }
  return sum;
}

Vec lower_end(const Columns& columns) {
  const MixtureInterval& all = columns.all;
  const Vec first = columns.mean(0), infinity = splat(__builtin_inff());
  Vec low = infinity, high = -infinity, least_scale = infinity, shift{}, square{}, poison{};
  for (Index c = 0; c < all.components; ++c) {
    const Vec mean = columns.mean(c), scale = columns.scale(c), offset = mean - first;
    const Vec end = fma(splat(all.z), scale, mean), weight = splat(all.weights[c]);
    low = at_most(end, low), high = at_least(end, high), least_scale = at_most(scale, least_scale);
    shift = fma(weight, offset, shift);
    square = fma(weight, fma(offset, offset, scale * scale), square);
    poison = fma(end, Vec{}, poison);  // `poison` becomes NaN unless the component is finite.
  }
  Vec x = first + shift + all.z * sqrt(at_least(square - shift * shift, Vec{}));
  x = at_most(at_least(x, low), high);
  const Vec tolerance = least_scale * (0.01f / (1 - all.z));
  Vec last_step = high - low, earlier_step = 2.0f * last_step;
  Ints pending = (low < high) & (poison == 0.0f);
  for (int steps = 0; steps < kMostSteps && any(pending); ++steps) {
    const Expansion at =
        all.scale_component_stride ? expand<false>(columns, x) : expand<true>(columns, x);
    const Ints below = at.cdf < all.tail;
    low = below ? x : low, high = below ? high : x;
    const Vec newton = -log(at.cdf / all.tail) * at.cdf / at.density;
    const Vec factor = 1.0f + 0.5f * newton * (at.slope / at.density - at.density / at.cdf);
    const Vec step = newton / at_most(at_least(factor, splat(0.5f)), splat(2)), next = x + step;
    const Ints is_last = (abs(newton) <= tolerance) | (next == x);
    const Ints is_safe = (low < next) & (next < high) & (2.0f * abs(step) < earlier_step);
    const Vec middle = 0.5f * low + 0.5f * high, moved = (is_last | is_safe) ? next : middle;
    earlier_step = last_step, last_step = abs(moved - x);
    x = pending ? moved : x;
    pending &= ~is_last & (low < middle) & (middle < high);
  }
  return x + poison;
}

}  // namespace

void mixture_interval(const MixtureInterval& all, float* ends, int threads) {
  parallel(useful_threads(threads, all.components * all.columns, 8192), [&](Team team) {
    const Range mine = team.share(all.columns, kLanes);
    for (Index first = mine.begin; first < mine.end; first += kLanes) {
      const Index left = mine.end - first;
      store(ends + first, lower_end({all, first, left, 1}), left);
      store(ends + all.columns + first, -lower_end({all, first, left, -1}), left);
    }
  });
}

}  // namespace fastsb::FASTSB_ISA
