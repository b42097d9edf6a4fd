// All that differs between the dense and the convolutional stack: which lanes of a row hold values,
// the taps of a product, and the way between the caller's arrays and rows (see grid.h).
//
// for_vectors calls body(b, trim) for each vector of a span of a row; trim(v) zeroes the lanes of v
// that are padding. State and gradient rows always hold zeros there.
#pragma once

#include "simd/gemm.h"
#include "simd/transpose.h"
#include "stack/plan.h"

namespace fastsb::FASTSB_ISA {

// Evenly spaced rows, numbered from `first`.
struct Rows {
  float* start;
  Index stride, first = 0;
  FASTSB_INLINE float* operator()(Index i) const { return start + (i - first) * stride; }
};

struct Dense {
  const StackPlan& plan;

  template <int Sign, class Body>
  static void with_taps(Body body) {
    body(OneTap{});
  }

  template <class Body>
  FASTSB_INLINE void for_vectors(Range span, Body body) const {
    const Index batch = plan.batch;
    if (span.size() == kLanes && batch < span.end) {  // a small batch, whose loops would cost most
      return body(span.begin,
                  [&](Vec v) FASTSB_LAMBDA { return first_lanes(v, batch - span.begin); });
    }
    Index b = span.begin;
    for (const Index whole = std::min(span.end, batch) - kLanes; b <= whole; b += kLanes) {
      body(b, [](Vec v) FASTSB_LAMBDA { return v; });
    }
    for (; b < span.end; b += kLanes) {
      body(b, [&](Vec v) FASTSB_LAMBDA { return first_lanes(v, batch - b); });
    }
  }

  // The padding of a dense product is zero already.
  auto trim_product() const {
    return [](Index, Vec v) FASTSB_LAMBDA { return v; };
  }

  // A (columns, units) part of an array. Threads share arrays along `extent`.
  struct Part {
    Range columns, units;
  };
  Index extent() const { return plan.columns; }
  Part along_extent(Range range) const { return {range, {0, plan.width}}; }
  Part of_units(Range units) const { return {{0, plan.columns}, units}; }

  template <class Row>
  void read(const float* source, bool, Part part, Row row) const {
    to_unit_major(source, plan.batch, plan.width, part.columns, part.units, row);
  }
  template <class Row>
  void write(float* target, bool, Part part, Row row) const {
    to_row_major(target, plan.batch, plan.width, part.columns, part.units, row);
  }

  template <class Row>
  void read_masks(const float* masks, Range units, Row row) const {
    read(masks, false, of_units(units), row);
  }
  template <class Row>
  void write_mask_grads(float* grads, Range units, Row row) const {
    write(grads, false, of_units(units), row);
  }
};

struct Images {
  const StackPlan& plan;

  template <int Sign, class Body>
  void with_taps(Body body) const {
    const Index count = plan.taps.size();
    count == 9 ? body(NineTaps<Sign>{plan.pitch}) : body(Taps<Sign>{plan.taps.data(), count});
  }

  auto trim_product() const {
    return [valid = plan.valid.data()](Index b, Vec v) FASTSB_LAMBDA {
      Ints keep;
      std::memcpy(&keep, valid + b, sizeof keep);
      return (Vec)((Ints)v & keep);
    };
  }

  template <class Body>
  FASTSB_INLINE void for_vectors(Range span, Body body) const {
    const auto trim = trim_product();
    for (Index b = span.begin; b < span.end; b += kLanes) {
      body(b, [&](Vec v) FASTSB_LAMBDA { return trim(b, v); });
    }
  }

  using Part = Range;  // of units
  Index extent() const { return round_up(plan.width, kRowGrain); }
  Part along_extent(Range range) const { return {range.begin, std::min(range.end, plan.width)}; }
  Part of_units(Range units) const { return units; }

  // Calls body(offset in the array, offset in the row) for a unit's lines in a (B, M, H, W) array.
  template <class Body>
  void for_lines(Index unit, Body body) const {
    const Index lines = plan.lines, pixels = plan.pixels, pitch = plan.pitch;
    for (Index b = 0; b < plan.batch; ++b) {
      const Index plane = (b * plan.width + unit) * lines * pixels, start = plan.line(b, 0);
      for (Index y = 0; y < lines; ++y) body(plane + y * pixels, start + y * pitch);
    }
  }

