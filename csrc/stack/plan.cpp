#include "stack/plan.h"

#include <stdexcept>

#include "dispatch.h"

namespace fastsb {

// Flags each unit that is live in any row of any of these samples.
void StackPlan::flag_live(const float* masks, Range of, Index layer,
                          std::vector<char>& flags) const {
  const Index rows = row_masks ? batch : 1, n = width;
  const float limit = cutoff;
  flags.assign(n, 0);
  char* flag = flags.data();
  for (Index s = of.begin; s < of.end; ++s) {
    const float* z = masks + mask_offset(s, layer);
    for (Index row = 0; row < rows; ++row, z += n) {
      for (Index u = 0; u < n; ++u) flag[u] |= is_live(z[u], limit);
      if (row % 8 == 7 && std::find(flag, flag + n, 0) == flag + n) return;
    }
  }
}

void StackPlan::list_units(const float* masks) {
  const auto any_live = kernels().any_live;
  for (Index s = 0; s < samples && values() > 0; ++s) {
    Index k = layers;
    while (k > depth && !any_live(masks + mask_offset(s, k - 1), mask_offset(0, 1), cutoff)) --k;
    depth = k;
  }
  std::vector<char> flags;
  branches_.resize(depth * samples);
  units.resize(depth * samples * width + 1);
  Index count = 0;
  for (Index k = 0; k < depth; ++k) {
    for (Index s = 0; s < (pooled(k) ? 1 : samples); ++s) {
      Branch& next = branches_[k * samples + s];
      next.samples = {s, pooled(k) ? samples : s + 1};
      flag_live(masks, next.samples, k, flags);
      next.activations.begin = count;
      for (Index u = 0, n = width; u < n; ++u) units[count] = u, count += flags[u];
      next.activations.end = count;
    }
  }
  units.resize(count);
}

void StackPlan::place_rows(const float* masks, bool keep_tape) {
  const Index n = width, step = stride;
  std::vector<char> flags;
  states_.resize((depth + 1) * samples * n);
  slots_.resize(units.size());
  for (Index first = 0; first < samples; first += group) {
    const Range members = group_from(first);
    for (Index s = members.begin; s < members.end; ++s) {
      const Index start = shared_input ? 0 : in_sheet(s, 0);
      for (Index u = 0; u < n; ++u) states_[s * n + u] = start + u * step;
    }
    Index rows = shared_input ? n : group * n;
    for (Index k = 0; k < depth; ++k) {
      for (Index s = members.begin; s < members.end; ++s) {
        Index* after =
            std::copy_n(state(k, s), n, states_.data() + ((k + 1) * samples + s) * n) - n;
        const Range live = branch(k, s).activations;
        const bool subset = pooled(k);
        if (subset) flag_live(masks, {s, s + 1}, k, flags);
        for (Index i = live.begin; i < live.end; ++i) {
          if (!subset || flags[units[i]]) after[units[i]] = rows++ * step;
        }
      }
      // A transient tape keeps only the pooled layer's rows, which every group reads.
      const Range live = activations(k, members);
      const Index kept = pooled(0) ? branch(0, 0).activations.size() : 0;
      const Index slot = keep_tape || pooled(k) ? live.begin : kept;
      for (Index i = 0; i < live.size(); ++i) slots_[live.begin + i] = slot + i;
      tape_rows_ = std::max(tape_rows_, slot + live.size());
      widest_step_ = std::max(widest_step_, live.size());
    }
    state_rows_ = std::max(state_rows_, rows);
  }
}

void StackPlan::merge_samples() {
  // Costs in columns of a product: to fetch its weights, and to copy a sample's column in and out.
  constexpr Index kFetch = 16, kCopy = 8, kLargestBatch = 64;
  merged_.resize(ceil_div(samples, group) * depth);
  if (images || batch > kLargestBatch) return;
  std::vector<char> flags;
  for (Index first = 0; first < samples; first += group) {
    const Range members = group_from(first);
    for (Index k = pooled(0); k < depth; ++k) {
      const Range live = activations(k, members);
      flags.assign(width, 0);
      for (Index i = live.begin; i < live.end; ++i) flags[units[i]] = 1;
      const Index needed = std::count(flags.begin(), flags.end(), 1), n = members.size();
      const Index together =
          needed * (round_up(n * batch, kRowGrain) + kFetch) + n * columns * kCopy;
      if (together >= live.size() * (columns + kFetch)) continue;
      merges_ = true;
      std::vector<Index>& list = merged_[first / group * depth + k];
      for (Index u = 0; u < width; ++u) {
        if (flags[u]) list.push_back(u);
      }
    }
  }
}

StackPlan::StackPlan(const StackShape& shape, Grid grid, const float* masks, Pass pass,
                     int max_threads)
    : StackShape(shape), Grid(std::move(grid)) {
  if (samples < 1) throw std::invalid_argument("a stack needs at least one sample");
  shared_input &= samples > 1;
  constexpr Index kGroupFloats = 1 << 18;
  group = std::clamp<Index>(kGroupFloats / std::max<Index>(width * stride, 1), 1, samples);
  list_units(masks);
  if (pass != Pass::kChunked) {
    place_rows(masks, pass == Pass::kTaped);
    merge_samples();
  }

  // A row costs its product and about 32 more operations a value; a thread needs some 10 us.
  const Index live = static_cast<Index>(units.size());
  const Index work = (live * (fan_in() + 32) + samples * width * 16) * columns;
  threads = useful_threads(max_threads, work, 1 << 19);
}

}  // namespace fastsb
