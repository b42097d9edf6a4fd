// Prints one core's float32 FMA rate in GFLOP/s: independent chains in registers. It is the best
// run in several seconds, as a shared machine can stay at half its speed for more than one.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "simd/vec.h"

using namespace fastsb::FASTSB_ISA;

int main() {
  constexpr int kChains = 12, kRounds = 5'000'000;
  volatile float factor = 0.5f, sink = 0;
  double best = 0;
  for (int run = 0; run < 500; ++run) {
    const Vec x = splat(factor);
    Vec acc[kChains];
    for (int i = 0; i < kChains; ++i) acc[i] = splat(factor + i);
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
      FASTSB_UNROLL
      for (int i = 0; i < kChains; ++i) acc[i] = fma(acc[i], x, x);
    }
    FASTSB_UNROLL
    for (int i = 0; i < kChains; ++i) sink = sink + sum(acc[i]);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2e-9 * kLanes * kChains * kRounds / seconds.count());
  }
  std::printf("%.1f\n", best);
}
