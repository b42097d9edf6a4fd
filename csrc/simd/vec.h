// One vector type for AVX-512, AVX2, SSE2 and NEON, on the compiler's vector extensions.
// The build turns contraction off and fma() is explicit, so a value is rounded alike in every tile.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FASTSB_INLINE inline __attribute__((always_inline))
#define FASTSB_LAMBDA __attribute__((always_inline))
#define FASTSB_UNROLL _Pragma("GCC unroll 16")

namespace fastsb::FASTSB_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));
using LaneSequence = std::make_integer_sequence<int, kLanes>;

template <int... I>
FASTSB_INLINE Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
FASTSB_INLINE Ints lane_numbers() { return lane_numbers(LaneSequence{}); }

FASTSB_INLINE Vec splat(float x) { return x - Vec{}; }

// Unlike memcpy, an access through this type is known not to alter pointers and sizes.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
FASTSB_INLINE Vec load(const float* p) { return *reinterpret_cast<const Unaligned*>(p); }
FASTSB_INLINE void store(float* p, Vec v) { *reinterpret_cast<Unaligned*>(p) = v; }

// Loads the first n >= 0 lanes. The others are zero, and their memory is not touched.
FASTSB_INLINE Vec load(const float* p, Index n) {
  if (n >= kLanes) return load(p);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << n) - 1), p);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(p, (__m256i)(lane_numbers() < static_cast<int>(n)));
#else
  return Vec{n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
#endif
}

FASTSB_INLINE void store(float* p, Vec v, Index n) {
  if (n >= kLanes) return store(p, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p, static_cast<__mmask16>((1u << n) - 1), v);
#else
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < n) p[i] = v[i];
  }
#endif
}

// Calls body(i, left) for each vector of n values. All but the last have a constant `left`.
template <class Body>
FASTSB_INLINE void for_vectors(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

// Asks for n floats that the hardware would not foresee, such as a short run of each of many rows.
FASTSB_INLINE void prefetch(const float* p, Index n) {
  for (Index i = 0; i < n; i += 16) __builtin_prefetch(p + i);
}

// Returns v with `fill` in the lanes from n on.
FASTSB_INLINE Vec first_lanes(Vec v, Index n, float fill = 0) {
  return n >= kLanes ? v : (lane_numbers() < static_cast<int>(n) ? v : splat(fill));
}

// Returns a * b + c.
FASTSB_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

FASTSB_INLINE Vec abs(Vec v) { return (Vec)((Ints)v & 0x7fffffff); }

// Whether a comparison holds in some lane.
FASTSB_INLINE bool any(Ints holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)holds);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)holds);
#else
  return holds[0] | holds[1] | holds[2] | holds[3];
#endif
}

FASTSB_INLINE Vec sqrt(Vec v) {
  FASTSB_UNROLL
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, int... I>
FASTSB_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(I)...});
#endif
}

// Interleaves the low (Half = 0) or high halves of each group of four lanes.
template <int Half>
struct Zip {
  static constexpr int lane(int i) { return (i & ~3) + 2 * Half + (i & 3) / 2 + (i & 1) * kLanes; }
};
template <int Half>
FASTSB_INLINE Vec zip(Vec a, Vec b) {
  return shuffle<Zip<Half>>(a, b, LaneSequence{});
}

// Interleaves the even (Half = 0) or odd runs of Run lanes.
template <int Run, int Half>
struct Weave {
  static constexpr int lane(int i) { return (i & ~Run) + Half * Run + (i & Run ? kLanes : 0); }
};
template <int Run, int Half>
FASTSB_INLINE Vec weave(Vec a, Vec b) {
  return shuffle<Weave<Run, Half>>(a, b, LaneSequence{});
}

// Transposes each 4 x 4 block of four vectors.
FASTSB_INLINE void transpose_quads(Vec* v) {
  const Vec a = zip<0>(v[0], v[2]), b = zip<1>(v[0], v[2]);
  const Vec c = zip<0>(v[1], v[3]), d = zip<1>(v[1], v[3]);
  v[0] = zip<0>(a, c), v[1] = zip<1>(a, c), v[2] = zip<0>(b, d), v[3] = zip<1>(b, d);
}

// Transposes kLanes vectors.
template <int Run = 1>
FASTSB_INLINE void transpose(Vec* v) {
  if constexpr (Run == 1) {
    FASTSB_UNROLL
    for (int i = 0; i < kLanes; i += 4) transpose_quads(v + i);
    transpose<4>(v);
  } else if constexpr (Run < kLanes) {
    FASTSB_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Run) continue;
      const Vec a = v[i], b = v[i + Run];
      v[i] = weave<Run, 0>(a, b), v[i + Run] = weave<Run, 1>(a, b);
    }
    transpose<2 * Run>(v);
  }
}

// Returns the sum of the groups of four lanes.
FASTSB_INLINE Quad fold(Vec v) {
#if defined(__AVX512F__)
  const __m256 half = _mm512_extractf32x8_ps(v, 0) + _mm512_extractf32x8_ps(v, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif defined(__AVX2__)
  return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
#else
  return v;
#endif
}

FASTSB_INLINE float sum(Vec v) {
  const Quad q = fold(v);
  return (q[0] + q[2]) + (q[1] + q[3]);
}

// Returns the sums of four vectors.
FASTSB_INLINE Quad sums(Vec a, Vec b, Vec c, Vec d) {
  const Vec ac = zip<0>(a, c) + zip<1>(a, c), bd = zip<0>(b, d) + zip<1>(b, d);
  return fold(zip<0>(ac, bd) + zip<1>(ac, bd));
}

// Lane i of the result is the sum of v[i], in an order that is the same for every i.
template <int Count = kLanes>
FASTSB_INLINE Vec lane_sums(const Vec* v) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    const Vec a = lane_sums<Count / 2>(v), b = lane_sums<Count / 2>(v + Count / 2);
    return weave<Count / 2, 0>(a, b) + weave<Count / 2, 1>(a, b);
  }
}

}  // namespace fastsb::FASTSB_ISA
