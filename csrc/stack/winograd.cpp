// 3 x 3 convolutions of interleaved images by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray 2016).
//
// A tile is 2 x 2 outputs of the 16 images in a group, and y = A^T [(G w G^T) * (B^T x B)] A for
// its 4 x 4 inputs x. Each of the 16 entries of the product is a matrix product over the channels.
// The filters' gradient is G^T [sum over the tiles of (A d A^T) * (B^T x B)] G. Threads share the
// tiles.
#include "stack/winograd.h"

#include "simd/gemm.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {
namespace {

alignas(64) constexpr float kZeros[kLanes] = {};

// Locates the 4 x 4 pixels of a tile in a row, for one vector of images. A pixel outside the image
// has -1.
struct Patch {
  Index at[4][4];

  static Index count(const Grid& grid) {
    return round_up(grid.batch, kRowGrain) / kLanes * ceil_div(grid.lines, 2) *
           ceil_div(grid.pixels, 2);
  }

  // One past the end is all outside.
  void locate(const Grid& grid, Index vector) {
    constexpr Index kParts = kRowGrain / kLanes;
    const Index across = ceil_div(grid.pixels, 2), down = ceil_div(grid.lines, 2);
    const Index tile = vector / kParts, group = tile / (across * down);
    const Index top = tile / across % down * 2 - 1, left = tile % across * 2 - 1;
    const Index start = group * grid.area * kRowGrain + vector % kParts * kLanes;
    for (Index i = 0; i < 4; ++i) {
      for (Index j = 0; j < 4; ++j) {
        const Index y = top + i, x = left + j;
        const bool inside = y >= 0 && y < grid.lines && x >= 0 && x < grid.pixels;
        at[i][j] = inside && start < grid.columns ? start + (y * grid.pixels + x) * kRowGrain : -1;
      }
    }
  }

  FASTSB_INLINE Vec read(const float* row, int i, int j) const {
    return load(at[i][j] < 0 ? kZeros : row + at[i][j]);
  }

  FASTSB_INLINE void prefetch(const float* row, Range lines, Range pixels) const {
    for (Index i = lines.begin; i < lines.end; ++i) {
      for (Index j = pixels.begin; j < pixels.end; ++j) __builtin_prefetch(row + at[i][j], 0, 2);
    }
  }

  // Computes B^T x B, with entry f at out + f * stride.
  FASTSB_INLINE void transform_input(const float* row, float* out, Index stride) const {
    const auto finish = [&](int i, const Vec(&t)[4]) FASTSB_LAMBDA {
      float* line = out + 4 * i * stride;
      store(line, t[0] - t[2]), store(line + stride, t[1] + t[2]);
      store(line + 2 * stride, t[2] - t[1]), store(line + 3 * stride, t[1] - t[3]);
    };
    Vec a[4], b[4], t[4];
    const auto each = [&](auto body) FASTSB_LAMBDA { body(0), body(1), body(2), body(3); };
    each([&](int j) FASTSB_LAMBDA { a[j] = read(row, 1, j), b[j] = read(row, 2, j); });
    each([&](int j) FASTSB_LAMBDA { t[j] = read(row, 0, j) - b[j]; }), finish(0, t);
    each([&](int j) FASTSB_LAMBDA { t[j] = a[j] + b[j]; }), finish(1, t);
    each([&](int j) FASTSB_LAMBDA { t[j] = b[j] - a[j]; }), finish(2, t);
    each([&](int j) FASTSB_LAMBDA { t[j] = a[j] - read(row, 3, j); }), finish(3, t);
  }

  // Computes A d A^T, in the same layout.
  FASTSB_INLINE void transform_gradient(const float* row, float* out, Index stride) const {
    const auto finish = [&](int i, Vec a, Vec b) FASTSB_LAMBDA {
      float* line = out + 4 * i * stride;
      store(line, a), store(line + stride, a + b);
      store(line + 2 * stride, a - b), store(line + 3 * stride, -b);
    };
    const Vec a = read(row, 1, 1), b = read(row, 1, 2), c = read(row, 2, 1), d = read(row, 2, 2);
    finish(0, a, b), finish(1, a + c, b + d), finish(2, a - c, b - d), finish(3, -c, -d);
  }

  // Sets target = A^T m A + (base, if there is one, or else bias).
  FASTSB_INLINE void write_output(const float* m, Index stride, const float* base, float bias,
                                  float* target) const {
    Vec t[2][4];
    FASTSB_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Vec b = load(m + (4 + j) * stride), c = load(m + (8 + j) * stride);
      t[0][j] = load(m + j * stride) + b + c, t[1][j] = b - c - load(m + (12 + j) * stride);
    }
    for_cells<2, 2>([&](int i, int j) FASTSB_LAMBDA {
      const Index to = at[i + 1][j + 1];
      const Vec y = j ? t[i][1] - t[i][2] - t[i][3] : t[i][0] + t[i][1] + t[i][2];
      if (to >= 0) store(target + to, y + (base ? load(base + to) : splat(bias)));
    });
  }
};

