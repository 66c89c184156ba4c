#include "tiles.h"

#include <algorithm>
#include <type_traits>

namespace mixpass {
namespace {

template <class Body>
INLINE void with_type(Type type, Body body) {
  if constexpr (MULTIPLIES_PAIRS) {
    if (type == Type::PAIR) return body(Pair{});
  }
  if (type == Type::F32) return body(float{});
  if (type == Type::BF16) return body(BFloat16{});
  body(Float16{});
}

template <class From, class To>
void convert(const From* from, To* to, Index count) {
  Index i = 0;
  _Pragma("GCC unroll 4") for (; i + LANES <= count; i += LANES) store_floats(to + i, load_floats(from + i));
  if (i == count) return;
  From rest[LANES] = {};
  To converted[LANES];
  std::memcpy(rest, from + i, (count - i) * sizeof(From));
  store_floats(converted, load_floats(rest));
  std::memcpy(to + i, converted, (count - i) * sizeof(To));
}

template <class T, int ROWS, int VECTORS, int CHAINS>
__attribute__((noinline)) void outer_tile(const Scalars& a, Matrix b, Matrix c, Index depth, bool add,
                                          const Stored& upcoming) {
  Floats sums[CHAINS][ROWS][VECTORS] = {};
  const char* scalars = a.data;
  const float* vectors = b.data;
  const Index row_stride = a.row_stride, depth_stride = a.depth_stride;
  const auto step = [&](int chain) __attribute__((always_inline)) {
    Floats loaded[VECTORS];
    UNROLL for (int j = 0; j < VECTORS; ++j) loaded[j] = load_floats(vectors + j * LANES);
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const Floats scalar = splat(load<float>(scalars + i * row_stride));
      UNROLL for (int j = 0; j < VECTORS; ++j) {
        if constexpr (std::is_same_v<T, Pair>) {
          multiply_add_pairs(sums[chain][i][j], scalar, loaded[j]);
        } else {
          sums[chain][i][j] += scalar * loaded[j];
        }
      }
    }
    scalars += depth_stride, vectors += b.stride;
  };
  Index k = 0;
  if (upcoming.data) {
    for (; k + 16 <= depth; k += 16) {
      const char* line = upcoming.from(0, k).data;
      UNROLL for (int i = 0; i < OUTER_ROWS; ++i) __builtin_prefetch(line + i * upcoming.stride, 0, 2);
      _Pragma("GCC unroll 1") for (int i = 0; i < 8; ++i) step(0), step(CHAINS - 1);
    }
  }
  _Pragma("GCC unroll 1") for (; k + 2 <= depth; k += 2) step(0), step(CHAINS - 1);
  if (k < depth) step(0);
  UNROLL for (int i = 0; i < ROWS; ++i) {
    UNROLL for (int j = 0; j < VECTORS; ++j) {
      float* to = c[i] + j * LANES;
      const Floats sum = CHAINS == 1 ? sums[0][i][j] : sums[0][i][j] + sums[CHAINS - 1][i][j];
      store(to, add ? sum + load_floats(to) : sum);
    }
  }
}

template <class T>
void outer_tiles(Scalars a, Matrix b, Matrix c, Index rows, Index columns, Index depth, bool add, Stored upcoming) {
  for (Index j = 0; j < columns; j += PANEL) {
    Scalars scalars = a;
    for (Index i = 0, height; i < rows; i += height, scalars.data += height * a.row_stride) {
      height = even_piece(rows - i, OUTER_ROWS);
      with_constant<OUTER_ROWS>(height, [&](auto tile_rows) {
        with_constant<PANEL / LANES>(ceil_div(columns - j, LANES), [&](auto vectors) {
          // A pair's sum takes six cycles, so a narrow tile keeps even and odd steps apart to have enough in flight.
          constexpr int ROWS = decltype(tile_rows)::value, VECTORS = decltype(vectors)::value;
          constexpr int CHAINS = std::is_same_v<T, Pair> && ROWS * VECTORS < 12 ? 2 : 1;
          const auto tile = a.invariant ? outer_tile<T, ROWS, VECTORS, 1> : outer_tile<T, ROWS, VECTORS, CHAINS>;
          tile(scalars, b.from(0, j), c.from(i, j), depth, add, upcoming);
        });
      });
    }
  }
}

// A prefetch's hint for streamed weights. With 0, Zen 4 and later keep them from flushing the shared cache; other CPUs
// may drop them before they are used.
constexpr int READ_ONCE = MULTIPLIES_PAIRS ? 0 : 2;

constexpr int DOT_ROWS = REGISTERS == 32 ? 6 : 3, DOT_COLUMNS = 4;

// Opaque to the compiler, so that it is loaded when needed: a full tile has no register to spare for it.
__attribute__((used)) Words high_bits = Words{} + 0xffff0000;

// One of the two vectors in a step. For bf16 they are its even and its odd elements, which cost one instruction each.
template <class T>
INLINE Floats load_half_step(const T* from, int half) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Floats(half ? load<Words>(from) & high_bits : load<Words>(from) << 16);
  } else {
    return load_floats(from + half * LANES);
  }
}

