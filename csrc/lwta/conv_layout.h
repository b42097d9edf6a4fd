// Where a convolution keeps a group of images. A group is as many images as a vector has lanes, and
// a plane is one channel of them, with a vector for each pixel. So no size of filter, image or
// layer leaves a lane empty, and competing and pooling never move a value between lanes.
#pragma once

#include <vector>

#include "lwta/competition.h"

namespace fastsb::FASTSB_ISA {

// Which pixel of a pooling window won, in each image. A window has at most 256.
typedef std::uint8_t Choices __attribute__((vector_size(kLanes), may_alias));

// Offsets and sizes count floats.
struct ConvLayout : ConvShape {
  using Offsets = std::vector<Index>;

  const Index groups = ceil_div(images, kLanes), blocks = filters / competitors;
  const Index depth = channels * filter[0].size * filter[1].size;
  const Index lines = filter[0].positions(height), columns = filter[1].positions(width);
  const Index pooled_lines = pool[0].positions(lines), pooled_columns = pool[1].positions(columns);
  const Index pixels = lines * columns, pooled_pixels = pooled_lines * pooled_columns;
  const Index window = pool[0].size * pool[1].size;
  const bool pools = window > 1 || pooled_pixels < pixels;
  const bool draws = competitors > 1 && !hard;

  // The input's planes include the zeros around the image.
  const Index padded_width = width + 2 * filter[1].padding;
  const Index input_pitch = pitch_of((height + 2 * filter[0].padding) * padded_width);
  const Index pitch = pitch_of(pixels), pooled_pitch = pitch_of(pooled_pixels);

  // A group's tape holds the filters' planes, the noise, and which pixel won each pooling window.
  const Index noise_per_block = draws ? noise_planes(competitors) : 0;
  const Index noise_start = filters * pitch;
  const Index choices_start = noise_start + blocks * noise_per_block * pitch;
  const Index group_tape = choices_start + pools * ceil_div(filters * pooled_pixels, 4) * kLanes;

  // Each thread's scratch has the input, its gradient, the output, a tape, and one block's planes.
  const Index input_size = channels * input_pitch, output_size = filters * pooled_pitch;
  const Index thread_scratch = 2 * input_size + output_size + group_tape + 3 * competitors * pitch;
  // Each group has its own sums of the weights' and the biases' gradients.
  const Index group_sums = filters * (depth + 1);

  explicit ConvLayout(const ConvShape& shape) : ConvShape(shape) {}

  // An odd number of vectors spreads the same pixel of many planes over the sets of the cache.
  static Index pitch_of(Index vectors) { return (vectors | 1) * kLanes; }

  // For each weight of a filter, the offset of the input that it reads from its window's corner.
  Offsets taps() const {
    return grid(channels, filter[0].size, filter[1].size, input_pitch,
                filter[0].dilation * padded_width, filter[1].dilation, false);
  }

  // For each pixel of the convolution, the corner of its window in the input.
  Offsets corners() const {
    return grid(1, lines, columns, 0, filter[0].stride * padded_width, filter[1].stride, false);
  }

  // These give the place of each value of one image, in the order of the caller's memory.
  Offsets input_places() const {
    const Index first = (filter[0].padding * padded_width + filter[1].padding) * kLanes;
    return grid(channels, height, width, input_pitch, padded_width, 1, channels_last, first);
  }
  Offsets noise_places() const {
    const Index planes = draws ? blocks : 0;
    return grid(planes, lines, columns, noise_per_block * pitch, columns, 1, channels_last);
  }
  Offsets output_places() const {
    return grid(filters, pooled_lines, pooled_columns, pooled_pitch, pooled_columns, 1,
                out_channels_last);
  }

  // The pixels of each pooling window. One that lies in the padding repeats the nearest one inside,
  // which changes neither the largest value nor the first pixel that has it.
  Offsets windows() const {
    const auto inside = [](const Sweep& sweep, Index position, Index tap, Index length) {
      return std::clamp<Index>(position * sweep.stride - sweep.padding + tap, 0, length - 1);
    };
    Offsets offsets;
    for (Index p = 0; pools && p < pooled_pixels; ++p) {
      for (Index t = 0; t < window; ++t) {
        const Index line = inside(pool[0], p / pooled_columns, t / pool[1].size, lines);
        const Index column = inside(pool[1], p % pooled_columns, t % pool[1].size, columns);
        offsets.push_back((line * columns + column) * kLanes);
      }
    }
    return offsets;
  }

 private:
  // The offsets of (planes, down, across) points, whose steps down and across count pixels.
  static Offsets grid(Index planes, Index down, Index across, Index plane_step, Index down_step,
                      Index across_step, bool planes_last, Index first = 0) {
    Offsets offsets(planes * down * across);
    for (Index c = 0; c < planes; ++c) {
      for (Index i = 0; i < down; ++i) {
        for (Index j = 0; j < across; ++j) {
          const Index pixel = i * across + j;
          offsets[planes_last ? pixel * planes + c : c * down * across + pixel] =
              first + c * plane_step + (i * down_step + j * across_step) * kLanes;
        }
      }
    }
    return offsets;
  }
};

}  // namespace fastsb::FASTSB_ISA
