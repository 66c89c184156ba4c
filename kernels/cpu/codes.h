// The traits of each kind of code, as `weights.py` lists them, and access to a packed matrix.
#pragma once

#include "integers.h"
#include "tiles.h"

namespace mixpass {

constexpr int GROUP_VECTORS = GROUP / LANES;

// Each kind has BITS, and `decode`, which gives a GROUP of codes' values in units of UNIT.
//
// The values of an integer kind are whole numbers, which BIAS makes unsigned. `even_codes` and `odd_codes` give those
// of a word, each in twice its bits, and `multiply_add` multiplies them by as many signed numbers.

// A 4-bit kind is a table of 16 values.
template <class Table>
struct Nibbles : Table {
  static constexpr int BITS = 4;
  using Sums = ByteSums;

  static INLINE Words even_codes(Words words) { return Table::biased(words & 0x0f0f0f0f); }
  static INLINE Words odd_codes(Words words) { return even_codes(words >> 4); }
  static INLINE void multiply_add(Sums& sums, Words codes, Words inputs) { multiply_add_bytes(sums, codes, inputs); }

  static INLINE void decode(const char* codes, Floats (&values)[GROUP_VECTORS]) {
    Words lanes;
    UNROLL for (int i = 0; i < LANES; ++i) lanes[i] = i;
    UNROLL for (int i = 0; i < GROUP_VECTORS; ++i) {
      const char* word = codes + i * LANES / 8 * 4;
      Words spread = Words{} + load<uint32_t>(word);
      if constexpr (LANES > 8) spread = select(lanes < 8, spread, Words{} + load<uint32_t>(word + 4));
      const Words nibbles = spread >> (lanes + i * LANES) % 8 * 4 & 15;
      values[i] = to_floats(Ints(Table::biased(nibbles) & 255) - Table::BIAS);
    }
  }
};

struct Int4Table {
  static constexpr int BIAS = 8;
  static constexpr float UNIT = 1;
  static INLINE Words biased(Words codes) { return codes; }
};

struct E2m1Table {
  static constexpr int BIAS = 12;
  static constexpr float UNIT = 0.5f;
  static constexpr uint8_t VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static INLINE Words biased(Words codes) { return look_up(VALUES, codes); }
};

template <bool BIASED>
struct Int8 {
  static constexpr int BITS = 8, BIAS = 128;
  static constexpr float UNIT = 1;
  using Sums = Ints;

  static INLINE Words biased(Words words) { return BIASED ? words : words ^ 0x80808080; }
  static INLINE Words even_codes(Words words) { return biased(words) & 0x00ff00ff; }
  static INLINE Words odd_codes(Words words) { return Words(HalfWords(biased(words)) >> 8); }
  static INLINE void multiply_add(Sums& sums, Words codes, Words inputs) { multiply_add_shorts(sums, codes, inputs); }

  static INLINE void decode(const char* codes, Floats (&values)[GROUP_VECTORS]) {
    UNROLL for (int i = 0; i < GROUP_VECTORS; ++i) {
      values[i] = to_floats(BIASED ? load_unsigned(codes + i * LANES) - 128 : load_signed(codes + i * LANES));
    }
  }
};

struct E4m3 {
  static constexpr int BITS = 8;
  static constexpr float UNIT = 256;

  // Moved up by 7 bits, a code is the fp16 of its value over 256, subnormals too. That leaves a copy of the sign in
  // the exponent's top bit. The XOR clears it, or sets it for the NaN code, which alone carries into it.
  static INLINE void to_halves(const char* codes, Float16* halves) {
    UNROLL for (int i = 0; i < GROUP; i += 2 * LANES) {
      const HalfWords moved = HalfWords(load_half_ints(codes + i)) << 7;
      store(halves + i, moved ^ ((moved + 128) & 0x4000));
    }
  }

  static INLINE void from_halves(const Float16* halves, Floats (&values)[GROUP_VECTORS]) {
    UNROLL for (int i = 0; i < GROUP_VECTORS; ++i) values[i] = load_floats(halves + i * LANES);
  }

