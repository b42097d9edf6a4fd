// Register-tiled matrix products on unit-major rows. Operands are reached through callbacks, so
// live rows are read where they lie and the epilogue runs on the accumulators.
#pragma once

#include <type_traits>

#include "parallel.h"
#include "simd/transpose.h"
#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {

// Accumulators, one row of the right operand and one broadcast fill the register file.
constexpr int kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kTileVectors * kLanes;
constexpr int kDotRows = kRegisters == 32 ? 6 : 3, kDotColumns = 4;

// Called before each row of a tile is multiplied. A full NEON tile leaves four registers free, but
// GCC and Clang start the loads of many rows early, and then spill accumulators in the inner loop.
// Their schedulers move nothing across an asm statement.
FASTSB_INLINE void limit_early_loads() {
#if defined(__aarch64__)
  asm volatile("");
#endif
}

// The offsets at which a row of the right operand is read, each with a weight of its own: those of
// a filter (Sign = -1 mirrors it), or the single one of a plain product.
template <int Sign>
struct Taps {
  const Index* offsets;
  Index count;
  Index size() const { return count; }
  Index operator[](Index t) const { return Sign * offsets[t]; }
  template <class Body>
  FASTSB_INLINE void each(Body body) const {
    Index t = 0;
    do body(t, Sign * offsets[t]);
    while (++t < count);
  }
};
// A 3 x 3 filter, whose offsets within a line are constants.
template <int Sign>
struct NineTaps {
  Index pitch;
  static constexpr Index size() { return 9; }
  Index operator[](Index t) const { return Sign * ((t / 3 - 1) * pitch + t % 3 - 1); }
  template <class Body>
  FASTSB_INLINE void each(Body body) const {
#if defined(__aarch64__)
    // With all nine taps unrolled, GCC and Clang both spill accumulators.
    _Pragma("GCC unroll 1") for (Index line = 0; line < 3; ++line) {
      FASTSB_UNROLL
      for (int t = 0; t < 3; ++t) body(3 * line + t, Sign * ((line - 1) * pitch + t - 1));
    }
#else
    FASTSB_UNROLL
    for (int t = 0; t < 9; ++t) body(t, (*this)[t]);
#endif
  }
};
// Describes a 1 x 3 filter.
template <int Sign>
struct ThreeTaps {
  static constexpr Index size() { return 3; }
  Index operator[](Index t) const { return Sign * (t - 1); }
  template <class Body>
  FASTSB_INLINE void each(Body body) const {
    FASTSB_UNROLL
    for (int t = 0; t < 3; ++t) body(t, (*this)[t]);
  }
};
struct OneTap {
  static constexpr Index size() { return 1; }
  Index operator[](Index) const { return 0; }
  template <class Body>
  FASTSB_INLINE void each(Body body) const {
    body(0, 0);
  }
};

