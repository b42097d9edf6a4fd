// For prediction: a linear layer whose weights are mostly zero. The batch is the vector axis, so
// each weight that is left costs one broadcast and a few FMAs.
#include <memory>
#include <vector>

#include "entry_points.h"
#include "simd/transpose.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr Index kVectors = kLanes == 16 ? 4 : 8, kTile = kVectors * kLanes;

struct Entry {
  std::int32_t feature;
  float weight;
};

}  // namespace

// The weights are listed afresh in each call, so there is no copy to go stale.
bool sparse_linear(const SparseLinear& p, float* out, int threads) {
  std::vector<std::int32_t> features(p.inputs);
  for (Index j = 0; j < p.inputs; ++j) {
    const Index feature = p.index ? p.index[j] : j;
    if (feature < 0 || feature >= p.features) return false;
    features[j] = static_cast<std::int32_t>(feature);
  }
  // Past a third of the weights a dense product wins. The slack allows for a few full rows.
  const auto most = [&](Index rows) { return (rows + 8) * p.inputs / 3; };
  const std::unique_ptr<Entry[]> entries(new Entry[most(p.outputs) + p.inputs + 1]);
  std::vector<Index> ends(p.outputs + 1);
  for (Index o = 0, n = 0; o < p.outputs; ends[++o] = n) {
    const float* row = p.weight + o * p.inputs;
    for (Index j = 0; j < p.inputs; ++j) {
      std::uint32_t bits;
      std::memcpy(&bits, row + j, sizeof bits);
      entries[n] = {features[j], row[j]}, n += (bits << 1) != 0;
    }
    if (n > most(o + 1)) return false;
  }
  const Index tiles = ceil_div(p.rows, kTile), each = (p.features + p.outputs) * kTile;
  threads = useful_threads(threads, tiles, 1);
  const std::unique_ptr<Vec[]> scratch(new Vec[threads * each / kLanes]);
  parallel(threads, [&](Team team) {
    float* x = reinterpret_cast<float*>(scratch.get()) + team.rank * each;
    float* y = x + p.features * kTile;
    const Range mine = team.share(tiles);
    for (Index first = mine.begin * kTile; first < mine.end * kTile; first += kTile) {
      to_unit_major(p.x + first * p.features, p.rows - first, p.features, {0, kTile},
                    {0, p.features}, [&](Index j) { return x + j * kTile; });
      for (Index o = 0; o < p.outputs; ++o) {
        Vec acc[kVectors];
        for (Vec& v : acc) v = splat(p.bias ? p.bias[o] : 0);
        for (Index n = ends[o]; n < ends[o + 1]; ++n) {
          const float* source = x + entries[n].feature * kTile;
          FASTSB_UNROLL
          for (int c = 0; c < kVectors; ++c) {
            acc[c] = fma(splat(entries[n].weight), load(source + c * kLanes), acc[c]);
          }
        }
        FASTSB_UNROLL
        for (int c = 0; c < kVectors; ++c) store(y + o * kTile + c * kLanes, acc[c]);
      }
      to_row_major(out + first * p.outputs, p.rows - first, p.outputs, {0, kTile}, {0, p.outputs},
                   [&](Index o) { return y + o * kTile; });
    }
  });
  return true;
}

}  // namespace fastsb::FASTSB_ISA
