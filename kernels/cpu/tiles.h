// The register-tiled matmuls that every kernel is made of. All accumulate in fp32.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd.h"

namespace mixpass {

// Calls `body` with `count`, which is from 1 to MAX, as a compile-time constant.
template <int MAX, class Body>
INLINE void with_constant(Index count, Body body) {
  if constexpr (MAX > 1) {
    if (count < MAX) return with_constant<MAX - 1>(count, body);
  }
  body(std::integral_constant<int, MAX>{});
}

// The next of the near-equal pieces, of at most `most`, that make up `left`. A very thin tile stalls on its own sums.
INLINE Index even_piece(Index left, Index most) {
  if (left <= most) return left;
  if (left <= 2 * most) return ceil_div(left, 2);
  return left <= 3 * most ? ceil_div(left, 3) : most;
}

// Row-major floats.
struct Matrix {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Matrix from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

// A row stride for `width` floats with room for whole vectors, and of an odd number of cache lines, so that the rows
// fall in different cache sets.
constexpr Index padded_stride(Index width) { return round_up(width, 32) + 16; }

// Rows of any type, in place. `stride` is in bytes.
struct Stored {
  const char* data;
  Type type;
  Index stride;

  Stored from(Index row, Index column = 0) const {
    return {data + row * stride + column * size_of(type), type, stride};
  }
};

INLINE Stored stored(Matrix matrix, Type type) {
  return {reinterpret_cast<const char*>(matrix.data), type, matrix.stride * 4};
}

// How weights are read when few rows leave a matmul waiting for memory. Zen 5, which stands for its whole build, reads
// fastest in order, with prefetch instructions: four streams halve its rate. Zen 3 reads a quarter faster from four.
constexpr bool READS_IN_ORDER = MULTIPLIES_PAIRS;

INLINE void prefetch_bytes(const char* first, Index bytes) {
  for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(first + i, 0, 2);
}

// Whether matmuls of this type and depth take their operands as pairs. A matrix of floats then holds those.
constexpr bool in_pairs(Type type, Index depth) { return MULTIPLIES_PAIRS && type == Type::BF16 && depth % 2 == 0; }

// Pairs each of `count` bf16 values with the one at the same place in `second`. `to` needs room for whole vectors.
void pair_up(const void* first, const void* second, float* to, Index count);

constexpr Index SQUARE = sizeof(Square) / sizeof(float);

// Works in squares, so both matrices need room for sizes rounded up to SQUARE.
void transpose(Matrix from, Matrix to, Index rows, Index columns);

constexpr Index OUTER_ROWS = 6;
constexpr Index PANEL = REGISTERS / 8 * LANES;  // the columns of a tile

// Floats or pairs with any strides, which are in bytes.
struct Scalars {
  const char* data;
  Type type;
  Index row_stride, depth_stride;
  bool invariant;  // whether `outer` must add in one order, whatever the shape of its tile

  Scalars(Stored rows, bool in_one_order = false)
      : data(rows.data), type(rows.type), row_stride(rows.stride), depth_stride(4), invariant(in_one_order) {}
  Scalars transposed() const {
    Scalars other = *this;
    other.row_stride = depth_stride, other.depth_stride = row_stride;
    return other;
  }
};

// c[i][j] = (or +=) sum over k of a[i][k] * b[k][j], for whole vectors of j. Meanwhile it prefetches the first `depth`
// columns of the first OUTER_ROWS rows of `upcoming`.
void outer(Scalars a, Matrix b, Matrix c, Index rows, Index columns, Index depth, bool add, Stored upcoming = {});

constexpr Index COMBINE_DEPTH = 8;

// c[i][j] = sum over k of a[i][k] * b[k][j], for a multiple of LANES of j and of COMBINE_DEPTH of k. It reads `b` as
// COMBINE_DEPTH streams and upcasts it in registers, which beats `outer` for few i.
void combine(Matrix a, Stored b, Matrix c, Index rows, Index columns, Index depth);

constexpr Index DOT_STEP = 2 * LANES;

// Few columns leave the vectors of `outer` part empty, while a great depth makes up for the final sums of `dot`.
constexpr Index FEW_COLUMNS = 12;
constexpr bool prefers_dot(Index columns, Index depth) { return columns <= (depth < 64 * LANES ? FEW_COLUMNS : 28); }

// Readies a row of `b` for `dot` with an `a` of that type, in place. It needs room for a multiple of DOT_STEP.
void arrange_for_dot(Type type, float* row, Index depth);

// c[i][j] = sum over k of a[i][k] * b[j][k], fastest for few j. It may overwrite three more floats in each row of `c`.
void dot(Stored a, Matrix b, Matrix c, Index rows, Index columns, Index depth);

}  // namespace mixpass
