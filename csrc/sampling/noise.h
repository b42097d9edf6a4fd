// Vectors of noise from the Philox stream of the masks.
#pragma once

#include <algorithm>

#include "sampling/philox.h"
#include "simd/math.h"

namespace fastsb::FASTSB_ISA {

// Uniforms lie in [2^-24, 1 - 2^-24], so logistic noise is smaller than this.
constexpr double kLogisticBound = 16.7;
// From here on, a sigmoid rounds to one in float32.
constexpr double kSigmoidIsOneFrom = 17;

#if defined(__aarch64__)
// NEON multiplies neighbouring lanes, so the words stay where they are.
using PhiloxWords = Words;

FASTSB_INLINE void multiply_words(Words x, std::uint32_t m, Words& high, Words& low) {
  const Words first = vreinterpretq_u32_u64(vmull_n_u32(vget_low_u32(x), m));
  const Words second = vreinterpretq_u32_u64(vmull_high_n_u32(x, m));
  low = vuzp1q_u32(first, second), high = vuzp2q_u32(first, second);
}
#else
using Pairs = std::uint64_t __attribute__((vector_size(4 * kLanes)));

// The even and the odd lanes of a vector of words, each in the low half of a 64-bit lane, which is
// where the multiplier reads them. The high halves hold anything, so a round needs no shuffle.
struct SpreadWords {
  Pairs even, odd;

  SpreadWords() = default;
  SpreadWords(Pairs even, Pairs odd) : even(even), odd(odd) {}
  explicit SpreadWords(Words x) : even((Pairs)x), odd((Pairs)x >> 32) {}
  explicit operator Words() const { return (Words)weave<1, 0>((Vec)even, (Vec)odd); }
  SpreadWords operator^(SpreadWords x) const { return {even ^ x.even, odd ^ x.odd}; }
  SpreadWords operator^(std::uint32_t key) const {
    return {even ^ (Pairs)(Words{} + key), odd ^ (Pairs)(Words{} + key)};
  }
};
using PhiloxWords = SpreadWords;

FASTSB_INLINE void multiply_words(SpreadWords x, std::uint32_t m, SpreadWords& high,
                                  SpreadWords& low) {
  const auto times_m = [m](Pairs v) FASTSB_LAMBDA {
#if defined(__AVX512F__)
    return (Pairs)_mm512_maskz_mul_epu32(0xff, (__m512i)v, _mm512_set1_epi64(m));
#elif defined(__AVX2__)
    return (Pairs)_mm256_mul_epu32((__m256i)v, _mm256_set1_epi64x(m));
#elif defined(__x86_64__)
    return (Pairs)_mm_mul_epu32((__m128i)v, _mm_set1_epi64x(m));
#else
    return (v & 0xffffffffu) * m;
#endif
  };
  low = {times_m(x.even), times_m(x.odd)}, high = {low.even >> 32, low.odd >> 32};
}
#endif

// The 4 * kLanes * Blocks uniforms from element 4 * index on: the top 23 bits of each word,
// centred. The rounds of a block wait for each other, so several blocks take their rounds in turn.
template <int Blocks = 1>
FASTSB_INLINE void uniform_block(std::uint64_t seed, Index sample, std::uint64_t index,
                                 float* out) {
  // Counters are dealt to the lanes so that transposing the quads puts the words in order.
  const Words lanes = (Words)lane_numbers(), offset = (lanes & 3) * (kLanes / 4) + (lanes >> 2);
  PhiloxWords x[4 * Blocks];
  FASTSB_UNROLL
  for (int b = 0; b < Blocks; ++b, index += kLanes) {
    const Words low = offset + static_cast<std::uint32_t>(index);
    const Words high = static_cast<std::uint32_t>(index >> 32) - (Words)(low < offset);
    x[4 * b] = PhiloxWords(low), x[4 * b + 1] = PhiloxWords(high);
    x[4 * b + 2] = PhiloxWords(Words{} + static_cast<std::uint32_t>(sample));
    x[4 * b + 3] = PhiloxWords(Words{});
  }
  philox(seed, x, multiply_words);
  FASTSB_UNROLL
  for (int b = 0; b < Blocks; ++b) {
    Vec u[4];
    FASTSB_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Vec top = __builtin_convertvector((Ints)(Words(x[4 * b + i]) >> 9), Vec);
      u[i] = fma(top, splat(0x1p-23f), splat(0x1p-24f));
    }
    transpose_quads(u);
    FASTSB_UNROLL
    for (int i = 0; i < 4; ++i) store(out + (4 * b + i) * kLanes, u[i]);
  }
}

