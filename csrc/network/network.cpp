// Walks the paths of a call. Threads take whole members, or in prediction whole chunks, and never
// meet. Only the step of a single large network is shared.
#include <atomic>

#include "entry_points.h"
#include "network/embedding.h"
#include "network/likelihoods.h"
#include "network/values.h"
#include "stack/walk.h"

namespace fastsb::FASTSB_ISA {
namespace {

// The layers of each of a member's stacks.
using StackLayers = std::vector<std::vector<Layer>>;

std::vector<StackLayers> list_layers(NetworkCall& call) {
  std::vector<StackLayers> all(call.net.members);
  for (Index g = 0; g < call.net.members; ++g) {
    Member& member = call.members[g];
    for (const StackCall& stack : member.stacks) {
      const Operation& op = call.net.operations[stack.operation];
      std::vector<Layer>& layers = all[g].emplace_back(stack.plan->depth);
      for (Index k = 0; k < stack.plan->depth; ++k) {
        layers[k] = layer_of(op.values[g], op.grads[g], {op.norm, op.fixed, op.stats[g]}, k,
                             op.width, op.weight_size);
      }
      set_fixed_moments(*stack.plan, layers.data(), member.moments.data() + stack.moments);
    }
  }
  return all;
}

// Runs one member on one batch or chunk.
struct MemberWalk : Values {
  const StackLayers& layers;
  const EmbeddedBatch& embedded;
  Range chunk;  // In prediction these are its rows of the batch.

  Index count() const { return call.learns ? member.batch : chunk.size(); }
  // Returns where one of the member's rows lies in the batch, or in the chunk.
  Index position(Index i) const { return call.learns ? member.rows[i] : i; }

  void load_input() const {
    const Rows to = start_value(0);
    if (net.embeds()) return;
    const Range units = owned(net.inputs);
    const auto row = [&](Index i) {
      return call.batch.x + call.batch.row(chunk.begin + position(i)) * net.inputs;
    };
    gather_unit_major(row, count(), {0, columns}, units, to);
  }

  Rows staging() const {
    return {scratch + call.staging, round_up(net.embedding.features(), kRowGrain) + kRowGrain};
  }
  Index gain_of(Index feature) const {
    const Embedding& spec = net.embedding;
    return feature < spec.dense ? feature : spec.dense + (feature - spec.dense) / spec.channels;
  }
  void apply_gains(Rows rows) const {
    const Operation& op = net.operations[0];
    const float* log_gains = op.values[member_number].gain;
    if (!log_gains) return;
    write(rows, op.width, [&](Index f) {
      return [row = rows(f), gain = std::exp(log_gains[gain_of(f)])](Index b) {
        return load(row + b) * gain;
      };
    });
  }

  // A network with an embedding has a team of one thread.
  void embed_forward() const {
    const Operation& op = net.operations[0];
    const Rows from = staging(), to = start_value(1);
    for (Index i = 0; i < count(); ++i) {
      embedded.features(position(i), op.values[member_number].weight,
                        net.members * net.embedding.channels, from(i));
    }
    to_unit_major(from.start, count(), from.stride, {0, columns}, {0, op.width}, to);
    apply_gains(to);
  }

  void embed_backward() const {
    const Embedding& spec = net.embedding;
    const LayerArrays& grads = net.operations[0].grads[member_number];
    const Rows g = slots[1].gradient, rows = staging();
    for (Index f = 0; grads.gain && f < spec.features(); ++f) {
      grads.gain[gain_of(f)] += dot(g(f), slots[1].value(f));
    }
    if (!grads.weight || spec.knots.empty()) return;
    apply_gains(g);
    to_row_major(rows.start, member.batch, rows.stride, {0, columns}, {spec.dense, spec.features()},
                 g);
    const Rows table{rows(member.batch), round_up(spec.channels, kLanes)};
    std::fill_n(table.start, spec.table_rows * table.stride, 0.0f);
    for (Index i = 0; i < member.batch; ++i) embedded.add_gradient(position(i), rows(i), table);
    for (Index r = 0; r < spec.table_rows; ++r) {
      float* target = grads.weight + r * net.members * spec.channels;
      for (Index c = 0; c < spec.channels; c += kLanes) {
        store(target + c, load(table(r) + c), spec.channels - c);
      }
    }
  }

  // Only what the last step reached is not zero already.
  void clear_gradients() const {
    const auto clear = [&](float* array, Index size) {
      const Range part = team.share(size, kRowGrain);
      if (array) std::fill_n(array + part.begin, part.size(), 0.0f);
    };
    for (Index i = 0; i < net.output(); ++i) {
      const Operation& op = net.operations[i];
      const LayerArrays& grads = op.grads[member_number];
      if (op.kind != Kind::kEmbed) clear(grads.weight, member.stale[i] * op.weight_size);
      for (float* vector : {grads.bias, grads.gain, grads.shift}) {
        clear(vector, member.stale[i] * op.vector_size);
      }
    }
  }

