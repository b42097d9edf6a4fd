// The factors of torch's dropout on a CPU, from a copy of its generator's state. torch steps its
// Mersenne Twister a word at a time. These loops take a whole state at once, and vectorise.
#include <algorithm>
#include <cmath>

#include "entry_points.h"

namespace fastsb::FASTSB_ISA {
namespace {

using Word = std::uint32_t;
constexpr Index kWords = Twister::kWords, kShift = 397;

inline Word twisted(Word word, Word next) {
  const Word joined = (word & 0x80000000u) | (next & 0x7fffffffu);
  return (joined >> 1) ^ (-(next & 1) & 0x9908b0dfu);
}

void advance(Word* s) {
  constexpr Index kTail = kWords - kShift;
  for (Index i = 0; i < kTail; ++i) s[i] = s[i + kShift] ^ twisted(s[i], s[i + 1]);
  for (Index i = kTail; i < kWords - 1; ++i) s[i] = s[i - kTail] ^ twisted(s[i], s[i + 1]);
  s[kWords - 1] = s[kShift - 1] ^ twisted(s[kWords - 1], s[0]);
}

inline Word tempered(Word y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680u;
  y ^= (y << 15) & 0xefc60000u;
  return y ^ (y >> 18);
}

void fill(Twister& twister, Word* out, Index n) {
  while (n > 0) {
    if (twister.used == kWords) advance(twister.words), twister.used = 0;
    const Index count = std::min(n, kWords - twister.used);
    const Word* words = twister.words + twister.used;
    for (Index i = 0; i < count; ++i) out[i] = tempered(words[i]);
    twister.used += count, out += count, n -= count;
  }
}

}  // namespace

// A unit is kept if the last 53 bits of two words, as a fraction, are below the keep rate.
void dropout_factors(Twister& twister, double keep_rate, Index n, float* out) {
  constexpr Index kChunk = 2048;
  const auto limit = static_cast<std::uint64_t>(std::ceil(std::ldexp(keep_rate, 53)));
  const Word high_limit = limit >> 32, low_limit = static_cast<Word>(limit);
  const float factor = 1.0f / static_cast<float>(keep_rate);
  Word words[2 * kChunk];
  for (Index start = 0; start < n; start += kChunk) {
    const Index count = std::min(kChunk, n - start);
    fill(twister, words, 2 * count);
    for (Index i = 0; i < count; ++i) {
      const Word high = words[2 * i] & 0x1fffff, low = words[2 * i + 1];
      out[start + i] = high < high_limit + (low < low_limit) ? factor : 0.0f;
    }
  }
}

}  // namespace fastsb::FASTSB_ISA
