// Vectors of small integers: upcasting them, and multiplying them four or two to a lane.
#pragma once

#include "simd.h"

namespace mixpass {

// Whether the build multiplies bytes as they are, which is several times as fast as multiplying floats.
#ifdef INTEGER_MATMULS
constexpr bool MULTIPLIES_INTEGERS = true;
#else
constexpr bool MULTIPLIES_INTEGERS = false;
#endif

typedef int16_t HalfInts __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfWords __attribute__((vector_size(4 * LANES)));

INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }

// `load_signed` and `load_unsigned` upcast LANES bytes, and `load_half_ints` twice as many signed ones.
// `look_up` replaces each byte, which must be below 16, with that entry of a table.
// `multiply_bytes` gives the sum of each two neighbouring products of unsigned and signed bytes.
// `multiply_shorts` does the same for signed 16-bit numbers.
// `load_quads` takes 16 bytes from each of LANES / 4 places.
// `zip_low` and `zip_high` interleave the words in the low or the high halves of each quad.
#if defined(__AVX512F__)
INLINE Ints load_signed(const char* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE Ints load_unsigned(const char* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
INLINE HalfInts load_half_ints(const char* from) { return HalfInts(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
INLINE Words look_up(const uint8_t* table, Words bytes) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(bytes)));
}
INLINE HalfWords multiply_bytes(Words a, Words b) { return HalfWords(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
INLINE Ints multiply_shorts(Words a, Words b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
INLINE Words load_quads(const char* from, int64_t stride) {
  __m512i quads = _mm512_castsi128_si512(load<__m128i>(from));
  quads = _mm512_inserti32x4(quads, load<__m128i>(from + stride), 1);
  quads = _mm512_inserti32x4(quads, load<__m128i>(from + 2 * stride), 2);
  return Words(_mm512_inserti32x4(quads, load<__m128i>(from + 3 * stride), 3));
}
INLINE Words zip_low(Words a, Words b) { return Words(_mm512_unpacklo_epi32(__m512i(a), __m512i(b))); }
INLINE Words zip_high(Words a, Words b) { return Words(_mm512_unpackhi_epi32(__m512i(a), __m512i(b))); }
#elif defined(__AVX2__) && VECTOR_LANES == 8
INLINE Ints load_signed(const char* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
INLINE Ints load_unsigned(const char* from) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
INLINE HalfInts load_half_ints(const char* from) { return HalfInts(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
INLINE Words look_up(const uint8_t* table, Words bytes) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}
INLINE HalfWords multiply_bytes(Words a, Words b) { return HalfWords(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
INLINE Ints multiply_shorts(Words a, Words b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE Words load_quads(const char* from, int64_t stride) {
  return Words(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}
INLINE Words zip_low(Words a, Words b) { return Words(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
INLINE Words zip_high(Words a, Words b) { return Words(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }
#else
// A vector whose element `i` is `element(i)`.
template <class V, class Element>
INLINE V vector_of(Element element) {
  V vector = {};
  for (unsigned i = 0; i < sizeof vector / sizeof vector[0]; ++i) vector[i] = element(i);
  return vector;
}

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

INLINE Ints load_signed(const char* from) {
  return vector_of<Ints>([&](int i) { return int8_t(from[i]); });
}
INLINE Ints load_unsigned(const char* from) { return load_signed(from) & 255; }
INLINE HalfInts load_half_ints(const char* from) {
  return vector_of<HalfInts>([&](int i) { return int8_t(from[i]); });
}
INLINE Words look_up(const uint8_t* table, Words bytes) {
  return Words(vector_of<Bytes>([&](int i) { return table[Bytes(bytes)[i]]; }));
}
INLINE HalfWords multiply_bytes(Words a, Words b) {
  const HalfInts low = HalfInts(HalfWords(b) << 8) >> 8, high = HalfInts(b) >> 8;
  return (HalfWords(a) & 255) * HalfWords(low) + (HalfWords(a) >> 8) * HalfWords(high);
}
INLINE Ints multiply_shorts(Words a, Words b) {
  return (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}
INLINE Words load_quads(const char* from, int64_t stride) {
  return vector_of<Words>([&](int i) { return load<uint32_t>(from + i / 4 * stride + i % 4 * 4); });
}
INLINE Words zip_low(Words a, Words b) {
  return vector_of<Words>([&](int i) { return (i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2]; });
}
INLINE Words zip_high(Words a, Words b) {
  return vector_of<Words>([&](int i) { return (i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2 + 2]; });
}
#endif

// Lane `i` of `words[j]` is word `j` of the 16 bytes at `from + i * stride`.
INLINE void load_across(const char* from, int64_t stride, Words (&words)[4]) {
  Words rows[4];
  UNROLL for (int i = 0; i < 4; ++i) rows[i] = load_quads(from + i * stride, 4 * stride);
  const Words a = zip_low(rows[0], rows[2]), b = zip_low(rows[1], rows[3]);
  const Words c = zip_high(rows[0], rows[2]), d = zip_high(rows[1], rows[3]);
  words[0] = zip_low(a, b), words[1] = zip_high(a, b), words[2] = zip_low(c, d), words[3] = zip_high(c, d);
}

// In each lane, a sum of products of four unsigned and four signed bytes. Without VNNI a lane holds two sums of 16
// bits, which may wrap around on the way, but must each fit at the end.
#ifdef __AVX512VNNI__
using ByteSums = Ints;
#else
using ByteSums = HalfWords;
#endif

INLINE Ints total_of(Ints sums) { return sums; }
INLINE Ints total_of(HalfWords sums) { return multiply_shorts(Words(sums), Words{} + 0x10001); }

// Left to itself, GCC does all of a tile's multiplications first and spills them.
INLINE void multiply_add_bytes(ByteSums& sums, Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX512VNNI__)
  sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
#else
  sums += multiply_bytes(unsigned_bytes, signed_bytes);
#endif
#ifdef __AVX2__
  asm volatile("" : "+v"(sums));
#endif
}

INLINE void multiply_add_shorts(Ints& sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#else
  sums += multiply_shorts(a, b);
#endif
#ifdef __AVX2__
  asm volatile("" : "+v"(sums));
#endif
}

INLINE bool any(Ints mask) {
  int32_t found = 0;
  UNROLL for (int lane = 0; lane < LANES; ++lane) found |= mask[lane];
  return found;
}

}  // namespace mixpass
