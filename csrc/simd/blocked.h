// Matrix products too large for the caches, or whose operands need another layout first. A block of
// the right operand is packed into panels that stay in L2, and the rows pass it by, a tile at a
// time.
#pragma once

#include "simd/gemm.h"

namespace fastsb::FASTSB_ISA {

constexpr Index kBlockDepth = 256, kBlockColumns = 256;

// Reads the left operand as rows along the sum: a(r, k) = row(r)[k].
template <class Row>
struct LeftRows {
  static constexpr Index kStep = 1, kRowsAtOnce = Index{kTileRows} << 40;
  Row row;

  void prepare(Range, Range) {}
  const float* start(Index r, Range depth) const { return row(r) + depth.begin; }
  void fetch(Index r, Range depth) const { prefetch(row(r) + depth.begin, depth.size()); }
};
template <class Row>
LeftRows(Row) -> LeftRows<Row>;

// Reads it as rows across the sum: a(r, k) = row(k)[r]. It is copied, since a column would fall on
// few of the cache's sets.
template <class Row>
struct LeftColumns {
  static constexpr Index kStep = 8, kTiles = 8, kRowsAtOnce = kTiles * kTileRows;
  static constexpr Index kPitch = kBlockDepth * kStep + 16;
  Row row;
  Index tops[kTiles], tiles = 0;
  alignas(64) float copy[kTiles * kPitch];  // (tiles, depth, kStep)

  explicit LeftColumns(Row row) : row(row) {}
  void prepare(Range rows, Range depth) {
    tiles = 0;
    for_tiles<kTileRows>(rows, [&](Index top, auto) { tops[tiles++] = top; });
    const Index last = tops[tiles - 1];
    for (Index k = depth.begin; k < depth.end; ++k) {
      prefetch(row(std::min(k + 12, depth.end - 1)) + rows.begin, kRowsAtOnce + 15);
      const float* source = row(k);
      float* target = copy + (k - depth.begin) * kStep;
      // A copy of a fixed size is one move. It takes some of the next tile's values too.
      for (Index t = 0; t + 1 < tiles; ++t, target += kPitch) {
        if (tops[t] + kStep <= rows.end) {
          std::memcpy(target, source + tops[t], kStep * sizeof(float));
        } else {
          std::copy(source + tops[t], source + rows.end, target);
        }
      }
      for (Index r = 0; r < kTileRows; ++r) target[r] = source[std::min(last + r, rows.end - 1)];
    }
  }
  const float* start(Index r, Range) const {
    return copy + (std::upper_bound(tops, tops + tiles, r) - tops - 1) * kPitch;
  }
  void fetch(Index, Range) const {}
};

// Reads the right operand as b(k, c) = row(k)[c]. A block is (panels, depth, kPanel).
template <class Row>
struct RightRows {
  Row row;

  void pack(Range depth, Range columns, float* block) const {
    for (Index k = depth.begin; k < depth.end; ++k) {
      prefetch(row(std::min(k + 6, depth.end - 1)) + columns.begin, columns.size());
      const float* source = row(k) + columns.begin;
      float* target = block + (k - depth.begin) * kPanel;
      for (Index c = 0; c < columns.size(); c += kLanes) {
        store(target + (c - c % kPanel) * depth.size() + c % kPanel,
              load(source + c, columns.size() - c));
      }
    }
  }
};
template <class Row>
RightRows(Row) -> RightRows<Row>;

// Reads it as b(k, c) = row(c)[k].
template <class Row>
struct RightColumns {
  Row row;

  void pack(Range depth, Range columns, float* block) const {
    for (Index c = 0; c < columns.size(); c += kLanes) {
      const float* sources[kLanes];
      for (Index i = 0; i < kLanes; ++i) {
        sources[i] = row(std::min(columns.begin + c + i, columns.end - 1)) + depth.begin;
      }
      float* target = block + (c - c % kPanel) * depth.size() + c % kPanel;
      for (Index k = 0; k < depth.size(); k += kLanes) {
        const auto square = [&](Index n) FASTSB_LAMBDA {
          Vec v[kLanes];
          FASTSB_UNROLL
          for (int i = 0; i < kLanes; ++i) v[i] = load(sources[i] + k, n);
          transpose(v);
          FASTSB_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            if (i < n) store(target + (k + i) * kPanel, v[i]);
          }
        };
        depth.size() - k >= kLanes ? square(kLanes) : square(depth.size() - k);
      }
    }
  }
};
template <class Row>
RightColumns(Row) -> RightColumns<Row>;

// The rounding error of one chain of additions grows with the root of its length, so each chain of
// this many terms is added to the result by itself.
constexpr Index kChain = 64;

