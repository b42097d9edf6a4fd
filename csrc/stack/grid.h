// The layout of one unit's row.
//
// Dense: [batch | zeros].
// Padded images: [guard | images | guard], where each line of pixels and each image is followed by
// kernel / 2 zeros or lines of zeros. Those pad both of their neighbours, so every tap of a filter
// is one fixed offset and a convolution is a matrix product.
// Interleaved images: (groups, pixels, 16), with the 16 images of a group side by side at each
// pixel. Winograd's transforms are then sums of whole vectors.
#pragma once

#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace fastsb {

// Rows are padded to the widest vector, so a tape does not depend on the instruction set.
constexpr Index kRowGrain = 16;

enum class Layout { kDense, kPadded, kInterleaved };

struct Grid {
  Index batch, lines, pixels;  // An image is (lines, pixels), and a dense row is (1, 1).
  Layout layout;
  bool square;            // This tells whether the filters are square.
  Index pitch, area;      // These are the distances between lines and between images.
  Range body;             // The products cover these columns.
  Index columns, stride;  // These are the length of a whole row, and the distance between rows.
  std::vector<Index> taps;
  // For padded images, this has all bits set at a pixel and none at padding.
  std::vector<std::int32_t> valid;

  // `kernel` is odd, or zero for a dense stack. A filter is square, or if `one_line` 1 x kernel.
  Grid(Index batch, Index lines, Index pixels, Index kernel, Index width, bool one_line = false)
      : batch(batch), lines(lines), pixels(pixels), layout(choose(kernel, width, one_line)) {
    const Index reach = kernel / 2, pad = layout == Layout::kPadded ? reach : 0;
    const Index reach_lines = one_line ? 0 : reach, pad_lines = one_line ? 0 : pad;
    square = !one_line, pitch = pixels + pad, area = (lines + pad_lines) * pitch;
    if (layout == Layout::kPadded) {
      const Index guard = round_up(pad_lines * pitch + pad + 1, kRowGrain);
      body = {guard, guard + round_up(batch * area, kRowGrain)};
    } else {
      body = {0, round_up(batch, kRowGrain) * area};
    }
    columns = body.end + body.begin;
    // An odd number of cache lines between rows spreads a column over all the cache's sets.
    stride = columns | kRowGrain;
    for (Index y = -reach_lines; y <= reach_lines; ++y) {
      for (Index x = -reach; x <= reach; ++x) taps.push_back(y * pitch + x);
    }
    if (layout != Layout::kPadded) return;
    valid.resize(columns);
    for (Index b = 0; b < batch; ++b) {
      for (Index y = 0; y < lines; ++y) std::fill_n(valid.begin() + line(b, y), pixels, -1);
    }
  }

  Index values() const { return batch * lines * pixels; }
  Index line(Index image, Index y) const { return body.begin + image * area + y * pitch; }

 private:
  // Winograd's 2.25 times fewer products must outweigh its transforms and the empty lanes.
  Layout choose(Index kernel, Index width, bool one_line) const {
    if (kernel == 0) return Layout::kDense;
    if (one_line) return Layout::kPadded;
    const bool full = 10 * round_up(batch, kRowGrain) <= 17 * batch;
    const bool worth = kernel == 3 && width >= 16 && std::min(lines, pixels) >= 2 && full;
    return worth ? Layout::kInterleaved : Layout::kPadded;
  }
};

}  // namespace fastsb
