// What differs between the layouts of grid.h, apart from Winograd's products: which lanes of a row
// hold values, the taps of a product, and the way between the caller's arrays and rows.
//
// for_vectors calls body(b, trim) for each vector of a span of a row; trim(v) zeroes the lanes of v
// that are padding. State and gradient rows always hold zeros there. `batch` may be less than the
// plan's, in the last chunk. An array "per image" is (batch, width): `spread` gives each of an
// image's pixels its value, and `pool` adds them up.
#pragma once

#include "simd/gemm.h"
#include "simd/transpose.h"
#include "stack/plan.h"

namespace fastsb::FASTSB_ISA {

struct Geometry {
  const StackPlan& plan;
  Index batch;
  explicit Geometry(const StackPlan& plan) : plan(plan), batch(plan.batch) {}
};

struct Dense : Geometry {
  using Geometry::Geometry;

  template <int Sign, class Body>
  static void with_taps(Body body) {
    body(OneTap{});
  }

  template <class Body>
  FASTSB_INLINE void for_vectors(Range span, Body body) const {
    const Index rows = batch;
    Index b = span.begin;
    for (const Index whole = std::min(span.end, rows) - kLanes; b <= whole; b += kLanes) {
      body(b, [](Vec v) FASTSB_LAMBDA { return v; });
    }
    for (; b < span.end; b += kLanes) {
      body(b, [&](Vec v) FASTSB_LAMBDA { return first_lanes(v, rows - b); });
    }
  }

  // The padding of a dense product is zero already.
  auto trim_product() const {
    return [](Index, Vec v) FASTSB_LAMBDA { return v; };
  }

  template <class Row>
  void read(const float* source, bool, Range units, Row row) const {
    to_unit_major(source, batch, plan.width, {0, plan.columns}, units, row);
  }
  template <class Row>
  void write(float* target, bool, Range units, Row row) const {
    to_row_major(target, batch, plan.width, {0, plan.columns}, units, row);
  }

  // A row is an image of one pixel, so the scale is always one.
  template <class Row>
  void spread(const float* per_image, float, Range units, Row row) const {
    read(per_image, false, units, row);
  }
  template <class Row>
  void pool(float* per_image, float, Range units, Row row) const {
    write(per_image, false, units, row);
  }
};

struct Padded : Geometry {
  using Geometry::Geometry;

