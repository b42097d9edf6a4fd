// The layout of one unit's row.
//
// Dense: [batch | zeros]. Convolutional: [guard | images | guard], where each line of pixels and
// each image is followed by kernel / 2 zeros or lines of zeros. Those pad both of their neighbours,
// so every tap of a filter is one fixed offset and a convolution is a matrix product.
#pragma once

#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace fastsb {

// Rows are padded to the widest vector, so a tape does not depend on the instruction set.
constexpr Index kRowGrain = 16;

struct Grid {
  Index batch, lines, pixels;  // an image is (lines, pixels); a dense row is (1, 1)
  bool images;
  Index pitch, area;      // from one line to the next, and from one image to the next
  Range body;             // the columns that products cover
  Index columns, stride;  // a whole row, and the distance between rows
  std::vector<Index> taps;
  std::vector<std::int32_t> valid;  // for images: all ones at a pixel, zero at padding

  // `kernel` is odd, or zero for a dense stack.
  Grid(Index batch, Index lines, Index pixels, Index kernel)
      : batch(batch), lines(lines), pixels(pixels), images(kernel > 0) {
    const Index pad = kernel / 2;
    pitch = pixels + pad, area = (lines + pad) * pitch;
    const Index guard = images ? round_up(pad * pitch + pad + 1, kRowGrain) : 0;
    body = {guard, guard + round_up(batch * area, kRowGrain)};
    columns = body.end + guard;
    // An odd number of cache lines between rows spreads a column over all the cache's sets.
    stride = columns | kRowGrain;
    for (Index y = -pad; y <= pad; ++y) {
      for (Index x = -pad; x <= pad; ++x) taps.push_back(y * pitch + x);
    }
    if (!images) return;
    valid.resize(columns);
    for (Index b = 0; b < batch; ++b) {
      for (Index y = 0; y < lines; ++y) std::fill_n(valid.begin() + line(b, y), pixels, -1);
    }
  }

  Index values() const { return batch * lines * pixels; }
  Index line(Index image, Index y) const { return body.begin + image * area + y * pitch; }
};

}  // namespace fastsb
