// Who wins a hard competition.
#pragma once

#include "simd/vec.h"

namespace fastsb::FASTSB_ISA {

// Returns whether b beats the best so far. As in torch.argmax, the first NaN wins.
FASTSB_INLINE Ints beats(Vec b, Vec best) { return ~(b <= best) & (best == best); }

struct Swap {
  static constexpr int lane(int i) { return i ^ 1; }
};

// Returns the lanes that win against their neighbours.
FASTSB_INLINE Ints wins_pair(Vec v) {
  const Vec rival = shuffle<Swap>(v, v, LaneSequence{});
  const Ints second = (lane_numbers() & 1) == 1;
  return (second & beats(v, rival)) | ~(second | beats(rival, v));
}

}  // namespace fastsb::FASTSB_ISA
