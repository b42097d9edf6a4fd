// The forward pass that keeps a tape. Threads share each layer's activations, which mostly leaves a
// sample with one thread, and meet once a layer.
#include "entry_points.h"
#include "stack/merged.h"
#include "stack/states.h"

namespace fastsb::FASTSB_ISA {
namespace {

template <class Geometry>
struct Forward : States<Geometry> {
  using Base = States<Geometry>;
  using Base::plan, Base::geometry, Base::in;

  float* tape;
  Team team;

  // Calls body(sample, part) for this thread's share of these samples' arrays.
  template <class Body>
  void for_share(Range samples, Body body) const {
    const Index extent = geometry.extent();
    const Range mine = team.share(samples.size() * extent, kRowGrain);
    for (Index s = samples.begin, start = 0; s < samples.end; ++s, start += extent) {
      const Range part{std::max(mine.begin - start, Index{0}), std::min(mine.end - start, extent)};
      if (part.size() > 0) body(s, geometry.along_extent(part));
    }
  }

  // emit(i)(b, W h) for the units of `which`.
  template <class H, class Emit>
  void multiply(Index layer, const Index* units, Range which, Range body, H h, Emit emit) const {
    const Index fan_in = plan.fan_in();
    const float* weight = in.weight + layer * plan.width * fan_in;
    geometry.template with_taps<1>([&](auto taps) {
      product(
          which, body, {0, plan.width}, taps, [=](Index i) { return weight + units[i] * fan_in; },
          [=](Index j) { return j * taps.size(); }, h, emit);
    });
  }

  void multiply_merged(Index layer, Range samples) const {
    const std::vector<Index>& units = plan.merged_units(layer, samples.begin);
    if (units.empty()) return;
    const Merged h(plan, this->rows, Merged::kState, samples);
    const Merged result(plan, this->rows, Merged::kActivation, samples);
    h.gather(this->rows, layer, team.share(plan.width));
    team.barrier();
    for_runs(team.share(units.size()), kBlock, kTileRows, [&](Range some) {
      multiply(layer, units.data(), some, h.body(), h.row, [&](Index i) {
        return [row = result.row(units[i])](Index b, Vec v) { store(row + b, v); };
      });
    });
    team.barrier();
  }

  void preactivate(Index layer, Index sample, Range activations) const {
    const Index* units = plan.units.data();
    const auto to_tape = [&](Index i) {
      float* row = tape + plan.preactivation(i);
      const float bias = value_or(in.bias, layer * plan.width + units[i], 0);
      return [=](Index b, Vec v) { store(row + b, v + bias); };
    };
    if (plan.merged_units(layer, sample).empty()) {
      multiply(layer, units, activations, plan.body, this->row_of(layer, sample), to_tape);
    } else {
      const Range group = plan.group_from(sample - sample % plan.group);
      const Merged result(plan, this->rows, Merged::kActivation, group);
      for (Index i = activations.begin; i < activations.end; ++i) {
        result.get(sample, units[i], to_tape(i));
      }
    }
    // The tape is a tensor that others may compare or hash, so none of it is left undefined.
    for (Index i = activations.begin; i < activations.end; ++i) {
      float* row = tape + plan.preactivation(i);
      for (Index b = 0; b < plan.body.begin; b += kLanes) store(row + b, Vec{});
      for (Index b = plan.body.end; b < plan.stride; b += kLanes) store(row + b, Vec{});
    }
  }

  // Two passes, the second about the first's mean: E[x^2] - E[x]^2 would cancel.
  void measure(Index layer, Range activations) const {
    const double share = 1.0 / plan.values();
    const float slope = in.slope;
    if (!in.norm || in.mean) {
      for (Index i = activations.begin; i < activations.end; ++i) {
        const Affine fixed(in, layer * plan.width + plan.units[i]);
        float* moments = tape + plan.moments(i);
        moments[kMean] = fixed.mean, moments[kVariance] = 0,
        moments[kInverseStd] = fixed.inverse_std;
      }
      return;
    }

    for (Index i = activations.begin; i < activations.end; ++i) {
      const float* row = tape + plan.preactivation(i);
      const TwoSums total = sum_vectors(geometry, [&](Index b, auto trim, Vec& s, Vec&) {
        s += trim(leaky(load(row + b), slope));
      });
      tape[plan.moments(i) + kMean] = static_cast<float>(total.first * share);
    }
    for (Index i = activations.begin; i < activations.end; ++i) {
      const float* row = tape + plan.preactivation(i);
      float* moments = tape + plan.moments(i);
      const float centre = moments[kMean];
      const TwoSums total = sum_vectors(geometry, [&](Index b, auto trim, Vec& s, Vec& squares) {
        const Vec d = trim(leaky(load(row + b), slope) - centre);
        s += d, squares = fma(d, d, squares);
      });
      const double offset = total.first * share;
      moments[kMean] = static_cast<float>(centre + offset);
      moments[kVariance] =
          static_cast<float>(std::max(total.second * share - offset * offset, 0.0));
    }
    // Apart, so that the roots do not wait in turn at the end of each long chain above.
    for (Index i = activations.begin; i < activations.end; ++i) {
      float* moments = tape + plan.moments(i);
      moments[kInverseStd] = inverse_std(moments[kVariance]);
    }
  }