// Sets c (R, kPanel) to the sum over k < n of a[r * RowStep + k * Step] b[k], or with Add adds
// that.
template <int R, Index RowStep, Index Step, bool Add>
__attribute__((noinline)) void tile_product(const float* a, const float* b, Index n, float* c) {
  Vec acc[R][kTileVectors] = {};
  _Pragma("GCC unroll 4") for (Index k = 0; k < n; ++k, a += Step, b += kPanel) {
    Vec x[kTileVectors];
    FASTSB_UNROLL
    for (int v = 0; v < kTileVectors; ++v) x[v] = load(b + v * kLanes);
    for_cells<R, kTileVectors>([&](int r, int v) FASTSB_LAMBDA {
      if (v == 0) limit_early_loads();
      acc[r][v] = fma(splat(a[r * RowStep]), x[v], acc[r][v]);
    });
  }
  for_cells<R, kTileVectors>([&](int r, int v) FASTSB_LAMBDA {
    float* at = c + r * kPanel + v * kLanes;
    store(at, Add ? load(at) + acc[r][v] : acc[r][v]);
  });
}

// Computes G w G^T of a filter, or of its mirror image.
FASTSB_INLINE void transform_filter(const float* w, bool mirrored, float* out, Index stride) {
  const auto spread = [](auto a, auto b, auto c, auto* to) FASTSB_LAMBDA {
    to[0] = a, to[1] = (a + c + b) * 0.5f, to[2] = (a + c - b) * 0.5f, to[3] = c;
  };
  Quad lines[3], all[4];
  for (int i = 0; i < 3; ++i) {
    const auto tap = [&](int j) { return w[mirrored ? 8 - 3 * i - j : 3 * i + j]; };
    float line[4];
    spread(tap(0), tap(1), tap(2), line);
    lines[i] = Quad{line[0], line[1], line[2], line[3]};
  }
  spread(lines[0], lines[1], lines[2], all);
  FASTSB_UNROLL
  for (int f = 0; f < 16; ++f) out[f * stride] = all[f / 4][f % 4];
}

struct Output {
  float* row;
  const float* base;
  float bias;
};

// Computes output(i) from the sum over j < inputs of filter(i, j) applied to input(j).
template <class Filter, class Input, class Out>
void convolve(const Products& p, Index outputs, Index inputs, bool mirrored, Filter filter,
              Input input, Out output) {
  // The filters are (tiles of outputs, 16, inputs, kTileRows).
  const Index tiles = ceil_div(outputs, kTileRows), each = inputs * kTileRows;
  const Range share = p.team.share(tiles);
  for (Index i = share.begin * kTileRows; i < std::min(share.end * kTileRows, outputs); ++i) {
    float* packed = p.scratch + i / kTileRows * 16 * each + i % kTileRows;
    for (Index j = 0; j < inputs; ++j) {
      transform_filter(filter(i, j), mirrored, packed + j * kTileRows, each);
    }
  }
  p.team.barrier();

  const WinogradScratch sizes(p.plan.width);
  float* x = p.scratch + sizes.shared + p.team.rank * sizes.own;  // (16, inputs, kPanel)
  const Index pitch = inputs * kPanel + 16;
  constexpr Index kSums = kTileRows * kPanel;
  alignas(64) float sums[16 * kSums];
  const Range mine = p.team.share(ceil_div(Patch::count(p.plan), kTileVectors));
  for (Index block = mine.begin; block < mine.end; ++block) {
    Patch patches[kTileVectors], next;
    for (int v = 0; v < kTileVectors; ++v) patches[v].locate(p.plan, block * kTileVectors + v);
    next.locate(p.plan, (block + 1) * kTileVectors);
    for (Index j = 0; j < inputs; ++j) {
      const float* row = input(j);
      for (int v = 0; v < kTileVectors; ++v) {
        patches[v].transform_input(row, x + j * kPanel + v * kLanes, pitch);
      }
    }
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index top = tile * kTileRows, n = std::min<Index>(kTileRows, outputs - top);
      // Channels are more streams than the hardware follows, so the products fetch what comes next.
      const Range ahead = split(inputs, tiles, tile);
      with_constant<kTileRows>(n, [&](auto rows) FASTSB_LAMBDA {
        for (Index f = 0; f < 16; ++f) {
          for (Index j = ahead.begin + f; j < ahead.end; j += 16) {
            next.prefetch(input(j), {0, 4}, {2, 4});
          }
          if (const Index r = f - kTileRows; r >= 0 && r < n) {
            const Output own = output(top + r);
            patches[0].prefetch(own.row, {1, 3}, {1, 3});
            if (own.base && own.base != own.row) patches[0].prefetch(own.base, {1, 3}, {1, 3});
          }
          tile_product<decltype(rows)::value, 1, kTileRows, false>(
              p.scratch + (tile * 16 + f) * each, x + f * pitch, inputs, sums + f * kSums);
        }
      });
      for (Index r = 0; r < n; ++r) {
        const Output own = output(top + r);
        for (int v = 0; v < kTileVectors; ++v) {
          patches[v].write_output(sums + r * kPanel + v * kLanes, kSums, own.base, own.bias,
                                  own.row);
        }
      }
    }
  }
  p.team.barrier();
}

