// The stack as an operation: walks whose roots and leaves are the caller's arrays.
#include <atomic>

#include "entry_points.h"
#include "stack/moment_pool.h"
#include "stack/walk.h"
#include "threads/trial.h"

namespace fastsb::FASTSB_ISA {
namespace {

std::vector<Layer> layers_of(const StackPlan& plan, const StackInputs& in,
                             const LayerArrays& grads) {
  std::vector<Layer> layers;
  const Index size = plan.width * plan.width * plan.taps.size();
  for (Index k = 0; k < plan.depth; ++k) {
    layers.push_back(layer_of(in.layers, grads, in.norm, k, plan.width, size));
  }
  return layers;
}

// The offset of a row of a sample's state, or of its output, which may be a mean over the pixels.
Index state_at(const StackPlan& plan, Index sample, Index row, bool pooled = false) {
  return (sample * plan.rows + row) * plan.width * (pooled ? 1 : plan.lines * plan.pixels);
}

float pixel_share(const StackPlan& plan) { return 1.0f / (plan.lines * plan.pixels); }

// Takes the plan's batch, from row `first` on, through every root.
template <class Geometry>
void walk_forward(const StackPlan& plan, const StackInputs& in, WalkArrays arrays, Index first,
                  Team team, float* out) {
  if (plan.row_masks) arrays.masks += first * plan.width;
  Walk<Geometry> walk(plan, arrays, {true, false, false}, team);
  Geometry& geometry = walk.geometry;
  geometry.batch = std::min(plan.batch, plan.rows - first);
  const auto write = [&](const Node& leaf, Rows) {
    for (Index i = leaf.samples.begin; i < leaf.samples.end; ++i) {
      float* target = out + state_at(plan, plan.order[i], first, in.pooled);
      in.pooled ? geometry.pool(target, pixel_share(plan), walk.mine, walk.state(leaf.state))
                : geometry.write(target, in.channels_last, walk.mine, walk.state(leaf.state));
    }
  };
  for (Index root = 0; root < plan.roots.end; ++root) {
    if (root) team.barrier();
    geometry.read(in.h + state_at(plan, root, first), in.channels_last, walk.mine, walk.state(0));
    walk.run(plan.nodes[root], write);
  }
}

template <class Geometry>
void walk_backward(const StackPlan& plan, const StackInputs& in, const WalkArrays& arrays,
                   const float* grad_out, const StackGrads& grads, Team team) {
  Walk<Geometry> walk(plan, arrays, {false, true, grads.h != nullptr}, team);
  const Geometry& geometry = walk.geometry;
  const auto read = [&](const Node& leaf, Rows g) {
    for (Index i = leaf.samples.begin; i < leaf.samples.end; ++i) {
      const float* source = grad_out + state_at(plan, plan.order[i], 0, in.pooled);
      const Rows target = i == leaf.samples.begin ? g : walk.spare_rows();
      in.pooled ? geometry.spread(source, pixel_share(plan), walk.mine, target)
                : geometry.read(source, grads.out_is_channels_last, walk.mine, target);
      if (i > leaf.samples.begin) walk.add(g, target);
    }
  };
  for (Index root = 0; root < plan.roots.end; ++root) {
    const Index at = state_at(plan, root, 0);
    if (root) team.barrier();
    if (grads.layers.weight || plan.layer_norm) {
      geometry.read(in.h + at, in.channels_last, walk.mine, walk.state(0));
    }
    walk.run(plan.nodes[root], read);
    if (grads.h) geometry.write(grads.h + at, in.channels_last, walk.mine, walk.gradient());
  }
}

template <class Body>
void with_geometry(const StackPlan& plan, Body body) {
  switch (plan.layout) {
    case Layout::kDense:
      return body(Dense(plan));
    case Layout::kPadded:
      return body(Padded(plan));
    case Layout::kInterleaved:
      return body(Interleaved(plan));
  }
}

}  // namespace

bool any_live(const float* z, Index n, float cutoff) {
  constexpr Index kAtOnce = 8 * kLanes;
  for (Index begin = 0; begin < n; begin += kAtOnce) {
    Ints live{};
    for (Index i = begin; i < std::min(begin + kAtOnce, n); i += kLanes) {
      live |= ~(abs(load(z + i, n - i)) <= cutoff);
    }
    if (any(live)) return true;
  }
  return false;
}

// A chunked pass has a tape and scratch memory for each walker, and one set of moments after them.
void stack_forward(const StackPlan& plan, const StackInputs& in, float* out, float* tape,
                   float* scratch) {
  const std::vector<Layer> layers = layers_of(plan, in, {});
  float* moments = tape + plan.walkers * plan.tape_rows_size();
  set_fixed_moments(plan, layers.data(), moments);
  const Index each = plan.scratch(true, false).size;
  std::atomic<Index> next{0};
  with_geometry(plan, [&](auto geometry) {
    const auto run = [&](Index chunk, int walker, Team team) {
      const WalkArrays arrays{layers.data(),
                              in.masks,
                              nullptr,
                              in.slope,
                              tape + walker * plan.tape_rows_size(),
                              moments,
                              scratch + walker * each};
      walk_forward<decltype(geometry)>(plan, in, arrays, chunk * plan.batch, team, out);
    };
    const TeamTrial trial(plan.sure_threads, plan.threads, plan.work * plan.chunks());
    parallel(trial.threads * plan.walkers, [&](Team team) {
      if (plan.walkers > 1) {
        for (Index chunk; (chunk = next++) < plan.chunks();) run(chunk, team.rank, {0, 1});
      } else {
        for (Index chunk = 0; chunk < plan.chunks(); ++chunk) run(chunk, 0, team), team.barrier();
      }
    });
  });
  if (in.norm.fixed || !in.norm.running.count || plan.values() < 2) return;
  MomentPool pool;
  pool.add(plan, moments);
  pool.observe(in.norm.running, plan.values());
}

void stack_backward(const StackPlan& plan, const StackInputs& in, const float* grad_out,
                    float* tape, const StackGrads& grads, float* scratch) {
  const LayerArrays& own = grads.layers;
  const std::vector<Layer> layers = layers_of(plan, in, own);
  const WalkArrays arrays{
      layers.data(), in.masks, grads.masks, in.slope, tape, tape + plan.tape_rows_size(), scratch};
  with_geometry(plan, [&](auto geometry) {
    const TeamTrial trial(plan.sure_threads, plan.threads, 2 * plan.work);
    parallel(trial.threads, [&](Team team) {
      if (own.weight && !grads.weight_is_clear) {
        const Range share = team.share(plan.layers * plan.width * plan.width * plan.taps.size());
        std::fill_n(own.weight + share.begin, share.size(), 0.0f);
      }
      walk_backward<decltype(geometry)>(plan, in, arrays, grad_out, grads, team);
    });
  });
}

}  // namespace fastsb::FASTSB_ISA
