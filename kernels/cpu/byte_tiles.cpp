#include "byte_tiles.h"

#include <algorithm>

namespace mixpass {
namespace {

constexpr Index GROUP_BYTES = GROUP / 2, STEP_BYTES = LANES * GROUP_BYTES;
constexpr int VECTORS = PANEL / LANES;
constexpr Index PANEL_GROUPS = 512 / PANEL;  // so that a panel takes half of the first-level cache

// The biased values of LANES groups of codes, one group in each lane, in the order of `ByteStep::bytes`.
template <class Kind>
INLINE void unpack(const char* codes, Index stride, Words (&bytes)[8]) {
  Words words[4];
  load_across(codes, stride, words);
  UNROLL for (int j = 0; j < 4; ++j) {
    bytes[2 * j] = Kind::biased(words[j] & 0x0f0f0f0f);
    bytes[2 * j + 1] = Kind::biased(words[j] >> 4 & 0x0f0f0f0f);
  }
}

// A row's last step may run on into the next row, whose codes then meet zeros. `last` stands in for that step.
template <class Kind, int ROWS>
INLINE Quad dot_row(ByteRows x, const char* codes, const char* last, const float* scales) {
  Floats sums[ROWS] = {};
  for (Index step = 0; step < x.steps; ++step, codes += STEP_BYTES) {
    UNROLL for (int line = 0; line < STEP_BYTES; line += 64) prefetch_stream(codes + line);
    Words bytes[8];
    unpack<Kind>(step + 1 < x.steps ? codes : last, GROUP_BYTES, bytes);
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const ByteStep& inputs = x[i][step];
      ByteSums products = inputs.offset;
      UNROLL for (int j = 0; j < 8; ++j) multiply_add_bytes(products, bytes[j], inputs.bytes[j]);
      sums[i] += to_floats(total_of(products)) * (inputs.scales * load_floats(scales + step * LANES));
    }
  }
  return totals(sums);
}

// A group of inputs of PANEL outputs, one output in each lane.
struct PanelGroup {
  Words bytes[VECTORS][8];
  Floats scales[VECTORS];
};

template <class Kind>
void lay_out(const PackedMatrix& weights, Index row, Index rows, Index first, Index groups, PanelGroup* panel) {
  float scales[PANEL][PANEL_GROUPS];
  char partial[PANEL][PANEL_GROUPS * GROUP_BYTES];
  const char* codes = weights.codes(row) + first * GROUP_BYTES;
  Index stride = weights.stride();
  if (rows < PANEL || groups < PANEL_GROUPS) std::memset(scales, 0, sizeof scales);
  if (rows < PANEL) {
    std::memset(partial, 0, sizeof partial);
    for (Index n = 0; n < rows; ++n) std::memcpy(partial[n], codes + n * stride, groups * GROUP_BYTES);
    codes = partial[0], stride = sizeof partial[0];
  }
  for (Index n = 0; n < rows; ++n) weights.read_scales(row + n, first, groups, scales[n]);
  for (int v = 0; v < VECTORS; ++v) {
    for (Index g = 0; g < groups; ++g)
      unpack<Kind>(codes + v * LANES * stride + g * GROUP_BYTES, stride, panel[g].bytes[v]);
    for (Index g = 0; g < groups; g += 4) {
      Words four[4];
      load_across(reinterpret_cast<const char*>(scales[v * LANES] + g), sizeof scales[0], four);
      UNROLL for (int j = 0; j < 4; ++j) panel[g + j].scales[v] = Floats(four[j]);
    }
  }
}

// Adds to `c`, which stays in the first-level cache: the integer sums take all the registers.
template <int ROWS>
__attribute__((noinline)) void outer_tile(ByteRows x, Index first, const PanelGroup* panel, Index groups, Matrix c) {
  for (size_t g = first; g < size_t(first + groups); ++g, ++panel) {
    const char* lanes[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i) {
      lanes[i] = reinterpret_cast<const char*>(x[i] + g / LANES) + g % LANES * 4;
      asm("" : "+r"(lanes[i]));  // Otherwise GCC keeps an offset for each load, on the stack.
    }
    const auto broadcast = [&](int row, size_t offset)
                               __attribute__((always_inline)) { return Words{} + load<uint32_t>(lanes[row] + offset); };
    ByteSums sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS; ++i) {
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[i][v] = ByteSums(broadcast(i, offsetof(ByteStep, offset)));
    }
    UNROLL for (int j = 0; j < 8; ++j) {
      Words codes[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) codes[v] = panel->bytes[v][j];
      UNROLL for (int i = 0; i < ROWS; ++i) {
        const Words inputs = broadcast(i, j * sizeof(Words));
        UNROLL for (int v = 0; v < VECTORS; ++v) multiply_add_bytes(sums[i][v], codes[v], inputs);
      }
    }
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const Floats scale = Floats(broadcast(i, offsetof(ByteStep, scales)));
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        float* to = c[i] + v * LANES;
        store(to, load_floats(to) + to_floats(total_of(sums[i][v])) * (scale * panel->scales[v]));
      }
    }
  }
}

}  // namespace