  void load_targets() const {
    const Batch& batch = call.batch;
    const Index targets = call.target_rows();
    const Rows y = sheet(call.targets);
    const Range mine = owned_columns();
    const auto row = [&](Index i) { return batch.row(member.rows[i]); };
    if (batch.y && targets > 1) {
      gather_unit_major([&](Index i) { return batch.y + row(i) * targets; }, member.batch, mine,
                        {0, targets}, y);
    }
    const float share = 1.0f / batch.rows;
    for (Index i = mine.begin; i < mine.end; ++i) {
      const bool real = i < member.batch;
      y(targets)[i] = !real           ? 0
                      : batch.weights ? batch.weights[row(i) * net.members + member_number] * share
                                      : share;
      if (targets == 1) y(0)[i] = !real ? 0 : batch.y ? batch.y[row(i)] : batch.labels[row(i)];
    }
  }

  void score(const Path& path) const {
    const Index outputs = net.outputs(), targets = call.target_rows();
    const Rows y = sheet(call.targets), g{y(targets + 1), stride}, terms{g(outputs), stride};
    const ListedRows out = slot(net.output()).value;
    const float share = static_cast<float>(path.samples.size()) / call.samples;
    const auto row_terms = [=](Index u) { return row_term(g(u)); };
    // A thread that owns all the outputs scores every row, so that the team need not meet.
    const bool one_owner = outputs <= kUnitGrain;
    if (one_owner && owned(outputs).size() == 0) return add_gradient(net.output(), row_terms);
    const Team scorers = one_owner ? Team{0, 1} : team;
    const Range mine = scorers.share(columns, kRowGrain);
    const auto for_vectors = [&](auto body) FASTSB_LAMBDA {
      for (Index b = mine.begin; b < mine.end; b += kLanes) {
        body(ScoredRows{{out.start + b, out.offsets},
                        {y.start + b, stride},
                        {g.start + b, stride},
                        {terms.start + b, stride},
                        outputs,
                        load(y(targets) + b) * share});
      }
    };
    scorers.barrier();
    switch (call.likelihood) {
      case Likelihood::kGaussian:
        for (Index o = 0; o < outputs; ++o) {
          const float precision = std::exp(-2.0 * call.log_scale[call.scale_per_output * o]);
          for_vectors([=](const ScoredRows& rows) { rows.gaussian(o, precision); });
        }
        break;
      case Likelihood::kCategorical:
        for_vectors([](const ScoredRows& rows) { rows.categorical(); });
        break;
      case Likelihood::kResidualScale:
        for_vectors([](const ScoredRows& rows) { rows.residual_scale(); });
        break;
      case Likelihood::kBernoulli:
        for_vectors([](const ScoredRows& rows) { rows.bernoulli(); });
        break;
      case Likelihood::kHeteroscedastic:
        for_vectors([](const ScoredRows& rows) { rows.heteroscedastic(); });
    }
    scorers.barrier();
    for (size_t o = 0; scorers.rank == 0 && o < member.losses.size(); ++o) {
      member.losses[o] += row_total(terms(o));
    }
    add_gradient(net.output(), row_terms);
  }

  void write_outputs(const Path& path) const {
    const Index outputs = net.outputs();
    const ListedRows out = slot(net.output()).value;
    const auto target = [&](Index i) {
      const Index sample = member_number * call.samples + member.samples[i];
      return call.out + (sample * call.batch.rows + chunk.begin) * outputs;
    };
    float* first = target(path.samples.begin);
    if (outputs == 1) {
      std::copy_n(out(0), count(), first);
    } else {
      to_row_major(first, count(), outputs, {0, columns}, {0, outputs}, out);
    }
    for (Index i = path.samples.begin + 1; i < path.samples.end; ++i) {
      std::copy_n(first, count() * outputs, target(i));
    }
  }

  void run_stack(const Path& path) const {
    const StackCall& stack = member.stacks[path.stack];
    const StackPlan& plan = *stack.plan;
    const Index value = stack.operation + 1;
    const Operation& op = net.operations[stack.operation];
    const WalkArrays arrays{layers[path.stack].data(),
                            stack.masks,
                            stack.grad_masks,
                            op.a,
                            spare(value).start,
                            member.moments.data() + stack.moments,
                            scratch + call.sheets[value].value};
    const bool backward = call.learns, to_source = backward && net.needs_gradient(op.sources[0]);
    Walk<Dense> walk(plan, arrays, {true, backward, to_source}, team);
    write({arrays.scratch, stride}, op.width, [h = source(op)](Index u) { return row_term(h(u)); });
    walk.run(plan.nodes[0], [&](const Node& leaf, Rows g) {
      place(value, walk.state(leaf.state), g);
      run_path(stack.path_of_leaf[&leaf - plan.nodes.data()]);
      // The walk reads this gradient, even if nothing was added to it.
      if (backward) gradient(value);
    });
    if (!to_source) return;
    add_gradient(op.sources[0], [g = walk.gradient()](Index u) { return row_term(g(u)); });
  }

