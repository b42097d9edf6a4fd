// Moves between the caller's row-major (batch, units) arrays and the kernels' unit-major rows,
// which are padded with zeros to whole vectors.
#pragma once

#include "parallel.h"
#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {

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
        transpose(v);
        FASTSB_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < n) store(row(u + i) + b, v[i]);
        }
      };
      rows >= kLanes&& n >= kLanes ? block(kLanes, kLanes) : block(rows, n);
    }
  }
}

// The same, for rows that lie `width` apart.
template <class Row>
void to_unit_major(const float* source, Index batch, Index width, Range columns, Range units,
                   Row row) {
  gather_unit_major([=](Index b) { return source + b * width; }, batch, columns, units, row);
}

// The inverse: target[b * width + u] = row(u)[b] where b < batch.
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
      rows >= kLanes&& n >= kLanes ? block(kLanes, kLanes) : block(rows, n);
    }
  }
}

}  // namespace fastsb::FASTSB_ISA