  template <int Sign, class Body>
  void with_taps(Body body) const {
    const Index count = plan.taps.size();
    if (count == 9 && plan.square) return body(NineTaps<Sign>{plan.pitch});
    count == 3 ? body(ThreeTaps<Sign>{}) : body(Taps<Sign>{plan.taps.data(), count});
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

  // Calls body(offset in the array, offset in the row) for a unit's lines in a (B, M, H, W) array.
  template <class Body>
  void for_lines(Index unit, Body body) const {
    const Index lines = plan.lines, pixels = plan.pixels, pitch = plan.pitch;
    for (Index b = 0; b < batch; ++b) {
      const Index plane = (b * plan.width + unit) * lines * pixels, start = plan.line(b, 0);
      for (Index y = 0; y < lines; ++y) body(plane + y * pixels, start + y * pitch);
    }
  }

  // Does the same for each (W, M) line of a channels-last image.
  template <class Body>
  void for_channels_last_lines(Body body) const {
    for (Index b = 0; b < batch; ++b) {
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
      return for_channels_last_lines([&](Index from, Index to) {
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
      return for_channels_last_lines([&](Index to, Index from) {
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

  template <class Row>
  void spread(const float* per_image, float scale, Range units, Row row) const {
    for (Index u = units.begin; u < units.end; ++u) {
      std::fill_n(row(u), plan.columns, 0.0f);
      for (Index b = 0; b < batch; ++b) {
        for (Index y = 0; y < plan.lines; ++y) {
          std::fill_n(row(u) + plan.line(b, y), plan.pixels, scale * per_image[b * plan.width + u]);
        }
      }
    }
  }
  template <class Row>
  void pool(float* per_image, float scale, Range units, Row row) const {
    for (Index u = units.begin; u < units.end; ++u) {
      for (Index b = 0; b < batch; ++b) {
        const float* image = row(u) + plan.line(b, 0);
        Vec total{};
        for (Index i = 0; i < plan.area; i += kLanes) total += load(image + i, plan.area - i);
        per_image[b * plan.width + u] = scale * sum(total);
      }
    }
  }
};

struct Interleaved : Geometry {
  using Geometry::Geometry;

  template <class Body>
  FASTSB_INLINE void for_vectors(Range span, Body body) const {
    const Index left = batch % kRowGrain, whole = std::min(span.end, (batch - left) * plan.area);
    Index b = span.begin;
    for (; b < whole; b += kLanes) body(b, [](Vec v) FASTSB_LAMBDA { return v; });
    for (; b < span.end; b += kLanes) {
      body(b, [&](Vec v) FASTSB_LAMBDA { return first_lanes(v, left - b % kRowGrain); });
    }
  }

  // Calls move(offset in the array, images, the positions along its last axis, row of a position)
  // for each (images, positions) matrix that is to be transposed.
  template <class Row, class Move>
  void for_matrices(bool channels_last, Range units, Row row, Move move) const {
    const Index area = plan.area, width = plan.width;
    for (Index first = 0; first < plan.batch; first += kRowGrain) {
      const Index start = first * area * width, images = std::min(batch - first, kRowGrain);
      for (Index pixel = 0; channels_last && pixel < area; ++pixel) {
        const Index at = first * area + pixel * kRowGrain;
        move(start + pixel * width, images, units, [=](Index u) { return row(u) + at; });
      }
      for (Index u = units.begin; !channels_last && u < units.end; ++u) {
        move(start + u * area, images, Range{0, area},
             [group = row(u) + first * area](Index pixel) { return group + pixel * kRowGrain; });
      }
    }
  }

  template <class Row>
  void read(const float* source, bool channels_last, Range units, Row row) const {
    for_matrices(channels_last, units, row, [&](Index at, Index images, Range along, auto to) {
      to_unit_major(source + at, images, plan.area * plan.width, {0, kRowGrain}, along, to);
    });
  }
  template <class Row>
  void write(float* target, bool channels_last, Range units, Row row) const {
    for_matrices(channels_last, units, row, [&](Index at, Index images, Range along, auto from) {
      to_row_major(target + at, images, plan.area * plan.width, {0, kRowGrain}, along, from);
    });
  }

  // Returns the first pixel of a vector of images in a row.
  Index first_pixel(Index image) const {
    return (image - image % kRowGrain) * plan.area + image % kRowGrain;
  }

  template <class Row>
  void spread(const float* per_image, float scale, Range units, Row row) const {
    for (Index u = units.begin; u < units.end; ++u) {
      for (Index b = 0; b < round_up(plan.batch, kRowGrain); b += kLanes) {
        Vec v{};
        for (Index i = 0; i < kLanes && b + i < batch; ++i) {
          v[i] = scale * per_image[(b + i) * plan.width + u];
        }
        float* pixels = row(u) + first_pixel(b);
        for (Index i = 0, n = plan.area; i < n; ++i) store(pixels + i * kRowGrain, v);
      }
    }
  }
  template <class Row>
  void pool(float* per_image, float scale, Range units, Row row) const {
    for (Index u = units.begin; u < units.end; ++u) {
      for (Index b = 0; b < batch; b += kLanes) {
        const float* pixel = row(u) + first_pixel(b);
        Vec total{};
        for (Index y = 0; y < plan.lines; ++y) {
          Vec line{};
          for (Index x = 0; x < plan.pixels; ++x, pixel += kRowGrain) line += load(pixel);
          total += line;
        }
        for (Index i = 0; i < kLanes && b + i < batch; ++i) {
          per_image[(b + i) * plan.width + u] = scale * total[i];
        }
      }
    }
  }
};

// Two sums for each of several rows, which have a lane each.
struct RowSums {
  Vec first, second;
};

// For each row j below `count`, which is at most kLanes, calls body_of(j)(b, trim, first, second)
// over the whole row. That adds to two accumulators, whose lanes are then summed for all the rows
// at once. The spans of a long row are added with Kahan's compensation, so that the error does not
// grow with the batch.
template <class Geometry, class BodyOf>
FASTSB_INLINE RowSums sum_rows(const Geometry& geometry, Index count, BodyOf body_of) {
  constexpr Index kSpan = 32 * kLanes;
  const Index columns = geometry.plan.columns;
  Vec totals[2][kLanes];
  for (Index j = 0; j < count; ++j) {
    const auto body = body_of(j);
    Vec lost[2] = {};
    Index begin = 0;
    do {
      Vec part[2] = {};
      geometry.for_vectors({begin, std::min(begin + kSpan, columns)},
                           [&](Index b, auto trim)
                               FASTSB_LAMBDA { body(b, trim, part[0], part[1]); });
      if (__builtin_expect(begin == 0, 1)) {
        totals[0][j] = part[0], totals[1][j] = part[1];
        continue;
      }
      FASTSB_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Vec term = part[i] - lost[i], total = totals[i][j] + term;
        lost[i] = (total - totals[i][j]) - term, totals[i][j] = total;
      }
    } while ((begin += kSpan) < columns);
  }
  for (Index j = count; j < kLanes; ++j) totals[0][j] = totals[1][j] = Vec{};
  return {lane_sums(totals[0]), lane_sums(totals[1])};
}

}  // namespace fastsb::FASTSB_ISA
