// Moves between the caller's row-major (batch, units) arrays and the kernels' unit-major rows,
// which are padded with zeros to whole vectors.
#pragma once

#include "parallel.h"
#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {

// Calls block(rows, units), with constants for a whole block and for the commonest remainders.
template <class Block>
FASTSB_INLINE void with_block_size(Index rows, Index units, Block block) {
  if (rows >= kLanes && units >= kLanes) return block(kLanes, kLanes);
  if (rows >= kLanes && units == 4) return block(kLanes, 4);
  if (rows >= kLanes && units == 8) return block(kLanes, 8);
  block(rows, units);
}

// row(u)[b] = source(b)[u] for u in `units` and b in `columns`; zero where b >= batch. `columns`
// spans whole vectors.
template <class Source, class Row>
void gather_unit_major(Source source, Index batch, Range columns, Range units, Row row) {
  for (Index b = columns.begin; b < columns.end; b += kLanes) {
    for (Index u = units.begin; u < units.end; u += kLanes) {
      const Index rows = batch - b, n = units.end - u;
      const auto block = [&](Index rows, Index n) FASTSB_LAMBDA {
        Vec v[kLanes];
        FASTSB_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          v[i] = i < rows ? load(source(b + i) + u, n) : Vec{};
        }
        // In this order, most shuffles fall away when only the first vectors are stored.
        transpose<4>(v);
        FASTSB_UNROLL
        for (int i = 0; i < kLanes; i += 4) transpose_quads(v + i);
        FASTSB_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < n) store(row(u + i) + b, v[i]);
        }
      };
      with_block_size(rows, n, block);
    }
  }
}

// The same, for rows that lie `width` apart.
template <class Row>
void to_unit_major(const float* source, Index batch, Index width, Range columns, Range units,
                   Row row) {
  gather_unit_major([=](Index b) { return source + b * width; }, batch, columns, units, row);
}

// Does the inverse: target[b * width + u] = row(u)[b] where b < batch.
template <class Row>
void to_row_major(float* target, Index batch, Index width, Range columns, Range units, Row row) {
  for (Index b = columns.begin; b < std::min(columns.end, batch); b += kLanes) {
    for (Index u = units.begin; u < units.end; u += kLanes) {
      const Index rows = batch - b, n = units.end - u;
      const auto block = [&](Index rows, Index n) FASTSB_LAMBDA {
        Vec v[kLanes];
        FASTSB_UNROLL
        for (int i = 0; i < kLanes; ++i) v[i] = i < n ? load(row(u + i) + b) : Vec{};
        transpose(v);
        FASTSB_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < rows) store(target + (b + i) * width + u, v[i], n);
        }
      };
      with_block_size(rows, n, block);
    }
  }
}

}  // namespace fastsb::FASTSB_ISA