  // Calls body(offset in the array, offset in the rows) for each (W, M) line of a channels-last
  // one.
  template <class Body>
  void for_interleaved_lines(Body body) const {
    for (Index b = 0; b < plan.batch; ++b) {
      for (Index y = 0; y < plan.lines; ++y) {
        body((b * plan.lines + y) * plan.pixels * plan.width, plan.line(b, y));
      }
    }
  }

  // Lines are written in order as whole vectors: the zeros past one line's end fall on padding, or
  // on a line that is written later.
  template <class Row>
  void read(const float* source, bool channels_last, Range units, Row row) const {
    const Index pixels = plan.pixels;
    if (channels_last) {
      for (Index u = units.begin; u < units.end; ++u) std::fill_n(row(u), plan.columns, 0.0f);
      return for_interleaved_lines([&](Index from, Index to) {
        to_unit_major(source + from, pixels, plan.width, {0, pixels}, units,
                      [&](Index u) { return row(u) + to; });
      });
    }
    for (Index u = units.begin; u < units.end; ++u) {
      float* target = std::fill_n(row(u), plan.columns, 0.0f) - plan.columns;
      for_lines(u, [=](Index from, Index to) {
        for (Index x = 0; x < pixels; x += kLanes) {
          store(target + to + x, load(source + from + x, pixels - x));
        }
      });
    }
  }

  template <class Row>
  void write(float* target, bool channels_last, Range units, Row row) const {
    const Index pixels = plan.pixels;
    if (channels_last) {
      return for_interleaved_lines([&](Index to, Index from) {
        to_row_major(target + to, pixels, plan.width, {0, pixels}, units,
                     [&](Index u) { return row(u) + from; });
      });
    }
    for (Index u = units.begin; u < units.end; ++u) {
      for_lines(u, [=, source = row(u)](Index to, Index from) {
        for (Index x = 0; x < pixels; x += kLanes) {
          store(target + to + x, load(source + from + x), pixels - x);
        }
      });
    }
  }

  // A mask for each image and channel covers all the image's pixels.
  template <class Row>
  void read_masks(const float* masks, Range units, Row row) const {
    for (Index u = units.begin; u < units.end; ++u) {
      std::fill_n(row(u), plan.columns, 0.0f);
      for (Index b = 0; b < plan.batch; ++b) {
        std::fill_n(row(u) + plan.line(b, 0), plan.area, masks[b * plan.width + u]);
      }
    }
  }
  template <class Row>
  void write_mask_grads(float* grads, Range units, Row row) const {
    for (Index u = units.begin; u < units.end; ++u) {
      for (Index b = 0; b < plan.batch; ++b) {
        const float* image = row(u) + plan.line(b, 0);
        Vec total{};
        for (Index i = 0; i < plan.area; i += kLanes) total += load(image + i, plan.area - i);
        grads[b * plan.width + u] = sum(total);
      }
    }
  }
};

struct TwoSums {
  double first = 0, second = 0;
};

// Calls body(b, trim, first, second), which adds to two accumulators, over a whole row. They are
// emptied into doubles at intervals, so the error does not grow with the batch.
template <class Geometry, class Body>
FASTSB_INLINE TwoSums sum_vectors(const Geometry& geometry, Body body) {
  constexpr Index kSpan = 32 * kLanes;
  const Index columns = geometry.plan.columns;
  const auto add = [&](Range span) FASTSB_LAMBDA {
    Vec first{}, second{};
    geometry.for_vectors(span,
                         [&](Index b, auto trim) FASTSB_LAMBDA { body(b, trim, first, second); });
    const Quad both = sums(first, second, first, second);
    return TwoSums{both[0], both[1]};
  };
  if (columns <= kSpan) return add({0, columns});
  TwoSums total;
  for (Index begin = 0; begin < columns; begin += kSpan) {
    const TwoSums part = add({begin, std::min(begin + kSpan, columns)});
    total.first += part.first, total.second += part.second;
  }
  return total;
}

// Rows to take through one element-wise pass before the next: enough that their reductions overlap,
// and few enough that they stay in cache.
constexpr Index kMostRowsAtOnce = 12;
inline Index rows_at_once(const StackPlan& plan) {
  return std::clamp<Index>(4096 / plan.stride, 1, kMostRowsAtOnce);
}

}  // namespace fastsb::FASTSB_ISA
