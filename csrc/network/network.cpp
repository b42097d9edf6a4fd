// Threads take whole members, or in prediction whole chunks, and never meet. Only the walk of a
// single large network is shared.
#include <atomic>

#include "entry_points.h"
#include "network/embedding.h"
#include "network/likelihoods.h"
#include "stack/walk.h"

namespace fastsb::FASTSB_ISA {
namespace {

float* offset(float* array, Index by) { return array ? array + by : nullptr; }

// One member on one batch or chunk.
struct MemberRun {
  const Network& net;
  const NetworkBatch& batch;
  Index index;
  float *scratch, *own;  // the call's, and this worker's
  const NetworkScratch& at = batch.at;
  const Member& member = batch.members[index];
  const StackPlan& plan = member.plan;
  const Index features = net.features(), outputs = net.outputs;

  Rows staging() const { return {own + at.staging, round_up(features, kRowGrain) + kRowGrain}; }
  // The outputs, their targets, the rows' weights and their terms of the loss.
  Rows rows(Index first) const { return {own + at.rows + first * at.pitch, at.pitch}; }
  GainedWeight gained_weight() const {
    return {net, index, {own + at.weights, round_up(net.width, kRowGrain)}};
  }
  const float* head() const { return net.values.head_weight + index * outputs * net.width; }
  WalkArrays arrays(const Layer* layers) const {
    const Index masks = member.masks - batch.members[0].masks;
    return {layers,       member.masks,  offset(batch.grad_masks, masks),
            net.slope,    own + at.tape, scratch + member.moments,
            own + at.walk};
  }

  void list_layers(Layer* layers) const {
    const NetworkArrays none{}, &grads = batch.grads ? *batch.grads : none;
    const Norm of_input{net.input_stats.mean != nullptr, !batch.grads, net.input_stats};
    layers[0] =
        layer_of(net.values.input, grads.input, of_input, index, net.width, net.width * features);
    if (net.embeds) {
      layers[0].values.weight = scratch + member.weight;
      layers[0].grads.weight = batch.grads ? own + at.weight_gradient : nullptr;
    }
    const Norm norm{net.norm, net.norm && !batch.grads, net.stats[index]};
    for (Index k = 1; k < plan.depth; ++k) {
      layers[k] = layer_of(net.values.stacks[index], batch.grads ? grads.stacks[index] : none.input,
                           norm, k - 1, net.width, net.width * net.width);
    }
    set_fixed_moments(plan, layers, scratch + member.moments);
  }

  // The walk starts with the features' rows and a row of zeros.
  template <class RowOf>
  void load_features(const float* x, const EmbeddedBatch& embedded, Index count, RowOf row) const {
    const Rows to{own + at.walk, plan.stride}, from = staging();
    const Index channels = net.embedding.channels;
    const bool staged = net.embeds || batch.weights;
    for (Index i = 0; staged && i < count; ++i) {
      if (net.embeds) {
        embedded.features(row(i), offset(net.values.table, index * channels),
                          net.members * channels, from(i));
      } else {
        std::copy_n(x + row(i) * net.inputs, features, from(i));
      }
    }
    to_unit_major(staged ? from.start : x, count, staged ? from.stride : net.inputs,
                  {0, plan.columns}, {0, features}, to);
    std::fill_n(to(features), plan.columns, 0.0f);
  }

  void apply_head(ListedRows h, Range columns) const {
    const float* bias = net.values.head_bias + index * outputs;
    product(
        {0, outputs}, columns, {0, net.width}, OneTap{},
        [weight = head(), n = net.width](Index o) { return weight + o * n; },
        [](Index u) { return u; }, h,
        [=, out = rows(0)](Index o) {
          return [row = out(o), start = bias[o]](Index b, Vec v) { store(row + b, v + start); };
        });
  }

  void predict(const Layer* layers, const EmbeddedBatch& embedded, Index first, Index count) const {
    load_features(batch.x + first * net.inputs, embedded, count, [](Index i) { return i; });
    Walk<Dense> walk(plan, arrays(layers), {true, false, false}, {0, 1});
    walk.geometry.batch = count;
    walk.run(plan.nodes[0], [&](const Node& leaf, Rows) {
      apply_head(walk.state(leaf.state), plan.body);
      for (Index i = leaf.samples.begin; i < leaf.samples.end; ++i) {
        float* out = batch.out + (index * plan.samples + plan.order[i]) * outputs * batch.rows;
        for (Index o = 0; o < outputs; ++o) {
          std::copy_n(rows(0)(o), count, out + o * batch.rows + first);
        }
      }
    });
  }

