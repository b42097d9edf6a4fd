// For prediction: a convolution, the competition of neighbouring filters or a ReLU, and 2 x 2 max
// pooling, on channels-last images. A tile is one pooling window by a few vectors of filters, so
// the feature maps never leave the registers at their full size.
#include <vector>

#include "entry_points.h"
#include "lwta/winner.h"
#include "simd/gemm.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr int kFilterVectors = kRegisters == 32 ? 5 : 3;

// Computes the C vectors of filters from `first` on, along one line of windows. `taps` has a row of
// `stride` filters for the bias, and one for each value under the kernel.
template <int C>
void pool_line(const PooledConv& p, const float* x, const float* taps, Index stride, Index first,
               float* out) {
  const Index line = p.width * p.channels, span = p.kernel_width * p.channels;
  const Index corners[4] = {0, p.channels, line, line + p.channels};
  for (Index n = (p.width - p.kernel_width + 1) / 2; n > 0; --n) {
    const float* w = taps + first;
    Vec acc[4][C];
    FASTSB_UNROLL
    for (int c = 0; c < C; ++c)
      acc[0][c] = acc[1][c] = acc[2][c] = acc[3][c] = load(w + c * kLanes);
    for (Index i = 0; i < p.kernel_height; ++i) {
      const float *source = x + i * line, *end = source + span;
      do {
        w += stride;
        Vec filters[C];
        FASTSB_UNROLL
        for (int c = 0; c < C; ++c) filters[c] = load(w + c * kLanes);
        FASTSB_UNROLL
        for (int r = 0; r < 4; ++r) {
          const Vec value = splat(source[corners[r]]);
          FASTSB_UNROLL
          for (int c = 0; c < C; ++c) acc[r][c] = fma(value, filters[c], acc[r][c]);
        }
      } while (++source < end);
    }
    FASTSB_UNROLL
    for (int c = 0; c < C; ++c) {
      Vec best{};  // Starting the maximum at zero applies the ReLU.
      FASTSB_UNROLL
      for (int r = 0; r < 4; ++r) {
        const Vec v = p.pairs ? (Vec)((Ints)acc[r][c] & wins_pair(acc[r][c])) : acc[r][c];
        best = p.pairs && r == 0 ? v : beats(v, best) ? v : best;
      }
      store(out + first + c * kLanes, best, p.filters - first - c * kLanes);
    }
    x += 2 * p.channels, out += p.filters;
  }
}

}  // namespace

void pooled_conv(const PooledConv& p, float* out, int threads) {
  const Index area = p.kernel_height * p.kernel_width, stride = round_up(p.filters, kLanes);
  std::vector<float> storage((1 + area * p.channels) * stride + kLanes);
  float* taps =
      storage.data() + -reinterpret_cast<std::uintptr_t>(storage.data()) % sizeof(Vec) / 4;
  if (p.bias) std::copy_n(p.bias, p.filters, taps);
  for (Index c = 0; c < p.channels; ++c) {
    for (Index t = 0; t < area; ++t) {
      float* row = taps + (1 + t * p.channels + c) * stride;
      for (Index f = 0; f < p.filters; ++f) row[f] = p.weight[(f * p.channels + c) * area + t];
    }
  }
  const Index lines = (p.height - p.kernel_height + 1) / 2;
  const Index windows = (p.width - p.kernel_width + 1) / 2, tasks = p.images * lines;
  const Index work = tasks * windows * area * p.channels * stride;
  parallel(useful_threads(threads, work, 1 << 18), [&](Team team) {
    const Range mine = team.share(tasks);
    for (Index task = mine.begin; task < mine.end; ++task) {
      const float* x = p.x + (task / lines * p.height + task % lines * 2) * p.width * p.channels;
      for_tiles<kFilterVectors>({0, stride / kLanes}, [&](Index vector, auto count) {
        pool_line<decltype(count)::value>(p, x, taps, stride, vector * kLanes,
                                          out + task * windows * p.filters);
      });
    }
  });
}

}  // namespace fastsb::FASTSB_ISA
