// The vector types, and the few conversions that GCC's and Clang's vector extensions do not compile well.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX512F__) || defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace mixpass {

constexpr int LANES = VECTOR_LANES;
#if VECTOR_LANES == 16 || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Pair : uint32_t {};  // two bf16 values in the place of one float, the first in the low half

// Whether the build multiplies pairs as they are, which takes half the instructions and no upcast.
#ifdef PAIRED_MATMULS
constexpr bool MULTIPLIES_PAIRS = true;
#else
constexpr bool MULTIPLIES_PAIRS = false;
#endif

template <class V>
INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }  // unlike x + 0, x - 0 folds away

// Adds both products of each lane's pairs.
INLINE void multiply_add_pairs(Floats& sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += Floats(Words(a) & 0xffff0000) * Floats(Words(b) & 0xffff0000);
  sum += Floats(Words(a) << 16) * Floats(Words(b) << 16);
#endif
}

// On AVX2 a full tile takes every register. Left to choose the instruction, GCC reloads operands and spills sums.
INLINE void multiply_add(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__) && VECTOR_LANES == 8
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum += a * b;
#endif
}

template <class V>
INLINE V select(Ints mask, V yes, V no) {
  return V((mask & Ints(yes)) | (~mask & Ints(no)));
}

// Rounds to nearest even in a float of fewer bits, and returns those without a sign. Does not handle overflow.
template <int EXPONENT, int MANTISSA>
INLINE Words round_magnitude(Words magnitude) {
  constexpr uint32_t REBIAS = 128 - (1 << (EXPONENT - 1)), DROPPED = 23 - MANTISSA;
  // Adding this lines the last subnormal bit up with fp32's last, and the addition rounds.
  const Words aligner = Words{} + ((REBIAS + DROPPED + 1) << 23);
  const Words subnormal = Words(Floats(magnitude) + Floats(aligner)) - aligner;
  const Words half = ((magnitude >> DROPPED) & 1) + ((1 << (DROPPED - 1)) - 1);
  return select(magnitude < ((REBIAS + 1) << 23), subnormal, (magnitude - (REBIAS << 23) + half) >> DROPPED);
}

INLINE Shorts narrow(Words words) { return __builtin_convertvector(words, Shorts); }

#if defined(__AVX512F__)
INLINE Words zero_extend(Shorts shorts) { return Words(_mm512_cvtepu16_epi32(__m256i(shorts))); }
INLINE Floats from_half(Shorts halves) { return _mm512_cvtph_ps(__m256i(halves)); }
INLINE Shorts to_half(Floats floats) { return Shorts(_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
INLINE Words zero_extend(Shorts shorts) { return Words(_mm256_cvtepu16_epi32(__m128i(shorts))); }
INLINE Floats from_half(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }
INLINE Shorts to_half(Floats floats) { return Shorts(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__aarch64__) && VECTOR_LANES == 4
INLINE Words zero_extend(Shorts shorts) { return Words(vmovl_u16(uint16x4_t(shorts))); }
INLINE Floats from_half(Shorts halves) { return Floats(vcvt_f32_f16(float16x4_t(halves))); }
INLINE Shorts to_half(Floats floats) { return Shorts(vcvt_f16_f32(float32x4_t(floats))); }
#else
INLINE Words zero_extend(Shorts shorts) { return __builtin_convertvector(shorts, Words); }

INLINE Floats from_half(Shorts halves) {
  const Words bits = zero_extend(halves), exponent = bits & 0x7c00, rebiased = ((bits & 0x7fff) << 13) + (112 << 23);
  const Words finite = select(exponent == 0, Words(Floats(rebiased + (1 << 23)) - 0x1p-14f), rebiased);
  return Floats(select(exponent == 0x7c00, rebiased + (112 << 23), finite) | (bits & 0x8000) << 16);
}

INLINE Shorts to_half(Floats floats) {
  const Words magnitude = Words(floats) & 0x7fffffff;
  const Words non_finite = 0x7c00 | (Words(floats != floats) & 0x200);
  const Words rounded = select(magnitude < (143 << 23), round_magnitude<5, 10>(magnitude), non_finite);
  return narrow(rounded | (Words(floats) >> 16 & 0x8000));
}
#endif

INLINE Floats load_floats(const float* from) { return load<Floats>(from); }
INLINE Floats load_floats(const Pair* from) { return load<Floats>(from); }
INLINE Floats load_floats(const BFloat16* from) { return Floats(zero_extend(load<Shorts>(from)) << 16); }
INLINE Floats load_floats(const Float16* from) { return from_half(load<Shorts>(from)); }

INLINE void store_floats(float* to, Floats floats) { store(to, floats); }
INLINE void store_floats(Pair* to, Floats floats) { store(to, floats); }
INLINE void store_floats(Float16* to, Floats floats) { store(to, to_half(floats)); }
INLINE void store_floats(BFloat16* to, Floats floats) {
  const Words bits = Words(floats), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(to, narrow(select(floats == floats, rounded, Words{} + 0x7fc0)));
}

// Rounds two vectors to bf16, one after the other. Subnormals may become 0, as they do when pairs are multiplied.
INLINE void store_factors(BFloat16* to, Floats first, Floats second) {
#ifdef __AVX512BF16__
  store(to, _mm512_cvtne2ps_pbh(second, first));
#else
  store_floats(to, first), store_floats(to + LANES, second);
#endif
}

INLINE Floats pairs_of(const BFloat16* first, const BFloat16* second) {
  return Floats(zero_extend(load<Shorts>(first)) | zero_extend(load<Shorts>(second)) << 16);
}

INLINE Floats pairs_of(Floats first, Floats second) {
#ifdef __AVX512BF16__
  const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
  return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(second, first))));
#else
  BFloat16 both[2 * LANES];
  store_factors(both, first, second);
  return pairs_of(both, both + LANES);
#endif
}

// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// e^x for x <= 0, to fp32's precision. Keeps NaN, and gives 0 well before a subnormal, which is slow to multiply.
INLINE Floats exp_nonpositive(Floats x) {
  const Floats shifted = x * 1.44269504f + ROUNDER, power = shifted - ROUNDER;
  const Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts
  Floats series = splat(1.f / 5040);
  constexpr float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  UNROLL for (float term : TAYLOR) series = series * rest + term;
  return select(x < -70.f, Floats{}, series * Floats((Words(shifted) + 127) << 23));
}

INLINE void transpose(Quad (&rows)[4]) {
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad a = low(rows[0], rows[2]), b = low(rows[1], rows[3]);
  const Quad c = high(rows[0], rows[2]), d = high(rows[1], rows[3]);
  rows[0] = low(a, b), rows[1] = high(a, b), rows[2] = low(c, d), rows[3] = high(c, d);
}

#ifdef __AVX512F__
INLINE void transpose(Floats (&rows)[LANES]) {
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
  UNROLL for (int round = 0; round < 4; ++round) {  // each rotates an element's row and column number by one bit
    Floats zipped[LANES];
    UNROLL for (int i = 0; i < LANES; ++i) {
      zipped[i] = _mm512_permutex2var_ps(rows[i / 2], __m512i(i % 2 ? high : low), rows[i / 2 + 8]);
    }
    UNROLL for (int i = 0; i < LANES; ++i) rows[i] = zipped[i];
  }
}
using Square = Floats;  // a row of the largest block that is cheap to transpose
#else
using Square = Quad;
#endif

// Sums a vector's quads.
INLINE Quad fold(Floats floats) {
  Quad sum = {floats[0], floats[1], floats[2], floats[3]};
  UNROLL for (int i = 4; i < LANES; i += 4) sum += Quad{floats[i], floats[i + 1], floats[i + 2], floats[i + 3]};
  return sum;
}

// The sum of each vector.
template <int COUNT>
INLINE Quad totals(const Floats (&vectors)[COUNT]) {
  Quad quads[4] = {};
  UNROLL for (int i = 0; i < COUNT; ++i) quads[i] = fold(vectors[i]);
  transpose(quads);
  return (quads[0] + quads[1]) + (quads[2] + quads[3]);
}

}  // namespace mixpass