// Writes `count` of those blocks.
__attribute__((noinline)) inline void uniform_blocks(std::uint64_t seed, Index sample,
                                                     std::uint64_t index, Index count, float* out) {
  for (Index b = 0; b < count;) {
    const auto write = [&](auto blocks) FASTSB_LAMBDA {
      uniform_block<decltype(blocks)::value>(seed, sample, index + b * kLanes,
                                             out + 4 * b * kLanes);
      b += blocks;
    };
    if (kRegisters == 32 && count - b >= 3 && count - b != 4) {
      write(std::integral_constant<int, 3>{});
    } else if (kRegisters == 32 && count - b >= 2) {
      write(std::integral_constant<int, 2>{});
    } else {
      write(std::integral_constant<int, 1>{});
    }
  }
}

// Calls body(i, u, left) for each vector u of the uniforms [first, first + n) of a sample, where
// i counts from 0 and left = n - i. Lanes past `left` hold other valid uniforms.
template <class Body>
FASTSB_INLINE void for_uniforms(std::uint64_t seed, Index sample, Index first, Index n, Body body) {
  constexpr Index kBatch = 512, kBlock = 4 * kLanes;
  alignas(64) float buffer[kBatch + kBlock];
  const Index skip = first % 4;
  for (Index begin = 0; begin < n; begin += kBatch) {
    const Index count = std::min(kBatch, n - begin);
    const Index blocks = ceil_div(skip + round_up(count, kLanes), kBlock);
    uniform_blocks(seed, sample, (first + begin) / 4, blocks, buffer);
    for (Index i = 0; i < count; i += kLanes) {
      body(begin + i, load(buffer + skip + i), n - begin - i);
    }
  }
}

// As for_uniforms, with each uniform turned into a standard normal by the inverse CDF. Short loops
// over a buffer let the processor overlap several vectors' chains of dependent operations.
// Meanwhile the same elements of `arrays`, which the body will use, are fetched from memory.
template <int N, class Body>
FASTSB_INLINE void for_normals(std::uint64_t seed, Index sample, Index first, Index n,
                               const float* const (&arrays)[N], Body body) {
  constexpr Index kBatch = 512;
  alignas(64) float x[kBatch], w[kBatch];
  for (Index begin = 0; begin < n; begin += kBatch) {
    const Index count = std::min(kBatch, n - begin);
    for_uniforms(seed, sample, first + begin, count, [&](Index i, Vec u, Index) FASTSB_LAMBDA {
      for (int a = 0; a < N; ++a) {
        __builtin_prefetch(arrays[a] + first + begin + i);
      }
      store(x + i, u + u - 1.0f), store(w + i, -log(4.0f * u * (1.0f - u)));
    });
    for (Index i = 0; i < count; i += kLanes) {
      store(x + i, normal_quantile(load(x + i), load(w + i)));
    }
    for_vectors(count,
                [&](Index i, Index left) FASTSB_LAMBDA { body(begin + i, load(x + i), left); });
  }
}

FASTSB_INLINE Vec logistic(Vec u) { return log(u / (1.0f - u)); }

// Fills out[0, n), padded to whole vectors, with logistic noise.
FASTSB_INLINE void fill_logistic(std::uint64_t seed, Index sample, Index first, Index n,
                                 float* out) {
  for_uniforms(seed, sample, first, n,
               [=](Index i, Vec u, Index) { store(out + i, u / (1.0f - u)); });
  for (Index i = 0; i < n; i += kLanes) store(out + i, log(load(out + i)));
}

FASTSB_INLINE Vec gumbel(Vec u) { return -log(-log(u)); }

// Returns a Concrete draw, or the Bernoulli draw that it relaxes. A NaN logit stays NaN.
FASTSB_INLINE Vec concrete(Vec logit, Vec u, float temperature, bool hard) {
  const Vec x = logit + logistic(u);
  if (hard) return x > 0.0f ? splat(1) : x <= 0.0f ? Vec{} : x;
  return sigmoid(x / temperature);
}

// Returns the derivative of the Concrete draw with respect to its logit.
FASTSB_INLINE Vec concrete_slope(Vec logit, Vec u, float temperature) {
  return sigmoid_slope((logit + logistic(u)) / temperature) / temperature;
}

}  // namespace fastsb::FASTSB_ISA