// Describes an operand of the filters' gradient: the states, or the gradient of the outputs.
struct Channels {
  ListedRows rows;
  Index count, step;  // `step` is a channel's distance in a partial sum
  bool is_gradient;

  FASTSB_INLINE void transform(const Patch& patch, Index i, float* out, Index stride) const {
    is_gradient ? patch.transform_gradient(rows(i), out, stride)
                : patch.transform_input(rows(i), out, stride);
  }
};

// Computes G^T m G, for m at sums + f * stride.
FASTSB_INLINE void untransform_filters(const float* sums, Index stride, Vec (&taps)[3][3]) {
  const auto gather = [](Vec a, Vec b, Vec c, Vec d, Vec* to) FASTSB_LAMBDA {
    to[0] = a + (b + c) * 0.5f, to[1] = (b - c) * 0.5f, to[2] = (b + c) * 0.5f + d;
  };
  Vec columns[4][3];
  for (int j = 0; j < 4; ++j) {
    const auto m = [&](int i) { return load(sums + (4 * i + j) * stride); };
    gather(m(0), m(1), m(2), m(3), columns[j]);
  }
  for (int i = 0; i < 3; ++i) {
    gather(columns[0][i], columns[1][i], columns[2][i], columns[3][i], taps[i]);
  }
}

// Computes the partial sum over some `vectors` of tiles, for the channels `down` of a and `across`
// of b. The transforms of b are transposed, which makes its channels the vector axis.
void correlate(const Grid& grid, const Channels& a, Range down, const Channels& b, Range across,
               Range vectors, float* scratch, float* partial) {
  constexpr Index kColumns = WinogradScratch::kColumns, kVectors = kColumns / kLanes;
  constexpr Index kSums = kTileRows * kPanel;
  const Index tiles = ceil_div(down.size(), kTileRows), panels = ceil_div(across.size(), kPanel);
  const Index pitch = panels * kColumns * kPanel + 16;
  float* transposed = scratch;         // (16, panels, kColumns, kPanel)
  float* sums = scratch + 16 * pitch;  // (tiles, 16, panels, kTileRows, kPanel)
  std::fill_n(sums, tiles * 16 * panels * kSums, 0.0f);
  for (Index first = vectors.begin; first < vectors.end; first += kVectors) {
    const Index count = std::min(kVectors, vectors.end - first);
    Patch patches[kVectors], next[kColumns / kRowGrain];
    for (Index v = 0; v < count; ++v) patches[v].locate(grid, first + v);
    for (Index t = 0; t < kColumns / kRowGrain; ++t) {
      next[t].locate(grid, first + kVectors + t * kRowGrain / kLanes);
    }
    const auto prefetch = [&](const Channels& of, Index i) FASTSB_LAMBDA {
      for (const Patch& patch : next) {
        of.is_gradient ? patch.prefetch(of.rows(i), {1, 3}, {1, 3})
                       : patch.prefetch(of.rows(i), {0, 4}, {2, 4});
      }
    };
    for (Index c = 0; c < panels * kPanel; c += kLanes) {
      for (Index v = 0; v < count; ++v) {
        alignas(64) float block[16][kLanes][kLanes];
        for (Index i = 0; i < kLanes; ++i) {
          const Index channel = std::min(across.begin + c + i, across.end - 1);
          b.transform(patches[v], channel, block[0][i], kLanes * kLanes);
        }
        float* to = transposed + (c / kPanel * kColumns + v * kLanes) * kPanel + c % kPanel;
        for (Index f = 0; f < 16; ++f) {
          Vec square[kLanes];
          FASTSB_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = load(block[f][i]);
          transpose(square);
          FASTSB_UNROLL
          for (int i = 0; i < kLanes; ++i) store(to + f * pitch + i * kPanel, square[i]);
        }
      }
    }
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index top = down.begin + tile * kTileRows;
      const Index n = std::min<Index>(kTileRows, down.end - top);
      alignas(64) float left[16][kTileRows][kColumns];
      for (Index r = 0; r < n; ++r) {
        for (Index v = 0; v < count; ++v) {
          a.transform(patches[v], top + r, left[0][r] + v * kLanes, kTileRows * kColumns);
        }
      }
      const Range ahead = split(across.size(), tiles, tile);
      with_constant<kTileRows>(n, [&](auto rows) FASTSB_LAMBDA {
        for (Index f = 0; f < 16; ++f) {
          for (Index j = ahead.begin + f; j < ahead.end; j += 16) prefetch(b, across.begin + j);
          if (15 - f < n) prefetch(a, top + 15 - f);
          for (Index panel = 0; panel < panels; ++panel) {
            tile_product<decltype(rows)::value, kColumns, 1, true>(
                left[f][0], transposed + f * pitch + panel * kColumns * kPanel, count * kLanes,
                sums + ((tile * 16 + f) * panels + panel) * kSums);
          }
        }
      });
    }
  }
  for (Index i = 0; i < down.size(); ++i) {
    const float* row = sums + i / kTileRows * 16 * panels * kSums + i % kTileRows * kPanel;
    for (Index c = 0; c < across.size(); c += kLanes) {
      Vec taps[3][3];
      untransform_filters(row + c / kPanel * kSums + c % kPanel, panels * kSums, taps);
      for (Index lane = 0; lane < std::min<Index>(kLanes, across.size() - c); ++lane) {
        float* filter = partial + (down.begin + i) * a.step + (across.begin + c + lane) * b.step;
        for (int t = 0; t < 9; ++t) filter[t] = taps[t / 3][t % 3][lane];
      }
    }
  }
}

