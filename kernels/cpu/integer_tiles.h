// Matmuls of integer codes with activations that are rounded to twice the codes' bits, with one scale for each GROUP.
//
// A lane is an output, and a sum takes its groups in order. So a row's result depends on nothing but that row.
#pragma once

#include <vector>

#include "codes.h"

namespace mixpass {

// A row of activations as a sum of terms, each of which covers one GROUP of inputs. Every group has one term. A group
// with an outlier has further terms, which hold what the rounding of the earlier ones lost.
struct RoundedRow {
  std::vector<uint32_t> terms;          // each group's first term, then the further ones
  std::vector<Index> groups_of_others;  // the group of each further term
};

// `values` must be padded with zeros to a multiple of LANES groups. A group that is not finite gives NaN.
void round_row(Code code, const float* values, Index groups, RoundedRow& to);

// The most rows for which codes are unpacked in registers, as they stream past. More share a panel of unpacked codes.
constexpr Index STREAMED_INTEGER_ROWS = REGISTERS / 4;

constexpr Index STRIP_TILES = 4, STRIP_OUTPUTS = STRIP_TILES * TILE_ROWS;

// A row of results. Its size is a constant, so that one register addresses all of a tile's.
using StripRow = Floats[padded_stride(STRIP_OUTPUTS) / LANES];

// Up to STRIP_TILES tiles of a matrix: the first one's row, and the rows from one to the next.
struct TileSet {
  Index first, spacing, count;
};

// c[i][TILE_ROWS * t + j] = sum over k of x[i][k] * (row j of tile t)[k]. `room` needs `tile_bytes` for each tile.
void integer_matmul(const RoundedRow* const* x, Index rows, const PackedMatrix& weights, TileSet tiles, StripRow* c,
                    char* room);

}  // namespace mixpass