  Rows table_gradient() const {
    return {own + at.table_gradient, round_up(net.embedding.channels, kLanes)};
  }

  void clear_gradients() const {
    const NetworkArrays& grads = *batch.grads;
    const auto clear = [](float* array, Index part, Index n) {
      if (array) std::fill_n(array + part * n, n, 0.0f);
    };
    const LayerArrays &input = grads.input, &stack = grads.stacks[index];
    clear(net.embeds ? own + at.weight_gradient : input.weight, net.embeds ? 0 : index,
          net.width * features);
    for (float* each : {input.bias, input.gain, input.shift}) clear(each, index, net.width);
    clear(stack.weight, 0, member.stale_layers * net.width * net.width);
    for (float* each : {stack.bias, stack.gain, stack.shift})
      clear(each, 0, net.layers * net.width);
    clear(grads.head_weight, index, outputs * net.width), clear(grads.head_bias, index, outputs);
    if (!net.embeds) return;
    clear(grads.log_gain, index, net.embedding.dense + net.embedding.columns());
    clear(table_gradient().start, 0, net.embedding.table_rows * table_gradient().stride);
    clear(own + at.feature_gradient, 0, features * plan.stride);
  }

  void load_targets() const {
    const Rows y = rows(outputs);
    float* weights = y(outputs);
    std::fill_n(y.start, (outputs + 1) * at.pitch, 0.0f);
    for (Index i = 0; i < plan.batch; ++i) {
      const Index b = member.rows[i];
      weights[i] = (batch.weights ? batch.weights[b * net.members + index] : 1) / batch.rows;
      if (batch.labels) y(0)[i] = batch.labels[b];
      for (Index o = 0; batch.y && o < outputs; ++o) y(o)[i] = batch.y[b * outputs + o];
    }
  }

  // Leaves the outputs' gradient in their place, and each row's term after the weights.
  void score(Range columns, float share) const {
    const Rows out = rows(0), y = rows(outputs);
    const float precision = net.values.log_scale ? std::exp(-2.0 * *net.values.log_scale) : 0;
    for (Index b = columns.begin; b < columns.end; b += kLanes) {
      const Vec weight = load(y(outputs) + b) * share;
      const Rows here{out.start + b, at.pitch}, truth{y.start + b, at.pitch};
      const Vec terms = batch.likelihood == Likelihood::kGaussian
                            ? gaussian_terms(here, truth, outputs, weight, precision)
                        : batch.likelihood == Likelihood::kCategorical
                            ? categorical_terms(here, load(truth.start), outputs, weight)
                            : residual_scale_terms(here.start, load(truth.start), weight);
      store(y(outputs + 1) + b, terms * weight);
    }
  }

  void differentiate_head(ListedRows h, Range mine, Rows g) const {
    const Rows d = rows(0);
    float* grad = batch.grads->head_weight + index * outputs * net.width;
    add_dots({0, outputs}, mine, plan.body, OneTap{}, d, h,
             [=, n = net.width](Index o) { return grad + o * n; });
    product(
        mine, plan.body, {0, outputs}, OneTap{}, [weight = head()](Index u) { return weight + u; },
        [n = net.width](Index o) { return o * n; }, d,
        [=](Index u) { return [row = g(u)](Index b, Vec v) { store(row + b, v); }; });
  }

  void set_embedding_gradients(const EmbeddedBatch& embedded) const {
    const Embedding& spec = net.embedding;
    gained_weight().set_gradients(own + at.weight_gradient, *batch.grads);
    if (spec.knots.empty()) return;
    const Rows grad = staging(), table = table_gradient();
    to_row_major(grad.start, plan.batch, grad.stride, plan.body, {spec.dense, features},
                 Rows{own + at.feature_gradient, plan.stride});
    for (Index i = 0; i < plan.batch; ++i) embedded.add_gradient(member.rows[i], grad(i), table);
    for (Index r = 0; r < spec.table_rows; ++r) {
      float* target = batch.grads->table + (r * net.members + index) * spec.channels;
      for (Index c = 0; c < spec.channels; c += kLanes) {
        store(target + c, load(table(r) + c), spec.channels - c);
      }
    }
  }

