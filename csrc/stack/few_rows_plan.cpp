#include "dispatch.h"
#include "stack/few_rows.h"

namespace fastsb {

FewRowsPlan::FewRowsPlan(const StackShape& shape, const float* masks, bool taped, int max_threads)
    : StackShape(shape),
      taped(taped),
      pitch(round_up(width, kRowGrain) | kRowGrain),
      columns(round_up(samples * rows, kRowGrain)) {
  const Index mask_rows = row_masks ? rows : 1, n = width;
  const float limit = cutoff;
  for (Index s = 0; s < samples; ++s) {
    for (Index k = layers; k > depth; --k) {
      if (kernels().any_live(masks + mask_offset(s, k - 1, 0), mask_rows * n, cutoff)) depth = k;
    }
  }
  units.resize(depth), live.resize(samples * depth * n);
  for (Index k = 0; k < depth; ++k) {
    std::vector<char> needed(n);
    Index total = 0;
    for (Index s = 0; s < samples; ++s) {
      char *own = live.data() + (s * depth + k) * n, *any = needed.data();
      for (Index row = 0; row < mask_rows; ++row) {
        const float* z = masks + mask_offset(s, k, row);
        for (Index u = 0; u < n; ++u) own[u] |= is_live(z[u], limit);
      }
      for (Index u = 0; u < n; ++u) any[u] |= own[u], total += own[u];
    }
    for (Index u = 0; u < n; ++u) {
      if (needed[u]) units[k].push_back(u);
    }
    // These are costs in multiply-adds: of fetching a weight, and of a row's element-wise passes in
    // each layout.
    constexpr Index kFetch = 16, kUnitMajor = 1200, kRowMajor = 30;
    const Index count = units[k].size();
    if (count == 0) continue;
    cost_ += count * n * (sources(k) * rows + kFetch) + samples * rows * n * kRowMajor;
    cost_apart_ += (sources(k) == 1 ? count : total) * n * (round_up(rows, kRowGrain) + kFetch) +
                   total * kUnitMajor;
  }
  threads = useful_threads(max_threads, cost_ / std::max<Index>(depth, 1), 1 << 19);
}

}  // namespace fastsb