  // Computes `live`, which belong to one branch, unless an earlier group has, and advances
  // `samples`.
  void run_branch(Index layer, Range live, Range samples, bool compute) const {
    // Short rows are still in cache for the element-wise passes if few are computed at a time.
    // Each block reads the whole state, though, so a wide layer takes larger ones.
    const Index step = rows_at_once(plan),
                few_rows = plan.width > kPackFrom ? kBlock : 4 * kTileRows;
    const Index block = step < kTileRows ? live.size() : few_rows;
    for (Index begin = live.begin; begin < live.end; begin += block) {
      const Index end = std::min(begin + block, live.end);
      if (compute) preactivate(layer, samples.begin, {begin, end});
      for (Index i = begin; i < end; i += step) {
        const Range few{i, std::min(i + step, end)};
        if (compute) measure(layer, few);
        for (Index s = samples.begin; s < samples.end; ++s) this->advance(layer, s, few);
      }
    }
  }

  void run_layer(Index layer, Range samples) const {
    const Range all = plan.activations(layer, samples), share = team.share(all.size());
    if (all.size() == 0) return;
    if (plan.row_masks) {
      for (Index s = samples.begin; s < samples.end; ++s) {
        this->load_row_masks(layer, s, team.share(plan.width, kLanes));
      }
      team.barrier();
    }
    if constexpr (std::is_same_v<Geometry, Dense>) multiply_merged(layer, samples);
    const Range mine{all.begin + share.begin, all.begin + share.end};
    if (plan.pooled(layer)) run_branch(layer, mine, samples, samples.begin == 0);
    for (Index s = samples.begin; s < samples.end && !plan.pooled(layer); ++s) {
      const Range live = plan.branch(layer, s).activations;
      run_branch(layer, {std::max(live.begin, mine.begin), std::min(live.end, mine.end)},
                 {s, s + 1}, true);
    }
    team.barrier();
  }

  void run(float* out) const {
    const auto load = [&](Index s, auto part) { this->load_input(s, part); };
    if (plan.shared_input) for_share({0, 1}, load);
    for (Index first = 0; first < plan.samples; first += plan.group) {
      const Range samples = plan.group_from(first);
      if (first > 0) team.barrier();  // the last group's output has been read
      if (!plan.shared_input) for_share(samples, load);
      team.barrier();
      for (Index layer = 0; layer < plan.depth; ++layer) run_layer(layer, samples);
      for_share(samples, [&](Index s, auto part) {
        geometry.write(out + s * plan.values() * plan.width, in.channels_last, part,
                       this->row_of(plan.depth, s));
      });
    }
  }
};

// One observation of a unit is the average, over the samples in which it was live, of their means
// and unbiased variances. Observations are averaged evenly until the momentum outweighs 1 / count.
void track(const StackPlan& plan, const float* tape, const RunningStats& stats) {
  struct Pool {
    double mean = 0, var = 0, samples = 0;
  };
  std::vector<Pool> pools(plan.width);
  const double unbias = static_cast<double>(plan.values()) / (plan.values() - 1);
  for (Index layer = 0; layer < plan.depth; ++layer) {
    std::fill(pools.begin(), pools.end(), Pool{});
    const Range all = plan.activations(layer, {0, plan.samples});
    for (Index i = all.begin; i < all.end; ++i) {
      Pool& pool = pools[plan.units[i]];
      const float* moments = tape + plan.moments(i);
      pool.mean += moments[kMean], pool.var += moments[kVariance], pool.samples += 1;
    }
    for (Index u = 0; u < plan.width; ++u) {
      const Pool& pool = pools[u];
      if (pool.samples == 0) continue;
      const Index i = layer * plan.width + u;
      const double rate = std::max<double>(kNormMomentum, 1.0 / ++stats.count[i]);
      const double weight = rate / pool.samples;
      stats.mean[i] = static_cast<float>((1 - rate) * stats.mean[i] + weight * pool.mean);
      stats.var[i] = static_cast<float>((1 - rate) * stats.var[i] + weight * unbias * pool.var);
    }
  }
}

}  // namespace

bool any_live(const float* z, Index n, float cutoff) {
  Vec live{};
  for (Index i = 0; i < n; i += kLanes) {
    live = abs(load(z + i, n - i)) <= cutoff ? live : splat(1);
  }
  return sum(live) > 0;
}

void stack_forward(const StackPlan& plan, const StackInputs& in, const RunningStats& stats,
                   float* out, float* tape, float* scratch) {
  parallel(plan.threads, [&](Team team) {
    plan.images ? Forward<Images>{{plan, in, tape, scratch}, tape, team}.run(out)
                : Forward<Dense>{{plan, in, tape, scratch}, tape, team}.run(out);
  });
  if (stats.count && plan.values() > 1) track(plan, tape, stats);
}

}  // namespace fastsb::FASTSB_ISA
