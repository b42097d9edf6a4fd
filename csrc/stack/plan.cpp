#include "stack/plan.h"

#include <cstring>
#include <numeric>
#include <stdexcept>

#include "dispatch.h"
#include "stack/winograd.h"

namespace fastsb {

void StackPlan::classify(const float* masks) {
  const auto any_live = kernels().any_live;
  const Index n = width;
  depths_.assign(samples, 0);
  for (Index s = 0; s < samples && values() > 0; ++s) {
    Index k = layers;
    while (k > 0 && !any_live(masks + mask_offset(s, k - 1), masks_in_layer(), cutoff)) --k;
    depths_[s] = k;
  }
  depth = *std::max_element(depths_.begin(), depths_.end());
  kinds_.assign(samples * depth * n, kDead);
  const float limit = cutoff;
  for (Index s = 0; s < samples; ++s) {
    for (Index k = 0; k < depths_[s]; ++k) {
      char* kind = kinds_.data() + (s * depth + k) * n;
      const float* z = masks + mask_offset(s, k);
      if (!row_masks) {
        for (Index u = 0; u < n; ++u) {
          const float mask = z[u];
          const int kind_if_live = mask == 1 ? kOne : kOther;
          kind[u] = is_live(mask, limit) ? kind_if_live : int{kDead};
        }
        continue;
      }
      for (Index row = 0; row < rows; ++row, z += n) {
        for (Index u = 0; u < n; ++u) kind[u] |= is_live(z[u], limit) * kOther;
        if (row % 2 == 1 && !std::memchr(kind, kDead, n)) break;
      }
    }
  }
}

void StackPlan::add_node(Range members, Index first_layer) {
  Index deepest = 0;
  for (Index i = members.begin; i < members.end; ++i) {
    deepest = std::max(deepest, depths_[order[i]]);
  }
  const Index begin = units_.size(), n = width;
  Index count = 0, layer = first_layer;
  units_.resize(begin + n + 1);
  for (; layer < deepest; ++layer) {
    const char* any = kinds(order[members.begin], layer);
    if (members.size() > 1) {
      needed_.assign(n, kDead);
      char* flag = needed_.data();
      for (Index i = members.begin; i < members.end; ++i) {
        const char* kind = kinds(order[i], layer);
        for (Index u = 0; u < n; ++u) flag[u] |= kind[u];
      }
      any = flag;
    }
    Index* units = units_.data() + begin;
    for (Index u = 0; u < n; ++u) units[count] = u, count += any[u] != kDead;
    if (count) break;
  }
  units_.resize(begin + count);
  Node& node = nodes.emplace_back();
  node.layer = layer, node.samples = members, node.activations = {begin, begin + count};
}

// Samples stay together while their masks are the same zeros and ones.
void StackPlan::add_children(Index parent) {
  const Index layer = nodes[parent].layer, first = nodes.size();
  const Range members = nodes[parent].samples;
  const auto begin = order.begin() + members.begin, end = order.begin() + members.end;
  const auto compare = [&](Index s, Index t) {
    return std::memcmp(kinds(s, layer), kinds(t, layer), width);
  };
  if (merges_ && members.size() > 1) {
    std::sort(begin, end, [&](Index s, Index t) {
      const int sign = compare(s, t);
      return sign ? sign < 0 : s < t;
    });
  }
  for (Index i = members.begin; i < members.end;) {
    Index next = i + 1;
    if (merges_ && next < members.end && !std::memchr(kinds(order[i], layer), kOther, width)) {
      while (next < members.end && compare(order[i], order[next]) == 0) ++next;
    }
    add_node({i, next}, layer + 1);
    i = next;
  }
  nodes[parent].children = {first, static_cast<Index>(nodes.size())};
}

Index StackPlan::copy_table(Index from) {
  const Index at = tables_.size();
  tables_.resize(at + width);
  std::copy_n(tables_.begin() + from, width, tables_.begin() + at);
  return at;
}

// The choice follows from the masks alone, so a row's result does not depend on the batch.
void StackPlan::choose_base(Index parent, Free& free) {
  // These are costs in multiply-adds: of finishing one row of a correction, and of keeping one unit
  // of the base.
  constexpr Index kPerRow = 8, kPerUnit = 12;
  Node& node = nodes[parent];
  if (row_masks || node.children.size() < 2 || width <= 2 * kPerRow) return;
  // A correction under layer norm needs its forward product on the way back, which no tape has.
  if (layer_norm && pass != Pass::kFused) return;
  const auto for_candidates = [&](auto body) {
    for (Index c = node.children.begin; c < node.children.end; ++c) {
      Node& child = nodes[c];
      if (child.layer != node.layer + 1 || child.activations.size() == 0) continue;
      body(child, kinds(sample_of(child), node.layer));
    }
  };
  const Index n = width;
  std::vector<std::int32_t> votes(n), slots(n);
  std::vector<char> common(n);
  for_candidates([&](const Node& child, const char* kind) {
    // Any base gives the right result, so the weights may be cut to where the votes cannot
    // overflow.
    const std::int32_t weight =
        std::min(child.activations.size(), INT32_MAX / node.children.size());
    for (Index u = 0; u < n; ++u) {
      votes[u] += (kind[u] == kOne ? weight : 0) - (kind[u] == kDead ? weight : 0);
    }
  });
  std::transform(votes.begin(), votes.end(), common.begin(),
                 [](std::int32_t vote) { return vote > 0 ? kOne : kDead; });
  Index saved = 0;
  for_candidates([&](Node& child, const char* kind) {
    std::int32_t differing = 0;
    for (Index u = 0; u < n; ++u) differing += kind[u] != common[u];
    if (!(child.corrects = 3 * (differing + kPerRow) < 2 * n)) return;
    const UnitList units = live(child);
    saved += units.size * (n - differing - kPerRow);
    for (Index i = 0; i < units.size; ++i) slots[units[i]] = 1;
  });
  if (saved <= (std::count(slots.begin(), slots.end(), 1) + kPerUnit) * n) {
    return for_candidates([](Node& child, const char*) { child.corrects = false; });
  }

  const auto add_list = [&](auto wanted) {
    const Index begin = lists_.size();
    lists_.resize(begin + n);
    Index end = begin;
    for (Index u = 0; u < n; ++u) lists_[end] = u, end += wanted(u);
    lists_.resize(end);
    return Range{begin, end};
  };
  node.base_units = add_list([&](Index u) { return slots[u]; });
  std::exclusive_scan(slots.begin(), slots.end(), slots.begin(), 0);
  node.base = copy_table(node.state);
  for (Index u = 0; u < n; ++u) {
    if (common[u] == kOne) tables_[node.base + u] = free.state_row++ * stride;
  }
  base_slots.resize(units_.size());
  for_candidates([&](Node& child, const char* kind) {
    if (!child.corrects) return;
    child.changed = add_list([&](Index u) { return kind[u] != common[u]; });
    for (Index i = child.activations.begin; i < child.activations.end; ++i) {
      base_slots[i] = slots[units_[i]];
    }
  });
  bases_ = std::max(bases_, ++free.bases);
}

void StackPlan::grow(Index index, Free free) {
  state_rows_ = std::max(state_rows_, free.state_row);
  const Index count = nodes[index].activations.size();
  if (count == 0) return;
  add_children(index);
  nodes[index].forks = free.forks, nodes[index].bases = free.bases;
  nodes[index].tape_row = pass == Pass::kTaped ? nodes[index].activations.begin : free.tape_row;
  choose_base(index, free);
  const Node node = nodes[index];
  tape_rows_ = std::max(tape_rows_, node.tape_row + count);
  if (node.children.size() > 1) forks_ = std::max(forks_, ++free.forks);
  if (node.children.size() > 1 || pass == Pass::kFused) free.tape_row += count;

  for (Index c = node.children.begin; c < node.children.end; ++c) {
    Free below = free;
    Node& child = nodes[c];
    child.state = copy_table(node.state);
    const char* kind = kinds(sample_of(child), node.layer);
    Index* after = tables_.data() + child.state;
    const Index* base = table(node.base < 0 ? node.state : node.base);
    // The masks are random, so this loop is written without branches.
    const UnitList units = live(node);
    const Index pitch = stride;
    Index row = free.state_row;
    for (Index i = 0; i < units.size; ++i) {
      const Index u = units[i], before = after[u];
      const Index in_base = (kind[u] == kOne) & (base[u] != before);
      const Index is_new = (kind[u] != kDead) - in_base;
      after[u] = before + (-in_base & (base[u] - before)) + (-is_new & (row * pitch - before));
      row += is_new;
    }
    below.state_row = row;
    child.difference_row = below.state_row;
    below.state_row += child.changed.size();
    grow(c, below);
  }
}

StackPlan::StackPlan(const StackShape& shape, Grid grid, const float* masks, Pass pass,
                     int max_threads)
    : StackShape(shape), Grid(std::move(grid)), pass(pass) {
  if (samples < 1) throw std::invalid_argument("a stack needs at least one sample");
  merges_ = saturated && !row_masks;
  classify(masks);
  order.resize(samples), counting_.resize(width);
  std::iota(order.begin(), order.end(), 0);
  std::iota(counting_.begin(), counting_.end(), 0);
  const Index most_nodes = std::accumulate(depths_.begin(), depths_.end(), samples);
  nodes.reserve(most_nodes), units_.reserve((most_nodes + 1) * width + 1);
  tables_.reserve(counting_.size() + (most_nodes + 1) * width);
  for (Index i : counting_) tables_.push_back(i * stride);

  for (Index s = 0; s < (shared_input ? 1 : samples); ++s) {
    add_node({s, shared_input ? samples : s + 1}, 0);
    nodes.back().state = 0;
  }
  roots = {0, static_cast<Index>(nodes.size())};
  for (Index root = 0; root < roots.end; ++root) {
    grow(root, {width, 0, 0, 0});
  }

  // A row costs its product and about 32 more operations a value. Threads that share a walk meet at
  // each node and pass rows between their caches, so they need some 5 to 40 us there.
  const Index live = units_.size(), fan_in = width * taps.size();
  work = (live * (fan_in + 32) + samples * width * 16) * columns;
  sure_threads = useful_threads(max_threads, work / nodes.size(), 1 << 20);
  threads = std::min(useful_threads(max_threads, work / nodes.size(), 1 << 17), 2 * sure_threads);
  if (const int apart = useful_threads(max_threads, work * chunks(), 1 << 19); chunks() > 1) {
    if (std::min<Index>(apart, chunks()) >= std::max(sure_threads, 2)) {
      walkers = std::min<Index>(apart, chunks()), threads = sure_threads = 1;
    }
  }
}

ScratchLayout StackPlan::scratch(bool forward, bool backward) const {
  Index end = state_rows_ * stride;
  const auto take = [&](Index size) { return (end += size) - size; };
  ScratchLayout at;
  at.spare = take((keeps_row_masks() ? depth : row_masks || backward) * sheet());
  at.base_products = take(forward * bases_ * sheet());
  at.gradient = take(backward * sheet());
  at.d = take(backward * 2 * sheet());
  at.forks = take(backward * 2 * forks_ * sheet());
  at.base_gradients = take(backward * 2 * bases_ * sheet());
  at.layer_norm = take(layer_norm * ((1 + backward) * sheet() + stride));
  at.norm_corrections = take(layer_norm * bases_ * norm_correction_size());
  const Index few_columns = backward && bases_ ? width * width * taps.size() : 0;
  at.products = take(layout == Layout::kInterleaved ? WinogradScratch(width).size(threads)
                                                    : round_up(few_columns, kRowGrain));
  at.size = end;
  return at;
}

Index chunk_rows(Index rows, Index width, Index pixels, bool images) {
  if (!images) return std::min<Index>(rows, width <= 64 ? 128 : 64);
  // A group of interleaved images, unless that would take too much memory.
  const Index groups = std::max<Index>(2048 / kRowGrain / std::max<Index>(pixels, 1), 1);
  return std::min(rows, pixels <= 4096 ? groups * kRowGrain : 1);
}

}  // namespace fastsb
