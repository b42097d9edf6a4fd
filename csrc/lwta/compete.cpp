// Local winner-take-all in any layout. A run of blocks is copied into planes, one for each
// competitor, on which lwta/competition.h works.
#include <vector>

#include "entry_points.h"
#include "lwta/competition.h"
#include "parallel.h"

namespace fastsb::FASTSB_ISA {
namespace {

template <int Half>
struct Unpair {
  static constexpr int lane(int i) { return 2 * i + Half; }
};
template <int Half>
struct Pair {
  static constexpr int lane(int i) { return Half * kLanes / 2 + i / 2 + (i & 1) * kLanes; }
};

Index run_length(const Blocks& c) {
  return std::clamp<Index>(2048 / c.size / 32 * 32, 32, kLongestRun);
}
Index count_runs(const Blocks& c) { return ceil_div(c.outer * c.inner, run_length(c)); }

// Holds the blocks [first, first + n), and working memory for sets of planes.
struct Run {
  const Blocks& c;
  Index number, first, n, stride;
  float* scratch;

  float* planes(int set) const { return scratch + set * c.size * stride; }

  // Calls move(position in the array, position in the planes, length) for contiguous pieces.
  template <class Move>
  FASTSB_INLINE void for_pieces(Index from, Move move) const {
    if (c.inner == 1) {
      for (Index u = 0; u < c.size; ++u) {
        for (Index i = from; i < n; ++i) move((first + i) * c.size + u, u * stride + i, 1);
      }
      return;
    }
    for (Index i = 0; i < n;) {
      const Index outer = (first + i) / c.inner, inner = (first + i) % c.inner;
      const Index length = std::min(c.inner - inner, n - i);
      for (Index u = 0; u < c.size; ++u) {
        move((outer * c.size + u) * c.inner + inner, u * stride + i, length);
      }
      i += length;
    }
  }

  // The blocks that are moved as whole vectors of neighbouring pairs.
  Index paired() const { return c.size == 2 && c.inner == 1 ? n / kLanes * kLanes : 0; }

  float* gather(const float* source, int set) const {
    float* p = planes(set);
    for (Index u = 0; u < c.size; ++u) store(p + u * stride + (n - 1) / kLanes * kLanes, Vec{});
    for (Index i = 0, end = paired(); i < end; i += kLanes) {
      const Vec a = load(source + 2 * (first + i)), b = load(source + 2 * (first + i) + kLanes);
      store(p + i, shuffle<Unpair<0>>(a, b, LaneSequence{}));
      store(p + stride + i, shuffle<Unpair<1>>(a, b, LaneSequence{}));
    }
    for_pieces(paired(), [&](Index at, Index in, Index length) FASTSB_LAMBDA {
      std::memcpy(p + in, source + at, length * sizeof(float));
    });
    return p;
  }

  void scatter(const float* p, float* target) const {
    for (Index i = 0, end = paired(); i < end; i += kLanes) {
      const Vec a = load(p + i), b = load(p + stride + i);
      store(target + 2 * (first + i), shuffle<Pair<0>>(a, b, LaneSequence{}));
      store(target + 2 * (first + i) + kLanes, shuffle<Pair<1>>(a, b, LaneSequence{}));
    }
    for_pieces(paired(), [&](Index at, Index in, Index length) FASTSB_LAMBDA {
      std::memcpy(target + at, p + in, length * sizeof(float));
    });
  }

  // Takes set 0 for h and set 1 for the noise, and the sets from `free` on as working memory.
  Competition competition(const WinnerNoise& noise, int free) const {
    for (Index u = 0; u < noise_planes(c.size); ++u) {
      fill_winner_noise(noise.seed, c.size, u, first, n, planes(1) + u * stride);
    }
    return {gather(c.h, 0),    planes(1),    c.size,      stride, n,
            noise.temperature, noise.scaled, planes(free)};
  }
};

template <class Body>
void for_runs(const Blocks& c, int sets, int threads, Body body) {
  const Index length = run_length(c), blocks = c.outer * c.inner, each = sets * c.size * length;
  threads = useful_threads(threads, blocks * c.size, 8192);
  std::vector<float> scratch(threads * each);
  parallel(threads, [&](Team team) {
    const Range mine = team.share(count_runs(c));
    for (Index r = mine.begin; r < mine.end; ++r) {
      const Index n = std::min(length, blocks - r * length);
      body(Run{c, r, r * length, n, length, scratch.data() + team.rank * each});
    }
  });
}

}  // namespace

void compete_forward(const Blocks& c, const WinnerNoise& noise, float* out, float* kl,
                     int threads) {
  std::vector<double> totals(count_runs(c));
  for_runs(c, c.size == 2 ? 2 : 4, threads, [&](const Run& run) {
    totals[run.number] = sum(relax_winners(run.competition(noise, 2), run.planes(0)));
    run.scatter(run.planes(0), out);
  });
  double all = 0;
  for (double part : totals) all += part;
  *kl = static_cast<float>(all);
}

void compete_backward(const Blocks& c, const WinnerNoise& noise, const float* grad_out,
                      float grad_kl, float* grad, int threads) {
  for_runs(c, c.size == 2 ? 3 : 5, threads, [&](const Run& run) {
    float* g = run.gather(grad_out, 2);
    relax_winners_backward(run.competition(noise, 3), splat(grad_kl), g);
    run.scatter(g, grad);
  });
}

void keep_winners(const Blocks& c, const float* values, float* out, int threads) {
  if (c.size == 2 && c.inner == 1) {
    const Index n = 2 * c.outer;
    return parallel(useful_threads(threads, n, 32768), [&](Team team) {
      const Range mine = team.share(n, kLanes);
      for (Index i = mine.begin; i < mine.end; i += kLanes) {
        const Ints won = wins_pair(load(c.h + i, n - i));
        store(out + i, (Vec)((Ints)load(values + i, n - i) & won), n - i);
      }
    });
  }
  for_runs(c, 2, threads, [&](const Run& run) {
    float *h = run.gather(c.h, 0), *v = values == c.h ? h : run.gather(values, 1);
    keep_largest(h, c.size, run.stride, run.n, v, v);
    run.scatter(v, out);
  });
}

}  // namespace fastsb::FASTSB_ISA
