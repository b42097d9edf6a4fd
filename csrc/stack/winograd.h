// The working memory of the Winograd convolutions (winograd.cpp), for any instruction set.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace fastsb {

struct WinogradScratch {
  // A task of the filters' gradient has this many channels of its two operands, and takes their
  // tiles this many columns at a time. The tiles are cut into at most kParts partial sums.
  static constexpr Index kBroadcast = 96, kAcross = 64, kColumns = 48, kParts = 8;

  Index shared, own;

  explicit WinogradScratch(Index width)
      : shared(round_up(std::max(16 * (width + 6) * width, kParts * kBroadcast * kAcross * 9), 16)),
        own(16 * std::max(64 * width + 16, kAcross * (kBroadcast + kColumns) + 16)) {}

  Index size(int threads) const { return shared + threads * own; }
};

}  // namespace fastsb
