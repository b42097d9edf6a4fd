// out = h + z y for arrays (outer, width, inner) and a mask z (width), around a user's own block.
#include <vector>

#include "entry_points.h"
#include "parallel.h"
#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {
namespace {

Index slices_per_block(const MaskedBlock& m) {
  return std::clamp<Index>(8192 / std::max<Index>(m.width * m.inner, 1), 1, 64);
}

// Calls body(block, offset, unit, z, left) for each vector. Its lanes are `left` consecutive units
// from `unit` on if inner is one, and otherwise all belong to `unit`.
template <class Body>
void for_masked_vectors(const MaskedBlock& m, int threads, Body body) {
  const Index step = slices_per_block(m), width = m.width, inner = m.inner;
  parallel(useful_threads(threads, m.outer * width * inner, 32768), [&](Team team) {
    const Range mine = team.share(m.outer, step);
    for (Index o = mine.begin; o < mine.end; ++o) {
      const Index block = o / step, start = o * width * inner;
      for (Index u = 0; inner == 1 && u < width; u += kLanes) {
        body(block, start + u, u, load(m.mask + u, width - u), width - u);
      }
      for (Index u = 0; inner > 1 && u < width; ++u) {
        for (Index i = 0; i < inner; i += kLanes) {
          body(block, start + u * inner + i, u, splat(m.mask[u]), inner - i);
        }
      }
    }
  });
}

}  // namespace

void mask_residual_forward(const MaskedBlock& m, const float* h, float* out, int threads) {
  for_masked_vectors(m, threads, [=](Index, Index at, Index, Vec z, Index left) FASTSB_LAMBDA {
    const Vec before = load(h + at, left);
    store(out + at, abs(z) <= m.cutoff ? before : fma(load(m.y + at, left), z, before), left);
  });
}

void mask_residual_backward(const MaskedBlock& m, const float* grad_out, float* grad_y,
                            float* grad_mask, int threads) {
  // Each block sums g y by itself, in one lane for each unit or in a vector for each unit.
  const Index lanes = m.inner == 1 ? 1 : kLanes, size = round_up(m.width * lanes, kLanes);
  const Index blocks = ceil_div(m.outer, slices_per_block(m));
  std::vector<float> partial(blocks * size);
  for_masked_vectors(m, threads,
                     [=, sums = partial.data()](Index block, Index at, Index unit, Vec z,
                                                Index left) FASTSB_LAMBDA {
                       const Ints dead = abs(z) <= m.cutoff;
                       const Vec g = load(grad_out + at, left);
                       float* total = sums + block * size + unit * lanes;
                       store(grad_y + at, dead ? Vec{} : g * z, left);
                       store(total, dead ? load(total) : fma(g, load(m.y + at, left), load(total)));
                     });
  std::vector<double> totals(size);
  for (Index block = 0; block < blocks; ++block) {
    for (Index i = 0; i < size; ++i) totals[i] += partial[block * size + i];
  }
  for (Index u = 0; u < m.width; ++u) {
    double total = 0;
    for (Index lane = 0; lane < lanes; ++lane) total += totals[u * lanes + lane];
    grad_mask[u] = static_cast<float>(total);
  }
}

}  // namespace fastsb::FASTSB_ISA