template <class T>
INLINE void multiply_add_as(Floats& sum, Floats a, Floats b) {
  if constexpr (std::is_same_v<T, Pair>) return multiply_add_pairs(sum, a, b);
  multiply_add(sum, a, b);
}

// Each step prefetches the next `pace` bytes from `upcoming`, if any.
template <class T, int COLUMNS>
__attribute__((noinline)) void dot_tile(const Stored& a, Matrix b, Matrix c, Index rows, Index depth,
                                        const char* upcoming, Index pace) {
  const T* row[DOT_ROWS];  // a short tile repeats its last row
  UNROLL for (int i = 0; i < DOT_ROWS; ++i) row[i] = reinterpret_cast<const T*>(a.from(i < rows ? i : rows - 1).data);
  T rest[DOT_ROWS][DOT_STEP];
  const Index whole = depth / DOT_STEP * DOT_STEP;
  if (whole < depth) {
    std::memset(rest, 0, sizeof rest);
    UNROLL for (int i = 0; i < DOT_ROWS; ++i) std::memcpy(rest[i], row[i] + whole, (depth - whole) * sizeof(T));
  }
  Floats sums[DOT_ROWS][COLUMNS] = {};
  const auto step = [&](Index k, auto source) __attribute__((always_inline)) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Floats loaded[DOT_ROWS];
      UNROLL for (int i = 0; i < DOT_ROWS; ++i) loaded[i] = load_half_step(source(i), half);
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        const Floats other = load_floats(b[j] + k + half * LANES);
        UNROLL for (int i = 0; i < DOT_ROWS; ++i) multiply_add_as<T>(sums[i][j], loaded[i], other);
      }
      asm volatile("" ::: "memory");  // load again: there is no register to keep a value for the other half
    }
  };
  constexpr int LINES = ceil_div(sizeof rest, 64);
  for (Index k = 0; k < whole; k += DOT_STEP, upcoming += pace) {
    if (pace) {
      UNROLL for (int i = 0; i < LINES; ++i) __builtin_prefetch(upcoming + 64 * i, 0, READ_ONCE);
    }
    step(k, [&](int i) { return row[i] + k; });
  }
  if (whole < depth) step(whole, [&](int i) { return rest[i]; });
  UNROLL for (int i = 0; i < DOT_ROWS; ++i) {
    if (i < rows) store(c[i], totals(sums[i]));
  }
}

}  // namespace

void to_floats(Type type, const void* from, float* to, Index count) {
  with_type(type, [&](auto element) { convert(static_cast<const decltype(element)*>(from), to, count); });
}

void from_floats(Type type, const float* from, void* to, Index count) {
  with_type(type, [&](auto element) { convert(from, static_cast<decltype(element)*>(to), count); });
}

void pair_up(const void* first, const void* second, float* to, Index count) {
  const auto *low = static_cast<const BFloat16*>(first), *high = static_cast<const BFloat16*>(second);
  Index i = 0;
  _Pragma("GCC unroll 4") for (; i + LANES <= count; i += LANES) store(to + i, pairs_of(low + i, high + i));
  if (i == count) return;
  BFloat16 rest[2][LANES] = {};
  std::memcpy(rest[0], low + i, (count - i) * sizeof(BFloat16));
  std::memcpy(rest[1], high + i, (count - i) * sizeof(BFloat16));
  store(to + i, pairs_of(rest[0], rest[1]));
}

