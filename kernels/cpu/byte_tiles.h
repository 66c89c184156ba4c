// Products of 4-bit weights with activations that are rounded to bytes, with one scale for each GROUP.
#pragma once

#include "codes.h"

namespace mixpass {

// LANES groups of a row of activations, one in each lane.
struct ByteStep {
  Words bytes[8];   // the inputs that meet the low and the high nibbles of each word of codes, in turn
  ByteSums offset;  // takes back what the codes' BIAS adds
  Floats scales;    // with the codes' UNIT
};

struct ByteRows {
  ByteStep* data;
  Index steps;  // in a row

  ByteStep* operator[](Index row) const { return data + row * steps; }
  ByteRows from(Index row) const { return {(*this)[row], steps}; }
};

// `values` must be padded with zeros to whole steps. A group that is not finite gives NaN.
void round_to_bytes(Code code, const float* values, ByteStep* to, Index steps);

constexpr Index BYTE_DOT_ROWS = 4;

// Both give c[i][j] = sum over k of x[i][k] * weights[first + j][k].

// For few rows, as the codes stream past. `scales` must hold zeros for whole steps.
void byte_dot(ByteRows x, const PackedMatrix& weights, Index first, Matrix c, Index rows, Index columns, Index depth,
              float* scales);

// For many rows, on panels of codes that are laid out once. `c` needs room for whole PANELs.
void byte_outer(ByteRows x, const PackedMatrix& weights, Index first, Matrix c, Index rows, Index columns, Index depth);

}  // namespace mixpass
