#include "stack/plan.h"

#include <stdexcept>

#include "dispatch.h"

namespace fastsb {

// Sets the flag of each unit that is live in any row.
void StackPlan::flag_live(const float* masks, Index sample, Index layer, char* flags) const {
  const float* z = masks + mask_offset(sample, layer);
  const Index rows = row_masks ? batch : 1, n = width;
  const float limit = cutoff;
  for (Index row = 0; row < rows; ++row, z += n) {
    for (Index u = 0; u < n; ++u) flags[u] |= is_live(z[u], limit);
    if (row % 8 == 7 && std::find(flags, flags + n, 0) == flags + n) return;
  }
}

StackPlan::StackPlan(const StackShape& shape, const float* masks, bool taped, int max_threads)
    : StackShape(shape), columns(round_up(batch, kRowGrain)) {
  if (samples < 1) throw std::invalid_argument("a stack needs at least one sample");

  // An odd number of cache lines between rows spreads a column over all the cache's sets.
  stride = columns | kRowGrain;

  const auto any_live = kernels().any_live;
  for (Index s = 0; s < samples && batch > 0; ++s) {
    Index k = layers;
    while (k > depth && !any_live(masks + mask_offset(s, k - 1), mask_offset(0, 1), cutoff)) --k;
    depth = k;
  }

  std::vector<char> flags(width);
  branches_.resize(depth * samples);
  units.resize(depth * samples * width + 1);
  Index count = 0;
  for (Index k = 0; k < depth; ++k) {
    for (Index i = 0; i < branch_count(k); ++i) {
      Branch& next = branches_[k * samples + i];
      next.samples = split(samples, branch_count(k), i);
      std::fill(flags.begin(), flags.end(), 0);
      for (Index s = next.samples.begin; s < next.samples.end; ++s) {
        flag_live(masks, s, k, flags.data());
      }
      next.activations.begin = count;
      for (Index u = 0, n = width; u < n; ++u) units[count] = u, count += flags[u];
      next.activations.end = count;
    }
  }
  units.resize(count);

  // A row costs its product and about 32 more operations a value; a thread needs some 10 us.
  const Index work = (count * (width + 32) + samples * width * 16) * columns;
  threads = useful_threads(max_threads, work, 1 << 19);
  if (!taped) return;

  states_.resize((depth + 1) * samples * width);
  Index* state = states_.data();
  const Index n = width, step = stride;
  for (Index s = 0; s < samples; ++s) {
    for (Index u = 0; u < n; ++u) *state++ = ((shared_input ? 0 : s) * n + u) * step;
  }
  Index rows = inputs() * n;
  for (Index k = 0; k < depth; ++k) {
    for (Index s = 0; s < samples; ++s, state += n) {
      std::copy_n(state - samples * n, n, state);
      std::fill(flags.begin(), flags.end(), 0);
      const Range live = branch(k, branch_count(k) == 1 ? 0 : s).activations;
      const bool pooled = branch_count(k) < samples;
      if (pooled) flag_live(masks, s, k, flags.data());
      for (Index i = live.begin; i < live.end; ++i) {
        if (!pooled || flags[units[i]]) state[units[i]] = rows++ * step;
      }
    }
  }
  rows_ = rows;
}

}  // namespace fastsb