  static INLINE void decode(const char* codes, Floats (&values)[GROUP_VECTORS]) {
    Float16 halves[GROUP];
    to_halves(codes, halves);
    asm("" : "+m"(halves));  // Converting from memory is twice as fast as from half a register.
    from_halves(halves, values);
  }
};

template <class Body>
INLINE void with_integer_code(Code code, Body body) {
  if (bits_of(code) == 4) return code == Code::UINT4B8 ? body(Nibbles<Int4Table>{}) : body(Nibbles<E2m1Table>{});
  code == Code::UINT8B128 ? body(Int8<true>{}) : body(Int8<false>{});
}

template <class Body>
INLINE void with_code(Code code, Body body) {
  code == Code::E4M3 ? body(E4m3{}) : with_integer_code(code, body);
}

INLINE float from_ue8m0(uint8_t exponent) {
  const uint32_t bits = exponent << 23 | (exponent == 0 || exponent == 255) << 22;  // 2^-127 and NaN
  return load<float>(&bits);
}

INLINE Floats from_ue8m0(Ints exponents) {
  return Floats(exponents << 23 | (((exponents == 0) | (exponents == 255)) & 1 << 22));
}

// For weights that are read once, and so should not push the program and its data out of the caches.
INLINE void prefetch_stream(const char* at, Index lead = 2048) { __builtin_prefetch(at + lead, 0, 0); }

// Spreads the prefetching of a range of codes and one of scales over the iterations of a loop that computes.
struct Prefetcher {
  const char *codes, *scales;
  Index code_bytes, scale_bytes;  // in each iteration

  INLINE void advance() {
    prefetch_bytes(codes, code_bytes), prefetch_bytes(scales, scale_bytes);
    codes += code_bytes, scales += scale_bytes;
  }
};

// LANES scales that lie side by side.
INLINE Floats load_scales(ScaleType type, const char* from) {
  if (type == ScaleType::BF16) return load_floats(reinterpret_cast<const BFloat16*>(from));
  if (type == ScaleType::E8M0) return from_ue8m0(load_unsigned(from));
  return type == ScaleType::F32 ? load<Floats>(from) : load_floats(reinterpret_cast<const Float16*>(from));
}

// TILE_ROWS rows of a matrix, interleaved: the first word of each row's codes, then the second, and so on. So are the
// scales. A vector then holds one word or one scale for each of LANES outputs.
struct Tile {
  const char *codes, *scales;
};

// One matrix of a packed stack.
class PackedMatrix {
 public:
  PackedMatrix(const Weights& weights, Index matrix);

  const Packing& packing() const { return packing_; }
  Code code() const { return packing_.code; }
  Index rows() const { return weights_.out; }
  Index groups() const { return weights_.in / GROUP; }

  // Rows that are not stored interleaved are copied to `room`, which needs `tile_bytes`, with zeros after the last.
  Tile tile(Index first_row, char* room) const;
  Index tile_bytes() const { return round_up(TILE_ROWS * (weights_.stride + packing_.stride), 64); }

  // One row's. Those of an interleaved row are a copy, which lasts until this thread's next call.
  const char* codes(Index row) const;
  const char* scales(Index row) const;

  // The scales of `count` GROUPs of a row, from group `first` on. The packing must be `grouped`.
  void read_scales(Index row, Index first, Index count, float* to) const;

  // `count` weights of a row from input `first`, which begins a GROUP. `to` needs room for whole GROUPs.
  void dequantize(Index row, Index first, Index count, float* to) const;

  // For the codes and scales of `rows` rows from `row` on, which may lie past the end.
  Prefetcher prefetcher(Index row, Index rows, Index iterations) const;

  // A whole row's scales, for a kernel that streams through the rows. If it `follows` a row, `to` holds that one's.
  void stream_scales(Index row, bool follows, float* to) const {
    const char* own = stored_scales(row);
    if (follows && packing_.height > 1 && own == stored_scales(row - 1)) return;
    for (Index i = 0; i < packing_.stride; i += 64) prefetch_stream(own + i, 1024);
    read_scales(row, 0, groups(), to);
  }

 private:
  // The rows after the last whole tile are stored as they are.
  bool is_interleaved(Index row) const { return packing_.interleaved && row < rows() / TILE_ROWS * TILE_ROWS; }
  const char* stored_codes(Index row) const { return codes_ + row * weights_.stride; }
  const char* stored_scales(Index row) const {
    return scales_ + (packing_.height == 1 ? row : block_row(row)) * packing_.stride;
  }
  Index block_row(Index row) const;
  float scale(const char* scales, Index block) const;

  const Weights& weights_;
  const Packing& packing_;
  const char *codes_, *scales_;
};

constexpr Index PACKED_DOT_ROWS = 4;

// c[i][j] = sum over k of x[i][k] * weights[first + j][k], for up to PACKED_DOT_ROWS of i. It decodes in registers.
// The packing must be `grouped`, and `scales` needs room for a row's.
void packed_dot(Matrix x, const PackedMatrix& weights, Index first, Matrix c, Index rows, Index columns, Index depth,
                float* scales);

// Lane `i` of `columns[k]` is value `k` of GROUP `i`, of the LANES groups at `from`.
INLINE void load_groups(const float* from, Floats (&columns)[GROUP]) {
  UNROLL for (int k = 0; k < GROUP; k += 4) {
    Words words[4];
    load_across(reinterpret_cast<const char*>(from + k), GROUP * 4, words);
    UNROLL for (int j = 0; j < 4; ++j) columns[k + j] = Floats(words[j]);
  }
}

}  // namespace mixpass
