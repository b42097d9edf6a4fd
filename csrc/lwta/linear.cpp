// The products of a dense layer. Unlike a library's, they do not depend on the number of threads.
#include "entry_points.h"
#include "simd/blocked.h"

namespace fastsb::FASTSB_ISA {

void linear(const Linear& p, float* out, int threads) {
  const auto rows_of = [](auto* start, Index stride) {
    return [=](Index i) { return start + i * stride; };
  };
  const auto x = rows_of(p.x, p.x_is_transposed ? p.rows : p.inputs);
  const auto weight = rows_of(p.weight, p.weight_is_transposed ? p.outputs : p.inputs);
  const auto result = rows_of(out, p.outputs);
  parallel(useful_threads(threads, p.rows * p.inputs * p.outputs, 1 << 20), [&](Team team) {
    // Each thread packs the columns that it uses, so those are shared out first.
    const bool by_columns = p.outputs >= 4 * kPanel * team.size;
    const Range rows = by_columns ? Range{0, p.rows} : team.share(p.rows, kTileRows);
    const Range columns = by_columns ? team.share(p.outputs, kPanel) : Range{0, p.outputs};
    const auto multiply = [&](auto&& left, auto right) {
      blocked_product(rows, columns, p.inputs, left, right, result, [](Index) { return 0.0f; });
    };
    const auto by_weight = [&](auto&& left) {
      p.weight_is_transposed ? multiply(left, RightRows{weight})
                             : multiply(left, RightColumns{weight});
    };
    p.x_is_transposed ? by_weight(LeftColumns(x)) : by_weight(LeftRows{x});
    for (Index r = rows.begin; p.bias && r < rows.end; ++r) {
      for (Index c = columns.begin; c < columns.end; ++c) result(r)[c] += p.bias[c];
    }
  });
}

}  // namespace fastsb::FASTSB_ISA