  // Returns the loss, on the team's first thread.
  double learn(Layer* layers, const EmbeddedBatch& embedded, Team team) const {
    if (team.rank == 0) {
      if (net.embeds) gained_weight().write(scratch + member.weight);
      list_layers(layers), clear_gradients(), load_targets();
      load_features(batch.x, embedded, plan.batch, [&](Index i) { return member.rows[i]; });
    }
    team.barrier();
    double loss = 0;
    Walk<Dense> walk(plan, arrays(layers), {true, true, !net.embedding.knots.empty()}, team);
    walk.feature_gradient = {own + at.feature_gradient, plan.stride};
    const auto at_leaf = [&](const Node& leaf, Rows g) {
      const Range columns = team.share(plan.columns, kRowGrain);
      team.barrier();
      apply_head(walk.state(leaf.state), columns);
      score(columns, static_cast<float>(leaf.samples.size()) / plan.samples);
      team.barrier();
      differentiate_head(walk.state(leaf.state), walk.mine, g);
      if (team.rank > 0) return;
      loss += total(rows(2 * outputs + 1).start, plan.columns);
      for (Index o = 0; o < outputs; ++o) {
        batch.grads->head_bias[index * outputs + o] += total(rows(0)(o), plan.columns);
      }
    };
    if (plan.batch > 0) walk.run(plan.nodes[0], at_leaf);
    team.barrier();
    if (team.rank == 0 && net.embeds) set_embedding_gradients(embedded);
    return loss;
  }
};

Index deepest(const NetworkBatch& batch) {
  Index depth = 0;
  for (const Member& member : batch.members) depth = std::max(depth, member.plan.depth);
  return depth;
}

float* worker_memory(const NetworkBatch& batch, float* scratch, int rank) {
  return scratch + batch.first_worker + rank * batch.at.worker_size;
}

}  // namespace

void network_loss(const Network& net, NetworkBatch& batch, float* scratch) {
  float* first = worker_memory(batch, scratch, 0);
  const EmbeddedBatch embedded(net.embedding, batch.at, first);
  if (net.embeds) {
    embedded.read(batch.x, batch.rows, net.inputs);
    embedded.add_noise(batch.seed ^ 1, batch.rows, first + batch.at.staging);
  }
  const Index depth = deepest(batch);
  std::vector<Layer> layers(net.members * depth);
  std::atomic<Index> next{0};
  const auto learn = [&](Index g, int worker, Team team) {
    const MemberRun run{net, batch, g, scratch, worker_memory(batch, scratch, worker)};
    const double loss = run.learn(&layers[g * depth], embedded, team);
    if (team.rank == 0) batch.members[g].loss = loss;
  };
  if (net.members == 1) {
    return parallel(batch.members[0].plan.threads, [&](Team team) { learn(0, 0, team); });
  }
  parallel(batch.workers, [&](Team team) {
    for (Index g; (g = next++) < net.members;) learn(g, team.rank, {0, 1});
  });
}

void network_predict(const Network& net, NetworkBatch& batch, float* scratch) {
  const Index depth = deepest(batch), step = batch.members[0].plan.batch;
  std::vector<Layer> layers(net.members * depth);
  for (Index g = 0; g < net.members; ++g) {
    const MemberRun run{net, batch, g, scratch, worker_memory(batch, scratch, 0)};
    if (net.embeds) run.gained_weight().write(scratch + run.member.weight);
    run.list_layers(&layers[g * depth]);
  }
  std::atomic<Index> next{0};
  parallel(batch.workers, [&](Team team) {
    float* own = worker_memory(batch, scratch, team.rank);
    const EmbeddedBatch embedded(net.embedding, batch.at, own);
    for (Index first; (first = next.fetch_add(step)) < batch.rows;) {
      const Index count = std::min(step, batch.rows - first);
      if (net.embeds) embedded.read(batch.x + first * net.inputs, count, net.inputs);
      for (Index g = 0; g < net.members; ++g) {
        MemberRun{net, batch, g, scratch, own}.predict(&layers[g * depth], embedded, first, count);
      }
    }
  });
}

}  // namespace fastsb::FASTSB_ISA
