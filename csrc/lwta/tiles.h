// A register tile whose operands are functions, for products that read them where they lie.
#pragma once

#include "simd/gemm.h"

namespace fastsb::FASTSB_ISA {

// One tile of `multiply`. It passes `emit` each row's sums, for the columns from `column` on.
template <int R, int C, class Left, class Right, class Emit>
__attribute__((noinline)) void multiply_tile(Index row, Index column, Range terms, const Left left,
                                             const Right right, const Emit emit) {
  Vec sums[R][C] = {};
  Index k = terms.begin;
  do {
    Vec columns[C];
    FASTSB_UNROLL
    for (int c = 0; c < C; ++c) columns[c] = right(column + c, k);
    FASTSB_UNROLL
    for (int r = 0; r < R; ++r) {
      limit_early_loads();
      const Vec value = left(row + r, k);
      FASTSB_UNROLL
      for (int c = 0; c < C; ++c) sums[r][c] = fma(value, columns[c], sums[r][c]);
    }
  } while (++k < terms.end);
  FASTSB_UNROLL
  for (int r = 0; r < R; ++r) emit(row + r, column, sums[r]);
}

// For each row r and column c, the sum over k in `terms` of left(r, k) * right(c, k), which are
// vectors. There is at least one term. Tiles go along the rows' whole length, one after another.
template <class Left, class Right, class Emit>
void multiply(Range rows, Range columns, Range terms, Left left, Right right, Emit emit) {
  for_tiles<kTileRows>(rows, [&](Index row, auto r) {
    for_tiles<kTileVectors>(columns, [&](Index column, auto c) FASTSB_LAMBDA {
      multiply_tile<decltype(r)::value, decltype(c)::value>(row, column, terms, left, right, emit);
    });
  });
}

// Makes an `emit` for `multiply` of body(row, column, sum).
template <class Body>
auto for_each_sum(Body body) {
  return [body](Index row, Index column, const auto& sums) FASTSB_LAMBDA {
    constexpr int C = sizeof sums / sizeof(Vec);
    FASTSB_UNROLL
    for (int c = 0; c < C; ++c) body(row, column + c, sums[c]);
  };
}

}  // namespace fastsb::FASTSB_ISA
