// Philox 4x32-10 (Salmon et al. 2011). The key is the seed and the counter is
// (index low, index high, sample, stream). Stream 0 holds the uniforms of the masks, four to an
// index; the sticks use the others.
#pragma once

#include <cstdint>

namespace fastsb {

// Word is one 32-bit word or a vector of them; multiply(x, m, high, low) gives their product.
// `words` holds four for each counter.
template <class Word, int Count, class Multiply>
inline __attribute__((always_inline)) void philox(std::uint64_t seed, Word (&words)[Count],
                                                  Multiply multiply) {
  auto key0 = static_cast<std::uint32_t>(seed), key1 = static_cast<std::uint32_t>(seed >> 32);
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
    _Pragma("GCC unroll 4") for (int i = 0; i < Count; i += 4) {
      Word *x = words + i, high0, low0, high1, low1;
      multiply(x[0], 0xD2511F53u, high0, low0);
      multiply(x[2], 0xCD9E8D57u, high1, low1);
      x[0] = x[1] ^ key0 ^ high1, x[1] = low1, x[2] = x[3] ^ key1 ^ high0, x[3] = low0;
    }
  }
}

}  // namespace fastsb
