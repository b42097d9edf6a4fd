#include "network/call.h"

#include <numeric>

#include "dispatch.h"
#include "stack/moment_pool.h"

namespace fastsb {
namespace {

constexpr Index kEverySample = -1;

// Masks of zeros and ones have no gradient to tell apart, so samples with the same ones can merge.
bool are_same_bits(const float* z, const float* other, Index n, float cutoff) {
  for (Index u = 0; u < n; ++u) {
    const bool on = z[u] == 1 && other[u] == 1;
    if (!on && (is_live(z[u], cutoff) || is_live(other[u], cutoff))) return false;
  }
  return true;
}

// As torch's batch norm does, it tracks the unbiased variance.
void track_batch_norm(const Operation& op, const RunningStats& stats, const float* moments,
                      Index rows) {
  const double count = ++*stats.count, rate = op.momentum < 0 ? 1 / count : op.momentum;
  const double unbias = rows / (rows - 1.0);
  for (Index u = 0; u < op.width; ++u, moments += kMoments) {
    stats.mean[u] += rate * (moments[kMean] - stats.mean[u]);
    stats.var[u] += rate * (unbias * moments[kVariance] - stats.var[u]);
  }
}

// Returns the linear layer whose units reach the output through this block's mask alone, or -1. An
// activation, and then an addition, may lie between them.
Index masked_linear(const Network& net, Index mask, const std::vector<Index>& readers) {
  const Operation& op = net.operations[mask];
  if (op.kind != Kind::kMask || op.sources.size() < 2 || net.masks[op.masks].per_row()) return -1;
  const auto is = [&](Index value, Kind kind) {
    return value > 0 && readers[value] == 1 && net.operations[value - 1].kind == kind;
  };
  const auto sources = [&](Index value) -> auto& { return net.operations[value - 1].sources; };
  Index value = op.sources[0];
  if (is(value, Kind::kAdd)) value = std::max(sources(value)[0], sources(value)[1]);
  if (is(value, Kind::kActivate)) value = sources(value)[0];
  return is(value, Kind::kLinear) && !net.operations[value - 1].transposed ? value - 1 : -1;
}

}  // namespace

NetworkCall::NetworkCall(const Network& net, Index samples, bool learns)
    : net(net),
      samples(samples),
      learns(learns),
      masks(net.masks.size()),
      members(net.members),
      sheets(net.output() + 1) {
  for (Member& member : members) member.reached.resize(net.output());
  std::vector<Index> readers(net.output() + 1);
  for (const Operation& op : net.operations) {
    for (Index source : op.sources) ++readers[source];
  }
  for (Index i = 0; i < net.output(); ++i)
    masked_linears_.push_back(masked_linear(net, i, readers));
  for (size_t i = 0; i < masks.size(); ++i) {
    if (net.masks[i].kind != MaskKind::kOnes) continue;
    masks[i].drawn.assign(net.masks[i].layers * net.masks[i].width, 1);
    masks[i].start = masks[i].drawn.data(), masks[i].layer_stride = net.masks[i].width;
  }
}

Index NetworkCall::target_rows() const {
  return likelihood == Likelihood::kCategorical       ? 1
         : likelihood == Likelihood::kHeteroscedastic ? net.outputs() / 2
                                                      : net.outputs();
}

// In training the first block always runs, as it does in AdaptiveDepth.
bool NetworkCall::skips(const Operation& op, Index member, Index sample) const {
  if (learns && op.layer == 0) return false;
  return !kernels().any_live(masks_of(op, member, sample), op.width, op.cutoff);
}

void NetworkCall::add_path(Index g, Index first, Range group, int threads) {
  Member& member = members[g];
  const Index index = member.paths.size(), moments = member.moments.size();
  Index last = first;
  for (; last < net.output() && !net.operations[last].parts_samples(); ++last) {
    const Operation& op = net.operations[last];
    member.reached[last] = 1;
    if (op.kind == Kind::kBatchNorm && !op.fixed) {
      member.moments.resize(member.moments.size() + kMoments * op.width);
    }
  }
  member.paths.push_back({{first, last}, group, moments, 0});
  if (last < net.output()) {
    list_live_units(g, member.paths.back());
    net.operations[last].kind == Kind::kStack ? add_stack(g, index, threads)
                                              : part_by_masks(g, last, group, threads);
  }
  member.paths[index].end = member.paths.size();
}

// Past the depth, a block that runs has only a few live units, and its last layer needs no others.
void NetworkCall::list_live_units(Index g, Path& path) {
  const Index linear = masked_linears_[path.operations.end];
  if (linear < path.operations.begin) return;
  const Operation& mask = net.operations[path.operations.end];
  Member& member = members[g];
  std::vector<Index>& units = member.live_units;
  const Index begin = units.size(), most = begin + mask.width / 2;
  for (Index u = 0; u < mask.width; ++u) {
    const auto keeps = [&](Index s) { return is_live(masks_of(mask, g, s)[u], mask.cutoff); };
    const Index* first = &member.samples[path.samples.begin];
    if (std::any_of(first, first + path.samples.size(), keeps)) units.push_back(u);
    if (static_cast<Index>(units.size()) > most) return units.resize(begin);
  }
  path.partial_linear = linear, path.live = {begin, static_cast<Index>(units.size())};
}

// The groups follow each other in the order in which AdaptiveDepth would run them.
void NetworkCall::part_by_masks(Index g, Index operation, Range group, int threads) {
  const Operation& op = net.operations[operation];
  std::vector<Index>& list = members[g].samples;
  const auto add_group = [&](Index next_operation, auto belongs) {
    const Index begin = list.size();
    for (Index i = group.begin; i < group.end; ++i) {
      if (const Index sample = list[i]; belongs(sample)) list.push_back(sample);
    }
    const Index end = list.size();
    if (end > begin) add_path(g, next_operation, {begin, end}, threads);
  };
  if (op.kind == Kind::kBlock) {
    add_group(op.block_end + 1, [&](Index sample) { return skips(op, g, sample); });
    return add_group(operation + 1, [&](Index sample) { return !skips(op, g, sample); });
  }
  const Masks& source = net.masks[op.masks];
  std::vector<char> placed(samples);
  for (Index i = group.begin; i < group.end; ++i) {
    const Index leader = list[i];
    if (placed[leader]) continue;
    const float* z = masks_of(op, g, leader);
    const bool merges =
        !source.per_row() && op.cutoff >= 0 && kernels().any_live(z, op.width, op.cutoff);
    add_group(operation + 1, [&](Index sample) {
      if (placed[sample]) return false;
      placed[sample] = sample == leader || !source.per_sample ||
                       (merges && are_same_bits(z, masks_of(op, g, sample), op.width, op.cutoff));
      return placed[sample] != 0;
    });
  }
}

// A plan reads its samples' masks one after another, so a group's may have to be copied together.
// Under fixed statistics the copy also silences the units that those never observed.
void NetworkCall::gather_masks(Index g, Range group, StackCall& stack, StackShape& shape) {
  const Operation& op = net.operations[stack.operation];
  MaskValues& values = masks[op.masks];
  const Index* list = &members[g].samples[group.begin];
  const Index size = values.layer_stride;
  const bool learns_masks = learns && net.masks[op.masks].learns();
  bool in_place = !op.fixed && (group.size() == 1 || values.sample_stride == op.layers * size);
  for (Index i = 1; i < group.size(); ++i) in_place &= list[i] == list[0] + i;
  if (in_place) {
    const Index offset = mask_offset(op, g, list[0]);
    stack.masks = values.start + offset;
    stack.grad_masks = learns_masks ? values.grads.data() + offset : nullptr;
    return;
  }
  shape.layers = 1;
  for (Index i = 0; i < group.size(); ++i) {
    const float* z = masks_of(op, g, list[i]);
    for (Index k = op.layers; k > shape.layers; --k) {
      if (kernels().any_live(z + (k - 1) * size, size, op.cutoff)) shape.layers = k;
    }
  }
  stack.gathered.resize(group.size() * shape.layers * size);
  float* target = stack.gathered.data();
  const std::int64_t* counts = op.fixed ? op.stats[g].count : nullptr;
  for (Index i = 0; i < group.size(); ++i) {
    const float* z = masks_of(op, g, list[i]);
    if (!counts) target = std::copy_n(z, shape.layers * size, target);
    for (Index row = 0; counts && row < shape.layers * size; row += op.width) {
      const std::int64_t* seen = counts + row / size * op.width;
      for (Index u = 0; u < op.width; ++u) *target++ = seen[u] > 0 ? z[row + u] : 0;
    }
  }
  stack.gathered_grads.resize(learns_masks * stack.gathered.size());
  stack.masks = stack.gathered.data();
  stack.grad_masks = learns_masks ? stack.gathered_grads.data() : nullptr;
}

void NetworkCall::return_mask_gradients() {
  for (Index g = 0; g < net.members; ++g) {
    for (const Path& path : members[g].paths) {
      if (path.stack < 0 || members[g].stacks[path.stack].gathered_grads.empty()) continue;
      const StackCall& stack = members[g].stacks[path.stack];
      const Operation& op = net.operations[stack.operation];
      const Index size = stack.gathered.size() / path.samples.size();
      for (Index i = 0; i < path.samples.size(); ++i) {
        const Index offset = mask_offset(op, g, members[g].samples[path.samples.begin + i]);
        float* target = masks[op.masks].grads.data() + offset;
        for (Index j = i * size; j < (i + 1) * size; ++j) {
          *target++ = stack.masks[j] == 0 ? 0 : stack.grad_masks[j];
        }
      }
    }
  }
}

void NetworkCall::add_stack(Index g, Index path, int threads) {
  Member& member = members[g];
  const Range group = member.paths[path].samples;
  const Index operation = member.paths[path].operations.end, index = member.stacks.size();
  const Operation& op = net.operations[operation];
  member.paths[path].stack = index;

  StackCall& stack = member.stacks.emplace_back();
  StackShape shape{};
  shape.samples = group.size(), shape.layers = op.layers, shape.width = op.width;
  shape.rows = member.batch, shape.shared_input = shape.saturated = true;
  shape.row_masks = net.masks[op.masks].per_row(), shape.cutoff = op.cutoff;
  shape.activation = op.activation, shape.layer_norm = op.layer_norm;
  stack.operation = operation;
  gather_masks(g, group, stack, shape);
  stack.plan.emplace(shape, Grid(member.batch, 1, 1, 0, op.width), stack.masks,
                     learns ? Pass::kFused : Pass::kForward, threads);
  stack.moments = member.moments.size();
  member.moments.resize(stack.moments + stack.plan->moments_size());
  member.reached[operation] = std::max(member.reached[operation], stack.plan->depth);
  if (net.masks[op.masks].kind == MaskKind::kConcrete) member.reached[operation] = op.layers;
  stack.path_of_leaf.resize(stack.plan->nodes.size());

  // A later stack may move this one in memory, so it is looked up again for each leaf.
  for (size_t n = 0; n < member.stacks[index].path_of_leaf.size(); ++n) {
    const StackPlan& plan = *member.stacks[index].plan;
    if (!plan.nodes[n].is_leaf()) continue;
    const Index begin = member.samples.size();
    for (Index i = plan.nodes[n].samples.begin; i < plan.nodes[n].samples.end; ++i) {
      member.samples.push_back(Index{member.samples[group.begin + plan.order[i]]});
    }
    member.stacks[index].path_of_leaf[n] = member.paths.size();
    add_path(g, operation + 1, {begin, static_cast<Index>(member.samples.size())}, threads);
  }
}

void NetworkCall::plan(int threads) {
  Index widest = 1;
  for (Index v = 0; v <= net.output(); ++v) widest = std::max(widest, net.width(v));
  for (Index g = 0; g < net.members; ++g) {
    Member& member = members[g];
    member.batch = learns ? 0 : chunk_rows(batch.rows, widest, 1, false);
    member.rows.resize(learns * batch.rows);
    for (Index i = 0; learns && i < batch.rows; ++i) {
      const Index row = batch.row(i);
      member.rows[member.batch] = i;
      member.batch += !batch.weights || batch.weights[row * net.members + g] != 0;
    }
    member.columns = round_up(member.batch, kRowGrain), member.stride = member.columns | kRowGrain;
    member.in_order.resize(widest);
    for (Index u = 0; u < widest; ++u) member.in_order[u] = u * member.stride;

    member.stale = member.reached;
    std::fill(member.reached.begin(), member.reached.end(), 0);
    member.paths.clear(), member.stacks.clear(), member.moments.clear(), member.live_units.clear();
    member.samples.resize(samples);
    std::iota(member.samples.begin(), member.samples.end(), 0);
    member.losses.assign(likelihood == Likelihood::kGaussian ? net.outputs() : 1, 0);
    add_path(g, 0, {0, samples}, learns && net.members == 1 ? threads : 1);
  }
  lay_out(threads);
}

void NetworkCall::lay_out(int threads) {
  Index rows = 0, stride = 0, products = 0, largest_product = 0, end = 0;
  team = sure_team = 1;
  std::fill(sheets.begin(), sheets.end(), Sheets{});
  for (const Member& member : members) {
    rows = std::max(rows, member.batch), stride = std::max(stride, member.stride);
    for (const StackCall& stack : member.stacks) {
      const StackPlan& plan = *stack.plan;
      Sheets& sizes = sheets[stack.operation + 1];
      sizes.value = std::max(sizes.value, plan.scratch(true, learns).size);
      sizes.spare = std::max(sizes.spare, plan.tape_rows_size());
      products += plan.moments_size() / kMoments * plan.width;
      team = std::max(team, plan.threads), sure_team = std::max(sure_team, plan.sure_threads);
    }
    for (const Path& path : member.paths) {
      for (Index i = path.operations.begin; i < path.operations.end; ++i) {
        const Operation& op = net.operations[i];
        const Index size = op.kind == Kind::kLinear ? op.weight_size : op.width;
        products += size, largest_product = std::max(largest_product, size);
      }
    }
  }
  const auto take = [&](Index size) {
    size = round_up(size, kRowGrain);
    return (end += size) - size;
  };
  // The input stands in for the output of blocks that are skipped, and so has room for a gradient.
  sheets[0].value = take(!net.embeds() * net.inputs * stride);
  sheets[0].gradient = take(learns * !net.embeds() * net.inputs * stride);
  for (Index i = 0; i < net.output(); ++i) {
    const Operation& op = net.operations[i];
    Sheets& at = sheets[i + 1];
    if (op.kind == Kind::kStack) {
      at.value = take(at.value), at.spare = take(at.spare);
    } else if (op.kind != Kind::kBlock) {
      const bool keeps_sheet = op.kind == Kind::kLayerNorm || op.kind == Kind::kLogSoftmax ||
                               (op.kind == Kind::kActivate && learns) ||
                               (op.kind == Kind::kMask && net.masks[op.masks].per_row());
      at.value = take(op.width * stride);
      at.gradient = take(learns * op.width * stride);
      at.spare = take(keeps_sheet * (op.width + op.groups) * stride);
    }
  }
  // The targets are followed by the rows' weights, the outputs' gradient and the loss's terms.
  targets = take(learns * (target_rows() + 1 + 2 * net.outputs()) * stride);
  const Embedding& embedding = net.embedding;
  const Index embedded_rows = learns ? batch.rows : rows;
  const Index knot_count = embedded_rows * embedding.knots.size();
  dense = take(embedded_rows * round_up(embedding.dense, kRowGrain));
  shares = take(2 * knot_count), knots = take(knot_count);
  // This memory holds the embedding's noise, then its features, and in the end its table's gradient
  // too.
  const Index features = embedded_rows * (round_up(embedding.features(), kRowGrain) + kRowGrain);
  staging = take(net.embeds() * std::max(features, 2 * knot_count) +
                 learns * embedding.table_rows * round_up(embedding.channels, kRowGrain));
  worker_size_ = end;

  const Index tasks = learns ? net.members : ceil_div(batch.rows, std::max<Index>(rows, 1));
  work = products * batch.rows;
  workers = useful_threads(std::min<Index>(threads, tasks), work, 1 << 19);
  const Index largest_work = largest_product * batch.rows;
  sure_team = std::max(sure_team, useful_threads(threads, largest_work, 1 << 20));
  team = std::max(team, std::min(useful_threads(threads, largest_work, 1 << 18), 2 * sure_team));
  if (!learns || net.members > 1 || net.embeds()) team = sure_team = 1;
  if (const Index size = workers * worker_size_; size > capacity_) {
    scratch_.reset();  // The old and the new memory then do not exist at once.
    capacity_ = 0;
    const Index room = learns ? size + size / 4 : size;
    scratch_.reset(static_cast<float*>(::operator new(room * sizeof(float), std::align_val_t{64})));
    capacity_ = room;
  }
}

void NetworkCall::track(Index g, Index only_sample) const {
  const Member& member = members[g];
  if (member.batch < 2) return;
  std::vector<MomentPool> pools(net.output());
  for (const Path& path : member.paths) {
    const Index *first = &member.samples[path.samples.begin], *last = first + path.samples.size();
    const Index* found = std::find(first, last, only_sample);
    if (only_sample != kEverySample && found == last) continue;
    const float* moments = member.moments.data() + path.moments;
    for (Index i = path.operations.begin; i < path.operations.end; ++i) {
      const Operation& op = net.operations[i];
      if (op.kind != Kind::kBatchNorm || op.fixed) continue;
      if (op.stats[g].count) track_batch_norm(op, op.stats[g], moments, member.batch);
      moments += kMoments * op.width;
    }
    if (path.stack < 0) continue;
    const StackCall& stack = member.stacks[path.stack];
    const Operation& op = net.operations[stack.operation];
    if (op.fixed || !op.stats[g].count) continue;
    pools[stack.operation].add(*stack.plan, member.moments.data() + stack.moments,
                               only_sample == kEverySample ? kEverySample : found - first);
  }
  for (Index i = 0; i < net.output(); ++i) {
    if (net.operations[i].kind == Kind::kStack) {
      pools[i].observe(net.operations[i].stats[g], member.batch);
    }
  }
}

void NetworkCall::track() const {
  for (Index g = 0; g < net.members; ++g) {
    if (!net.separate_calls) track(g, kEverySample);
    for (Index s = 0; net.separate_calls && s < samples; ++s) track(g, s);
  }
}

}  // namespace fastsb
