// The forward pass that keeps a tape. Threads share each layer's activations, which mostly leaves a
// sample with one thread, and meet once a layer.
#include "entry_points.h"
#include "simd/gemm.h"
#include "stack/residual.h"

namespace fastsb::FASTSB_ISA {
namespace {

struct Forward {
  const StackPlan& plan;
  const StackInputs& in;
  float* tape;
  States states;

  // Calls body(sheet, columns) for this thread's share of `sheets` (batch, width) arrays.
  template <class Body>
  void for_share(Team team, Index sheets, Body body) const {
    const Range mine = team.share(sheets * plan.columns, kRowGrain);
    for (Index s = 0; s < sheets; ++s) {
      const Index start = s * plan.columns;
      body(s,
           Range{std::max(mine.begin - start, Index{0}), std::min(mine.end - start, plan.columns)});
    }
  }

  void preactivate(Index layer, const Branch& branch, Range activations) const {
    const Index width = plan.width, *units = plan.units.data();

    const float* weight = in.weight + layer * width * width;
    product(
        activations, plan.columns, {0, width}, [=](Index i) { return weight + units[i] * width; },
        [](Index j) { return j; }, states.row_of(layer, branch.samples.begin),
        [&](Index i) {
          float* row = tape + plan.preactivation(i);
          const float bias = value_or(in.bias, layer * width + units[i], 0);
          return [=](Index b, Vec v) { store(row + b, v + bias); };
        });
  }

  // Two passes, the second about the first's mean: E[x^2] - E[x]^2 would cancel.
  void measure(Index layer, Range activations) const {
    const Index batch = plan.batch;
    const double share = 1.0 / batch;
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
    // One pass over all the rows at a time: their reductions then overlap.
    for (Index i = activations.begin; i < activations.end; ++i) {
      const float* row = tape + plan.preactivation(i);
      const TwoSums total = sum_vectors(plan.columns, batch, [&](Index b, auto trim, Vec& s, Vec&) {
        s += trim(leaky(load(row + b), slope));
      });
      tape[plan.moments(i) + kMean] = static_cast<float>(total.first * share);
    }
    for (Index i = activations.begin; i < activations.end; ++i) {
      const float* row = tape + plan.preactivation(i);
      float* moments = tape + plan.moments(i);
      const float centre = moments[kMean];
      const TwoSums total =
          sum_vectors(plan.columns, batch, [&](Index b, auto trim, Vec& s, Vec& squares) {
            const Vec d = trim(leaky(load(row + b), slope) - centre);
            s += d, squares = fma(d, d, squares);
          });
      const double offset = total.first * share;
      moments[kMean] = static_cast<float>(centre + offset);
      moments[kVariance] =
          static_cast<float>(std::max(total.second * share - offset * offset, 0.0));
      moments[kInverseStd] = inverse_std(moments[kVariance]);
    }
  }

  void run_layer(Team team, Index layer) const {
    if (plan.row_masks) {
      states.load_row_masks(layer, team.share(plan.width, kLanes));
      team.barrier();
    }
    const Range all = plan.activations(layer), mine = team.share(all.size());
    // Few enough rows that they are still in cache for the element-wise passes.
    const Index group = kTileRows * std::max<Index>(1, 2048 / plan.columns);
    for (Index n = 0; n < plan.branch_count(layer); ++n) {
      const Branch& branch = plan.branch(layer, n);
      const Index end = std::min(branch.activations.end, all.begin + mine.end);
      for (Index i = std::max(branch.activations.begin, all.begin + mine.begin); i < end;
           i += group) {
        const Range activations{i, std::min(i + group, end)};
        preactivate(layer, branch, activations);
        measure(layer, activations);
        for (Index s = branch.samples.begin; s < branch.samples.end; ++s) {
          states.advance(layer, s, activations);
        }
      }
    }
  }

  void run(Team team, float* out) const {
    const Index batch = plan.batch, width = plan.width;
    for_share(team, plan.inputs(),
              [&](Index s, Range columns) { states.load_input(s, columns, {0, width}); });
    team.barrier();
    for (Index layer = 0; layer < plan.depth; ++layer) {
      run_layer(team, layer);
      team.barrier();
    }
    for_share(team, plan.samples, [&](Index s, Range columns) {
      to_row_major(out + s * batch * width, batch, width, columns, {0, width},
                   states.row_of(plan.depth, s));
    });
  }
};

// One observation of a unit is the average, over the samples in which it was live, of their means
// and unbiased variances. Observations are averaged evenly until the momentum outweighs 1 / count.
void track(const StackPlan& plan, const float* tape, const RunningStats& stats) {
  struct Pool {
    double mean = 0, var = 0, samples = 0;
  };
  std::vector<Pool> pools(plan.width);
  const double unbias = static_cast<double>(plan.batch) / (plan.batch - 1);
  for (Index layer = 0; layer < plan.depth; ++layer) {
    std::fill(pools.begin(), pools.end(), Pool{});
    const Range all = plan.activations(layer);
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
  const Forward forward{plan, in, tape, {plan, in, tape, scratch, scratch + plan.states_size()}};
  parallel(plan.threads, [&](Team team) { forward.run(team, out); });
  if (stats.count && plan.batch > 1) track(plan, tape, stats);
}

}  // namespace fastsb::FASTSB_ISA