const float* filter_of(const WeightPart& w, Index unit, Index input) {
  return w.values + (w.units[unit] * w.fan_in + w.inputs[input]) * 9;
}

}  // namespace

void winograd_multiply(const Products& p, const WeightPart& w, ListedRows h, const Addend& addend,
                       Rows out) {
  const auto filter = [&](Index i, Index j) { return filter_of(w, i, j); };
  convolve(p, w.units.size, w.inputs.size, false, filter, h, [&](Index i) {
    return Output{out(i), addend.slots ? addend.rows(addend.slots[i]) : nullptr,
                  addend.bias ? addend.bias[w.units[i]] : 0};
  });
}

void winograd_input_gradient(const Products& p, const WeightPart& w, Rows d, Rows g) {
  const auto filter = [&](Index j, Index i) { return filter_of(w, i, j); };
  convolve(p, w.inputs.size, w.units.size, true, filter, d,
           [&](Index j) { return Output{g(w.inputs[j]), g(w.inputs[j]), 0}; });
}

void winograd_weight_gradient(const Products& p, const WeightPart& w, Rows d, ListedRows h) {
  using Sizes = WinogradScratch;
  Channels a{{d.start, p.plan.in_order()}, w.units.size, w.inputs.size * 9, true};
  Channels b{h, w.inputs.size, 9, false};
  if (round_up(b.count, kPanel) * a.count > round_up(a.count, kPanel) * b.count) std::swap(a, b);
  const Index down = ceil_div(a.count, Sizes::kBroadcast),
              across = ceil_div(b.count, Sizes::kAcross);
  const Index blocks = ceil_div(Patch::count(p.plan), Sizes::kColumns / kLanes);
  const Index parts = std::max<Index>(std::min(Sizes::kParts / (down * across), blocks / 8), 1);
  const Index size = a.count * b.count * 9;
  const Sizes sizes(p.plan.width);
  const Range tasks = p.team.share(parts * down * across);
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    const Index part = task / (down * across), left = task % across * Sizes::kAcross;
    const Range run = split(blocks, parts, part);
    const Range vectors{run.begin * Sizes::kColumns / kLanes,
                        std::min(run.end * Sizes::kColumns / kLanes, Patch::count(p.plan))};
    correlate(p.plan, a, split(a.count, down, task / across % down), b,
              {left, std::min(left + Sizes::kAcross, b.count)}, vectors,
              p.scratch + sizes.shared + p.team.rank * sizes.own, p.scratch + part * size);
  }
  p.team.barrier();
  const Range mine = p.team.share(w.units.size);
  for (Index i = mine.begin; i < mine.end; ++i) {
    for (Index j = 0; j < w.inputs.size; ++j) {
      float* target = w.grads + (filter_of(w, i, j) - w.values);
      for (Index part = 0; part < parts; ++part) {
        const float* source = p.scratch + part * size + (i * w.inputs.size + j) * 9;
        for (int t = 0; t < 9; ++t) target[t] += source[t];
      }
    }
  }
  p.team.barrier();
}

}  // namespace fastsb::FASTSB_ISA