// Calls body with n, which is in [1, Most], as a compile-time constant.
template <int Most, class Body>
FASTSB_INLINE void with_constant(Index n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Cuts `range` into runs of at most Most and calls body(begin, length). The last two runs share
// what is left, since one very short tile would wait on the latency of its few accumulators.
template <int Most, class Body>
FASTSB_INLINE void for_tiles(Range range, Body body) {
  for (Index i = range.begin; i < range.end;) {
    const Index left = range.end - i;
    const Index n = left >= 2 * Most ? Most : left > Most ? (left + 1) / 2 : left;
    with_constant<Most>(n, [&](auto length) FASTSB_LAMBDA { body(i, length); });
    i += n;
  }
}

template <int R, int C, class Body>
FASTSB_INLINE void for_cells(Body body) {
  FASTSB_UNROLL
  for (int r = 0; r < R; ++r) {
    FASTSB_UNROLL
    for (int c = 0; c < C; ++c) body(r, c);
  }
}

template <int R, int C, class T, class Left, class Step, class Right, class Emit>
__attribute__((noinline)) void product_tile(Index row, Index column, Range inner, T taps,
                                            const Left& left, const Step& step, const Right& right,
                                            const Emit& emit) {
  constexpr bool kPlain = std::is_same_v<T, OneTap>;
  const float* a[R];
  FASTSB_UNROLL
  for (int r = 0; r < R; ++r) a[r] = left(row + r);
  Vec acc[R][C] = {};
  for (Index i = inner.begin; i < inner.end; ++i) {
    const float* source = right(i) + column;
    const Index at = step(i);
    if constexpr (!kPlain) {
      // Images are more streams than the hardware follows: each tile asks for some of the next
      // panel.
      __builtin_prefetch(source + (C + 1 + row / kTileRows % C) * kLanes, 0, 2);
    }
    taps.each([&](Index t, Index offset) FASTSB_LAMBDA {
      const float* b = source + offset;
      Vec x[C];
      FASTSB_UNROLL
      for (int c = 0; c < C; ++c) x[c] = load(b + c * kLanes);
      FASTSB_UNROLL
      for (int r = 0; r < R; ++r) {
        limit_early_loads();
        const Vec w = splat(a[r][at + t]);
        FASTSB_UNROLL
        for (int c = 0; c < C; ++c) acc[r][c] = fma(w, x[c], acc[r][c]);
      }
    });
  }
  FASTSB_UNROLL
  for (int r = 0; r < R; ++r) {
    const auto emit_row = emit(row + r);
    FASTSB_UNROLL
    for (int c = 0; c < C; ++c) emit_row(column + c * kLanes, acc[r][c]);
  }
}

// Calls emit(r)(b, sum over i in `inner` and taps t of left(r)[step(i) + t] * right(i)[b +
// taps[t]...]) for r in `rows` and each vector b of `columns`. Columns are the outer loop: their
// panel of `right` stays in cache.
template <class T, class Left, class Step, class Right, class Emit>
void product(Range rows, Range columns, Range inner, T taps, Left left, Step step, Right right,
             Emit emit) {
  for_tiles<kTileVectors>({columns.begin / kLanes, columns.end / kLanes},
                          [&](Index vector, auto c) {
                            for_tiles<kTileRows>(rows, [&](Index row, auto r) FASTSB_LAMBDA {
                              product_tile<decltype(r)::value, decltype(c)::value>(
                                  row, vector * kLanes, inner, taps, left, step, right, emit);
                            });
                          });
}

// Cuts `range` into the fewest nearly equal runs of at most `most`, which is a multiple of `grain`.
template <class Body>
FASTSB_INLINE void for_runs(Range range, Index most, Index grain, Body body) {
  const Index runs = std::max<Index>(ceil_div(range.size(), most), 1);
  const Index step = round_up(ceil_div(range.size(), runs), grain);
  for (Index i = range.begin; i < range.end; i += step) {
    body(Range{i, std::min(i + step, range.end)});
  }
}

template <int R, class Left, class Right, class Out>
__attribute__((noinline)) void dot_tiles(Index row, Range others, Range span, const Left& left,
                                         const Right& right, const Out& out) {
  const float* a[R];
  float* target[R];
  FASTSB_UNROLL
  for (int r = 0; r < R; ++r) a[r] = left(row + r), target[r] = out(row + r);
  for (Index j = others.begin; j < others.end; j += kDotColumns) {
    const float* b[kDotColumns];
    Vec acc[R][kDotColumns];
    FASTSB_UNROLL
    for (int c = 0; c < kDotColumns; ++c) {
      b[c] = right(std::min(j + c, others.end - 1));
      FASTSB_UNROLL
      for (int r = 0; r < R; ++r) acc[r][c] = Vec{};
    }
    Index i = span.begin;
    do {
      // The shorter side of the tile stays in registers while the other passes through one more.
      if constexpr (R < kDotColumns) {
        Vec y[R];
        FASTSB_UNROLL
        for (int r = 0; r < R; ++r) y[r] = load(a[r] + i);
        FASTSB_UNROLL
        for (int c = 0; c < kDotColumns; ++c) {
          const Vec x = load(b[c] + i);
          FASTSB_UNROLL
          for (int r = 0; r < R; ++r) acc[r][c] = fma(y[r], x, acc[r][c]);
        }
      } else {
        Vec x[kDotColumns];
        FASTSB_UNROLL
        for (int c = 0; c < kDotColumns; ++c) x[c] = load(b[c] + i);
        FASTSB_UNROLL
        for (int r = 0; r < R; ++r) {
          limit_early_loads();
          const Vec y = load(a[r] + i);
          FASTSB_UNROLL
          for (int c = 0; c < kDotColumns; ++c) acc[r][c] = fma(y, x[c], acc[r][c]);
        }
      }
    } while ((i += kLanes) < span.end);
    FASTSB_UNROLL
    for (int r = 0; r < R; ++r) {
      typedef float UnalignedQuad __attribute__((vector_size(16), aligned(4)));
      const Quad dots = sums(acc[r][0], acc[r][1], acc[r][2], acc[r][3]);
      if (j + kDotColumns <= others.end) {
        *reinterpret_cast<UnalignedQuad*>(target[r] + j) += dots;
      } else {
        FASTSB_UNROLL
        for (int c = 0; c < kDotColumns - 1; ++c) {
          if (j + c < others.end) target[r][j + c] += dots[c];
        }
      }
    }
  }
}

// Computes out(r)[j * taps + t] += dot(left(r), right(j) + taps[t]) over `columns`, for r in `rows`
// and j in `others`. The sum runs along the vector axis, so neither operand is transposed.
template <class T, class Left, class Right, class Out>
void add_dots(Range rows, Range others, Range columns, T taps, Left left, Right right, Out out) {
  // A block of `right` of this size stays in L1.
  constexpr Index kSpan = 512, kCachedFloats = 7168;
  const Index n = taps.size();
  for (Index begin = columns.begin; begin < columns.end; begin += kSpan) {
    const Range span{begin, std::min(begin + kSpan, columns.end)};
    const Index block = kCachedFloats / span.size() / kDotColumns * kDotColumns;
    for (Index j = others.begin; j < others.end; j += block) {
      const auto tapped = [=](Index q) { return right(q / taps.size()) + taps[q % taps.size()]; };
      for_tiles<kDotRows>(rows, [&](Index row, auto r) FASTSB_LAMBDA {
        dot_tiles<decltype(r)::value>(row, {j * n, std::min(j + block, others.end) * n}, span, left,
                                      tapped, out);
      });
    }
  }
}

}  // namespace fastsb::FASTSB_ISA