  bool takes_gradient(Index operation) const {
    return call.learns && net.operations[operation].needs_gradient &&
           slots[operation + 1].has_gradient;
  }

  void run_branches(Index parent) const {
    const Index operation = member.paths[parent].operations.end;
    const Operation& op = net.operations[operation];
    for (Index p = parent + 1; p < member.paths[parent].end; p = member.paths[p].end) {
      const Path& path = member.paths[p];
      if (p > parent + 1) team.barrier();  // This branch's rows take the place of the last one's.
      if (op.kind == Kind::kBlock) {
        pass_on(path.operations.begin, op.sources[0]);
        run_path(p);
        continue;
      }
      mask_forward(*this, operation, member.samples[path.samples.begin]);
      run_path(p);
      if (takes_gradient(operation)) {
        mask_backward(*this, operation, member.samples[path.samples.begin]);
      }
    }
  }

  void run_path(Index index) const {
    const Path& path = member.paths[index];
    float* moments = member.moments.data() + path.moments;
    const auto moments_of = [&](Index i) {
      const Operation& op = net.operations[i];
      return op.kind == Kind::kBatchNorm && !op.fixed ? kMoments * op.width : 0;
    };
    for (Index i = path.operations.begin; i < path.operations.end; moments += moments_of(i++)) {
      net.operations[i].kind == Kind::kEmbed ? embed_forward()
      : i == path.partial_linear             ? partial_linear_forward(*this, path)
                                             : run_forward(*this, i, moments);
    }
    if (path.operations.end == net.output()) {
      call.learns ? score(path) : write_outputs(path);
    } else {
      path.stack >= 0 ? run_stack(path) : run_branches(index);
    }
    for (Index i = path.operations.end - 1; i >= path.operations.begin; --i) {
      moments -= moments_of(i);
      if (!takes_gradient(i)) continue;
      net.operations[i].kind == Kind::kEmbed ? embed_backward()
      : i == path.partial_linear             ? partial_linear_backward(*this, path)
                                             : run_backward(*this, i, moments);
    }
  }

  void learn() const {
    clear_gradients(), load_targets(), load_input();
    team.barrier();
    if (member.batch > 0) return run_path(0);
    if (!net.embeds() || !net.operations[0].needs_gradient) return;
    start_value(1), gradient(1);
    embed_backward();  // This call writes the zeros of the table's gradient.
  }
};

}  // namespace

void network_loss(NetworkCall& call) {
  const Network& net = call.net;
  const EmbeddedBatch embedded(call, call.scratch(0));
  if (net.embeds()) {
    embedded.read(call.batch, net.inputs);
    embedded.add_noise(call.embedding_seed, call.batch.rows, call.scratch(0) + call.staging);
  }
  const std::vector<StackLayers> layers = list_layers(call);
  const int threads = std::max(call.team, call.workers);
  // Each thread's slots are followed by a gap, so that two threads write to no common cache line.
  const Index pitch = net.output() + 4;
  std::vector<Slot> slots(threads * pitch);
  std::atomic<Index> next{0};
  parallel(threads, [&](Team team) {
    const auto learn = [&](Index g, int worker, Team sharing) {
      const Values values{call, g, call.scratch(worker), &slots[team.rank * pitch], sharing};
      MemberWalk{values, layers[g], embedded, {}}.learn();
    };
    if (net.members == 1) return learn(0, 0, team);
    for (Index g; (g = next++) < net.members;) learn(g, team.rank, {0, 1});
  });
}

void network_predict(NetworkCall& call) {
  const Network& net = call.net;
  const std::vector<StackLayers> layers = list_layers(call);
  const Index step = call.members[0].batch, pitch = net.output() + 4;
  std::vector<Slot> slots(call.workers * pitch);
  std::atomic<Index> next{0};
  parallel(call.workers, [&](Team team) {
    float* scratch = call.scratch(team.rank);
    const EmbeddedBatch embedded(call, scratch);
    for (Index first; (first = next.fetch_add(step)) < call.batch.rows;) {
      const Range chunk{first, std::min(first + step, call.batch.rows)};
      if (net.embeds()) {
        Batch rows{};
        rows.x = call.batch.x + first * net.inputs, rows.rows = chunk.size();
        embedded.read(rows, net.inputs);
      }
      for (Index g = 0; g < net.members; ++g) {
        const Values values{call, g, scratch, &slots[team.rank * pitch], {0, 1}};
        const MemberWalk walk{values, layers[g], embedded, chunk};
        walk.load_input();
        walk.run_path(0);
      }
    }
  });
}

}  // namespace fastsb::FASTSB_ISA
