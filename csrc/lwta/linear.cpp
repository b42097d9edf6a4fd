// The products of a dense layer. Unlike a library's, they do not depend on the number of threads.
// A panel of the weights is packed and stays in L2, while the rows of x pass it by where they lie.
#include "entry_points.h"
#include "lwta/tiles.h"
#include "simd/blocked.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr Index kPanelDepth = 4 * kBlockDepth;

// Adds a run of the sums for one panel's columns to `out`. The first run starts from the bias.
template <bool XIsTransposed>
void multiply_panel(const Linear& p, Range rows, Range columns, Range terms, const float* panel,
                    float* out) {
  const float* x = p.x + terms.begin * (XIsTransposed ? p.rows : 1);
  const Index stride = XIsTransposed ? p.rows : p.inputs, outputs = p.outputs, n = columns.size();
  alignas(64) float bias[kPanel] = {};
  if (p.bias) std::copy_n(p.bias + columns.begin, n, bias);
  out += columns.begin;
  for_runs(rows, 4 * kTileRows, kTileRows, [&](Range some) {
    // Rounding errors grow with the length of a chain of additions, so a long sum has several.
    for_runs({0, terms.size()}, kBlockDepth, 1, [&](Range chain) {
      const bool is_first = terms.begin + chain.begin == 0;
      const float* start = is_first ? bias : out;
      const Index start_stride = is_first ? 0 : outputs;
      multiply(
          some, {0, ceil_div(n, kLanes)}, chain,
          [=](Index r, Index k) FASTSB_LAMBDA {
            return splat(XIsTransposed ? x[k * stride + r] : x[r * stride + k]);
          },
          [=](Index c, Index k) FASTSB_LAMBDA { return load(panel + k * kPanel + c * kLanes); },
          [=](Index r, Index, const auto& sums) FASTSB_LAMBDA {
            constexpr int C = sizeof sums / sizeof(Vec);
            FASTSB_UNROLL
            for (int c = 0; c < C; ++c) {
              const Index left = c + 1 < C ? kLanes : n - c * kLanes;
              const Vec before = load(start + r * start_stride + c * kLanes, left);
              store(out + r * outputs + c * kLanes, before + sums[c], left);
            }
          });
    });
  });
}

}  // namespace

void linear(const Linear& p, float* out, int threads) {
  const auto weight = [start = p.weight, stride = p.weight_is_transposed ? p.outputs : p.inputs](
                          Index i) { return start + i * stride; };
  parallel(useful_threads(threads, p.rows * p.inputs * p.outputs, 1 << 20), [&](Team team) {
    // Each thread packs the columns that it uses, so those are shared out first.
    const bool by_columns = p.outputs >= 2 * kPanel * team.size;
    const Range rows = by_columns ? Range{0, p.rows} : team.share(p.rows, kTileRows);
    const Range mine = by_columns ? team.share(p.outputs, kLanes) : Range{0, p.outputs};
    if (rows.size() == 0) return;
    alignas(64) float panel[kPanelDepth * kPanel];
    for_runs({0, p.inputs}, kPanelDepth, 1, [&](Range terms) {
      const Index vectors = ceil_div(mine.size(), kLanes), panels = ceil_div(vectors, kTileVectors);
      for (Index i = 0; i < panels; ++i) {
        const Range run = split(vectors, panels, i);
        const Range columns{mine.begin + run.begin * kLanes,
                            std::min(mine.begin + run.end * kLanes, mine.end)};
        p.weight_is_transposed ? RightRows{weight}.pack(terms, columns, panel)
                               : RightColumns{weight}.pack(terms, columns, panel);
        (p.x_is_transposed ? multiply_panel<true> : multiply_panel<false>)(p, rows, columns, terms,
                                                                           panel, out);
      }
    });
  });
}

}  // namespace fastsb::FASTSB_ISA