void transpose(Matrix from, Matrix to, Index rows, Index columns) {
  for (Index j = 0; j < columns; j += SQUARE) {
    for (Index i = 0; i < rows; i += SQUARE) {
      Square block[SQUARE];
      UNROLL for (int n = 0; n < SQUARE; ++n) block[n] = load<Square>(from[i + n] + j);
      transpose(block);
      UNROLL for (int n = 0; n < SQUARE; ++n) store(to[j + n] + i, block[n]);
    }
  }
}

void outer(Scalars a, Matrix b, Matrix c, Index rows, Index columns, Index depth, bool add, Stored upcoming) {
  if constexpr (MULTIPLIES_PAIRS) {
    if (a.type == Type::PAIR) return outer_tiles<Pair>(a, b, c, rows, columns, depth, add, upcoming);
  }
  outer_tiles<float>(a, b, c, rows, columns, depth, add, upcoming);
}

void combine(Matrix a, Stored b, Matrix c, Index rows, Index columns, Index depth) {
  const Index spacing = depth / COMBINE_DEPTH;
  for (Index i = 0; i < rows; ++i) std::fill_n(c[i], columns, 0.f);
  with_type(b.type, [&](auto element) {
    using T = decltype(element);
    for (Index first = 0; first < spacing; ++first) {
      for (Index j = 0; j < columns; j += LANES) {
        Floats loaded[COMBINE_DEPTH];
        UNROLL for (int k = 0; k < COMBINE_DEPTH; ++k) {
          loaded[k] = load_floats(reinterpret_cast<const T*>(b.data + (first + k * spacing) * b.stride) + j);
        }
        for (Index i = 0; i < rows; ++i) {
          Floats sum = load_floats(c[i] + j);
          UNROLL for (int k = 0; k < COMBINE_DEPTH; ++k) sum += a[i][first + k * spacing] * loaded[k];
          store(c[i] + j, sum);
        }
      }
    }
  });
}

void arrange_for_dot(Type type, float* row, Index depth) {
  std::fill(row + depth, row + round_up(depth, DOT_STEP), 0.f);
  if (type != Type::BF16) return;
  for (float* step = row; step < row + depth; step += DOT_STEP) {
    Quad plain[DOT_STEP / 4];
    UNROLL for (int i = 0; i < DOT_STEP / 4; ++i) plain[i] = load<Quad>(step + 4 * i);
    UNROLL for (int i = 0; i < LANES / 4; ++i) {
      const Quad a = plain[2 * i], b = plain[2 * i + 1];
      store(step + 4 * i, Quad{a[0], a[2], b[0], b[2]});
      store(step + LANES + 4 * i, Quad{a[1], a[3], b[1], b[3]});
    }
  }
}

void dot(Stored a, Matrix b, Matrix c, Index rows, Index columns, Index depth) {
  // A spread tile takes its rows from as many parts of `a`, as streams for the hardware to prefetch. Otherwise its
  // passes over neighbouring rows share out the prefetching of later ones, so that memory is busy all the time.
  constexpr Index LEAD = 4096;
  const Index passes = ceil_div(columns, DOT_COLUMNS), tiles = ceil_div(rows, DOT_ROWS);
  const bool spread = passes == 1 && !READS_IN_ORDER;
  const Index spacing = spread ? tiles : 1, tile_bytes = DOT_ROWS * a.stride, share = tile_bytes / passes;
  const Index pace = spread ? 0 : DOT_ROWS * DOT_STEP * size_of(a.type) / passes;
  // Where every tile is prefetched, one tile ahead is too late for a single quick pass.
  const Index lead = READS_IN_ORDER ? tile_bytes + LEAD : std::max(tile_bytes, LEAD);
  with_type(a.type, [&](auto element) {
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index i = spread ? tile : tile * DOT_ROWS;
      const Stored own{a.from(i).data, a.type, spacing * a.stride};
      const char* upcoming = own.data + lead;
      for (Index j = 0, width; j < columns; j += width, upcoming += share) {
        width = even_piece(columns - j, DOT_COLUMNS);
        with_constant<DOT_COLUMNS>(width, [&](auto tile_columns) {
          dot_tile<decltype(element), decltype(tile_columns)::value>(
              own, b.from(j), {c[i] + j, spacing * c.stride}, ceil_div(rows - i, spacing), depth, upcoming, pace);
        });
      }
    }
  });
}

}  // namespace mixpass