void round_to_bytes(Code code, const float* values, ByteStep* to, Index steps) {
  with_nibbles(code, [&](auto kind) {
    for (ByteStep* step = to; step < to + steps; ++step, values += LANES * GROUP) {
      Floats columns[GROUP];
      load_groups(values, columns);
      Ints peaks = {};  // as integers, magnitudes keep their order and NaN is the greatest
      for (const Floats& column : columns) {
        const Ints magnitudes = Ints(column) & 0x7fffffff;
        peaks = magnitudes > peaks ? magnitudes : peaks;
      }
      const Floats peak = Floats(peaks), inverse = select(peak > 0x1p-120f, 127 / peak, Floats{});
      ByteSums bias = {};
      UNROLL for (int j = 0; j < 8; ++j) {
        Words bytes = {};
        UNROLL for (int n = 0; n < 4; ++n) {
          bytes |= (Words(columns[j / 2 * 8 + j % 2 + 2 * n] * inverse + ROUNDER) & 255) << 8 * n;
        }
        step->bytes[j] = bytes;
        multiply_add_bytes(bias, Words{} + 0x01010101 * kind.BIAS, bytes);
      }
      step->offset = -bias, step->scales = peak * (kind.UNIT / 127);
    }
  });
}

void byte_dot(ByteRows x, const PackedMatrix& weights, Index first, Matrix c, Index rows, Index columns, Index depth,
              float* scales) {
  const Index before_last = (x.steps - 1) * STEP_BYTES;
  char padded[STEP_BYTES] = {};
  with_nibbles(weights.code(), [&](auto kind) {
    for (Index j = 0; j < columns; ++j) {
      const char *codes = weights.codes(first + j), *last = codes + before_last;
      if (weights.end() - last < STEP_BYTES)
        last = static_cast<char*>(std::memcpy(padded, last, depth / 2 - before_last));
      weights.stream_scales(first + j, j > 0, scales);
      for (Index i = 0, height; i < rows; i += height) {
        height = even_piece(rows - i, BYTE_DOT_ROWS);
        with_constant<BYTE_DOT_ROWS>(height, [&](auto tile_rows) {
          const Quad sums = dot_row<decltype(kind), decltype(tile_rows)::value>(x.from(i), codes, last, scales);
          UNROLL for (int n = 0; n < decltype(tile_rows)::value; ++n) c[i + n][j] = sums[n];
        });
      }
    }
  });
}

void byte_outer(ByteRows x, const PackedMatrix& weights, Index first, Matrix c, Index rows, Index columns,
                Index depth) {
  PanelGroup panel[PANEL_GROUPS];
  const Index all_groups = depth / GROUP, tiles = ceil_div(rows, OUTER_ROWS) * ceil_div(all_groups, PANEL_GROUPS);
  for (Index i = 0; i < rows; ++i) std::fill_n(c[i], round_up(columns, PANEL), 0.f);
  for (Index j = 0; j < columns; j += PANEL) {
    Prefetcher upcoming = weights.prefetcher(first + j + PANEL, PANEL, tiles);
    for (Index g = 0; g < all_groups; g += PANEL_GROUPS) {
      const Index groups = std::min(PANEL_GROUPS, all_groups - g);
      with_nibbles(weights.code(), [&](auto kind) {
        lay_out<decltype(kind)>(weights, first + j, std::min(PANEL, columns - j), g, groups, panel);
      });
      for (Index i = 0, height; i < rows; i += height) {
        height = even_piece(rows - i, OUTER_ROWS);
        upcoming.advance();
        with_constant<OUTER_ROWS>(height, [&](auto tile_rows) {
          outer_tile<decltype(tile_rows)::value>(x.from(i), g, panel, groups, c.from(i, j));
        });
      }
    }
  }
}

}  // namespace mixpass