// Multiplies a tile of rows by a whole block. With `initial`, row r starts from that and not from
// out[r].
template <int R, Index Step>
__attribute__((noinline)) void block_tiles(const float* const* left, const float* block,
                                           Index depth, Index columns, float* const* out,
                                           const float* initial, Index chain) {
  const auto panel = [&](Index column, auto vectors, Index valid) FASTSB_LAMBDA {
    constexpr int C = decltype(vectors)::value;
    const float* b = block + column * depth;
    for (Index k = 0; k < depth;) {
      const bool fresh = initial && k == 0;
      const float* a[R];
      FASTSB_UNROLL
      for (int r = 0; r < R; ++r) a[r] = Step == 1 ? left[r] : left[0] + r;
      Vec acc[R][C] = {};
      const Index end = std::min(k + chain, depth);
      _Pragma("GCC unroll 2") for (; k < end; ++k) {
        Vec x[C];
        FASTSB_UNROLL
        for (int c = 0; c < C; ++c) x[c] = load(b + k * kPanel + c * kLanes);
        for_cells<R, C>([&](int r, int c) FASTSB_LAMBDA {
          if (c == 0) limit_early_loads();
          acc[r][c] = fma(splat(a[r][k * Step]), x[c], acc[r][c]);
        });
      }
      for_cells<R, C>([&](int r, int c) FASTSB_LAMBDA {
        float* at = out[r] + column + c * kLanes;
        const Index n = c + 1 < C ? kLanes : valid;
        store(at, acc[r][c] + (fresh ? splat(initial[r]) : load(at, n)), n);
      });
    }
  };
  Index column = 0;
  for (; column + kPanel <= columns; column += kPanel) {
    panel(column, std::integral_constant<int, kTileVectors>{}, kLanes);
  }
  if (column == columns) return;
  with_constant<kTileVectors>(ceil_div(columns - column, kLanes), [&](auto vectors) FASTSB_LAMBDA {
    panel(column, vectors, columns - column - (vectors - 1) * kLanes);
  });
}

// Passing this as `initial` adds to what the result holds.
struct Accumulate {};

// Sets out(r)[c] = initial(r) + sum over k < depth of a(r, k) b(k, c), for a depth of at least one.
// The order of each sum follows from the depth and the chain alone.
template <class Left, class Right, class Out, class Initial>
__attribute__((noinline)) void blocked_product(Range rows, Range columns, Index depth, Left&& left,
                                               const Right& right, Out out, Initial initial,
                                               Index chain = kBlockDepth) {
  using L = std::decay_t<Left>;
  alignas(64) float block[kBlockDepth * kBlockColumns];
  if (rows.size() <= 0) return;
  for_runs(columns, kBlockColumns, kPanel, [&](Range across) {
    for_runs({0, depth}, kBlockDepth, kChain, [&](Range terms) {
      right.pack(terms, across, block);
      for_runs(rows, L::kRowsAtOnce, kTileRows, [&](Range some) {
        left.prepare(some, terms);
        for_tiles<kTileRows>(some, [&](Index top, auto count) FASTSB_LAMBDA {
          constexpr int R = decltype(count)::value;
          const float* a[R];
          float *targets[R], starts[R];
          bool fresh = false;
          for (int r = 0; r < R; ++r) {
            a[r] = left.start(top + r, terms), targets[r] = out(top + r) + across.begin;
            if constexpr (!std::is_same_v<Initial, Accumulate>) {
              starts[r] = initial(top + r), fresh = terms.begin == 0;
            }
            if (const Index next = top + R + r; next < rows.end && depth > 2 * kChain) {
              left.fetch(next, terms), prefetch(out(next) + across.begin, across.size());
            }
          }
          block_tiles<R, L::kStep>(a, block, terms.size(), across.size(), targets,
                                   fresh ? starts : nullptr, chain);
        });
      });
    });
  });
}

// A column of a matrix wider than this falls on too few of the cache's sets to be read in place.
constexpr Index kWideFrom = 128;

// Sets out(r) = bias(r) + sum over k < depth of weights(r)[k] h(k), over whole vectors of
// `columns`.
template <class Weights, class H, class Out, class Bias>
void layer_product(Range rows, Range columns, Index depth, Weights weights, H h, Out out,
                   Bias bias) {
  if (depth > kWideFrom) {
    return blocked_product(rows, columns, depth, LeftRows{weights}, RightRows{h}, out, bias,
                           kChain);
  }
  product(
      rows, columns, {0, depth}, OneTap{}, weights, [](Index k) { return k; }, h,
      [=](Index r) FASTSB_LAMBDA {
        return [row = out(r), start = bias(r)](Index b, Vec v)
                   FASTSB_LAMBDA { store(row + b, v + start); };
      });
}

}  // namespace fastsb::FASTSB_ISA
