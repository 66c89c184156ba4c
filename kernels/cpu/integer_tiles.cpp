#include "integer_tiles.h"

#include <algorithm>

namespace mixpass {
namespace {

constexpr int VECTORS = PANEL / LANES, STREAMED_TILE_ROWS = REGISTERS / 4;

// One term of a `RoundedRow`.
template <class Kind>
struct Term {
  static constexpr int WORDS = 2 * Kind::BITS;

  uint32_t words[WORDS];  // the inputs that meet the even and the odd codes of each word of codes, in turn
  uint32_t offset;        // takes back what the codes' BIAS adds
  float scale;            // with the codes' UNIT

  static const Term* of(const RoundedRow& row) { return reinterpret_cast<const Term*>(row.terms.data()); }
};

INLINE Words broadcast(uint32_t word) { return Words{} + word; }

// Rounds LANES groups, one in each lane.
template <class Kind>
class Rounding {
 public:
  explicit Rounding(const Floats (&columns)[GROUP]) {
    Ints peaks = {};  // as integers, magnitudes keep their order and NaN is the greatest
    for (const Floats& column : columns) peaks = magnitude(column) > peaks ? magnitude(column) : peaks;
    const Floats peak = Floats(peaks);
    inverse_ = select(peak > 0x1p-110f, TOP / peak, Floats{}), step_ = peak / TOP;
    typename Kind::Sums bias = {};
    UNROLL for (int j = 0; j < WORDS; ++j) {
      words_[j] = Words{};
      UNROLL for (int n = 0; n < PER_WORD; ++n) {
        const Floats rounded = columns[j / 2 * 2 * PER_WORD + j % 2 + 2 * n] * inverse_ + ROUNDER;
        words_[j] |= (Words(rounded) & ((1 << BITS) - 1)) << BITS * n;
      }
      Kind::multiply_add(bias, broadcast(0xffffffff / ((1 << BITS) - 1) * Kind::BIAS), words_[j]);
    }
    offsets_ = Words(-bias);
    // A float's bits are about its logarithm, so this compares the geometric mean of what is not zero with the peak.
    Ints excess = {};
    for (const Floats& column : columns) {
      excess += select(column != 0, ((peaks - magnitude(column)) >> 8) - ((BITS - KEPT_BITS) << 15), Ints{});
    }
    has_outlier_ = (excess > 0) & (inverse_ > 0);
  }

  // Whether a typical value of the lane's group kept too few bits.
  Ints has_outlier() const { return has_outlier_; }

  void save(int lane, uint32_t* to) const {
    UNROLL for (int j = 0; j < WORDS; ++j) to[j] = words_[j][lane];
    to[WORDS] = offsets_[lane];
    store(to + WORDS + 1, step_[lane] * Kind::UNIT);
  }

  void subtract_from(Floats (&columns)[GROUP]) const {
    for (Floats& column : columns) column -= (column * inverse_ + ROUNDER - ROUNDER) * step_;
  }

 private:
  static constexpr int WORDS = Term<Kind>::WORDS, BITS = 2 * Kind::BITS, PER_WORD = 32 / BITS;
  static constexpr int KEPT_BITS = BITS / 2 - 2;  // the sign's among them
  static constexpr float TOP = 127 << (BITS - 8);

  static INLINE Ints magnitude(Floats values) { return Ints(values) & 0x7fffffff; }

  Words words_[WORDS], offsets_;
  Floats inverse_, step_;
  Ints has_outlier_;
};

template <class Kind>
void round_groups(const float* values, Index groups, RoundedRow& to) {
  constexpr Index SIZE = sizeof(Term<Kind>) / 4, MOST_TERMS = 3;
  to.terms.resize(groups * SIZE), to.groups_of_others.clear();
  for (Index first = 0; first < groups; first += LANES) {
    Floats columns[GROUP];
    load_groups(values + first * GROUP, columns);
    Rounding<Kind> rounding(columns);
    for (int lane = 0; lane < std::min<Index>(LANES, groups - first); ++lane) {
      rounding.save(lane, &to.terms[(first + lane) * SIZE]);
    }
    Ints coarse = rounding.has_outlier();
    for (Index term = 1; term < MOST_TERMS && any(coarse); ++term, coarse &= rounding.has_outlier()) {
      rounding.subtract_from(columns);
      rounding = Rounding<Kind>(columns);
      for (int lane = 0; lane < LANES; ++lane) {
        if (!coarse[lane]) continue;
        to.groups_of_others.push_back(first + lane), to.terms.resize(to.terms.size() + SIZE);
        rounding.save(lane, &to.terms[to.terms.size() - SIZE]);
      }
    }
  }
}

// LANES rows of a matrix, one in each lane.
struct Tile {
  const char* codes;
  Index stride;
  const Floats* scales;  // for each group

  // Calls `visit(j, codes)` with the codes that meet word `j` of a term.
  template <class Kind, class Visit>
  INLINE void unpack(Index group, Visit visit) const {
    UNROLL for (int quad = 0; quad < Kind::BITS / 4; ++quad) {
      Words words[4];
      load_across(codes + group * (GROUP * Kind::BITS / 8) + 16 * quad, stride, words);
      UNROLL for (int j = 0; j < 4; ++j) {
        visit(8 * quad + 2 * j, Kind::even_codes(words[j]));
        visit(8 * quad + 2 * j + 1, Kind::odd_codes(words[j]));
      }
    }
  }
};

// Past the matrix's last row, lanes hold zeros. One tile at a time may reach there.
Tile tile_at(const PackedMatrix& weights, Index row, float* scales) {
  const Index rows = std::min<Index>(LANES, weights.rows() - row);
  Tile tile{weights.codes(row), weights.stride(), reinterpret_cast<Floats*>(scales)};
  weights.read_scale_columns(row, rows, reinterpret_cast<Floats*>(scales));
  if (rows < LANES) {
    thread_local std::vector<char> padded;
    padded.assign(tile.codes, tile.codes + rows * tile.stride), padded.resize(LANES * tile.stride);
    tile.codes = padded.data();
  }
  return tile;
}

// Every path adds a term in this way, so that they all round alike.
template <class Sums>
INLINE void add_term(Floats& total, Sums sums, float scale, Floats scales) {
  multiply_add(total, to_floats(total_of(sums)), scales * scale);
}

template <class Kind, int ROWS>
INLINE void add_group(Floats (&totals)[ROWS], const Term<Kind>* const* terms, Index term, const Tile& tile,
                      Index group) {
  typename Kind::Sums sums[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) sums[i] = typename Kind::Sums(broadcast(terms[i][term].offset));
  tile.unpack<Kind>(group, [&](int j, Words codes) __attribute__((always_inline)) {
    UNROLL for (int i = 0; i < ROWS; ++i) Kind::multiply_add(sums[i], codes, broadcast(terms[i][term].words[j]));
  });
  UNROLL for (int i = 0; i < ROWS; ++i) add_term(totals[i], sums[i], terms[i][term].scale, tile.scales[group]);
}

template <class Kind, int ROWS>
__attribute__((noinline)) void streamed_tile(const RoundedRow* const* x, const Tile& given, Index groups, Matrix c,
                                             Prefetcher& upcoming) {
  const Tile tile = given;
  const Term<Kind>* terms[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) terms[i] = Term<Kind>::of(*x[i]);
  Floats totals[ROWS] = {};
  Prefetcher prefetcher = upcoming;
  _Pragma("GCC unroll 1") for (Index group = 0; group < groups; ++group) {
    prefetcher.advance();
    add_group<Kind>(totals, terms, group, tile, group);
  }
  upcoming = prefetcher;
  UNROLL for (int i = 0; i < ROWS; ++i) store(c[i], totals[i]);
}

template <class Kind>
void add_other_terms(const RoundedRow* const* x, const Tile& tile, Index groups, Matrix c, Index rows) {
  for (Index i = 0; i < rows; ++i) {
    if (x[i]->groups_of_others.empty()) continue;
    const Term<Kind>* terms = Term<Kind>::of(*x[i]);
    Floats total[] = {load_floats(c[i])};
    Index term = groups;
    for (const Index group : x[i]->groups_of_others) add_group<Kind>(total, &terms, term++, tile, group);
    store(c[i], total[0]);
  }
}

template <class Kind>
void multiply_streamed(const RoundedRow* const* x, const PackedMatrix& weights, Index first, Matrix c, Index rows,
                       Index columns, float* scales) {
  const Index groups = weights.groups(), passes = ceil_div(rows, STREAMED_TILE_ROWS);
  for (Index j = 0; j < columns; j += LANES) {
    Prefetcher upcoming = weights.prefetcher(first + j + LANES, LANES, passes * groups);
    const Tile tile = tile_at(weights, first + j, scales);
    for (Index i = 0, height; i < rows; i += height) {
      height = even_piece(rows - i, STREAMED_TILE_ROWS);
      with_constant<STREAMED_TILE_ROWS>(height, [&](auto tile_rows) {
        streamed_tile<Kind, decltype(tile_rows)::value>(x + i, tile, groups, c.from(i, j), upcoming);
      });
    }
    add_other_terms<Kind>(x, tile, groups, c.from(0, j), rows);
  }
}

// One group of PANEL outputs, unpacked.
template <class Kind>
struct PanelGroup {
  Words codes[Term<Kind>::WORDS][VECTORS];
  Floats scales[VECTORS];
};

// Adds to `c`, which stays in the first-level cache: the integer sums take all the registers.
template <class Kind, int ROWS>
__attribute__((noinline)) void panel_tile(const RoundedRow* const* x, Index first, const PanelGroup<Kind>* panel,
                                          Index groups, Matrix c, Prefetcher& upcoming) {
  const Term<Kind>* terms[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) terms[i] = Term<Kind>::of(*x[i]) + first;
  for (const PanelGroup<Kind>* end = panel + groups; panel < end; ++panel) {
    upcoming.advance();
    typename Kind::Sums sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS; ++i) {
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[i][v] = typename Kind::Sums(broadcast(terms[i]->offset));
    }
    UNROLL for (int j = 0; j < Term<Kind>::WORDS; ++j) {
      Words codes[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) codes[v] = panel->codes[j][v];
      UNROLL for (int i = 0; i < ROWS; ++i) {
        const Words inputs = broadcast(terms[i]->words[j]);
        UNROLL for (int v = 0; v < VECTORS; ++v) Kind::multiply_add(sums[i][v], codes[v], inputs);
      }
    }
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const float scale = terms[i]++->scale;
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        Floats total = load_floats(c[i] + v * LANES);
        add_term(total, sums[i][v], scale, panel->scales[v]);
        store(c[i] + v * LANES, total);
      }
    }
  }
}

template <class Kind>
void multiply_panels(const RoundedRow* const* x, const PackedMatrix& weights, Index first, Matrix c, Index rows,
                     Index columns, float* scales) {
  constexpr Index PANEL_GROUPS = (16 << 10) / sizeof(PanelGroup<Kind>::codes);  // half of the first-level cache
  PanelGroup<Kind> panel[PANEL_GROUPS];
  const Index groups = weights.groups();
  for (Index j = 0; j < columns; j += PANEL) {
    Prefetcher upcoming = weights.prefetcher(first + j + PANEL, PANEL, ceil_div(rows, OUTER_ROWS) * groups);
    Tile tiles[VECTORS];
    for (int v = 0; v < VECTORS; ++v) {
      const bool spare = j + v * LANES >= columns;
      tiles[v] = spare ? tiles[0] : tile_at(weights, first + j + v * LANES, scales + v * groups * LANES);
    }
    for (Index i = 0; i < rows; ++i) std::fill_n(c[i] + j, PANEL, 0.f);
    for (Index start = 0; start < groups; start += PANEL_GROUPS) {
      const Index count = std::min(PANEL_GROUPS, groups - start);
      for (int v = 0; v < VECTORS; ++v) {
        const Tile tile = tiles[v];
        for (Index g = 0; g < count; ++g) {
          tile.unpack<Kind>(start + g, [&](int word, Words codes) { panel[g].codes[word][v] = codes; });
          panel[g].scales[v] = tile.scales[start + g];
        }
      }
      for (Index i = 0, height; i < rows; i += height) {
        height = even_piece(rows - i, OUTER_ROWS);
        with_constant<OUTER_ROWS>(height, [&](auto tile_rows) {
          panel_tile<Kind, decltype(tile_rows)::value>(x + i, start, panel, count, c.from(i, j), upcoming);
        });
      }
    }
    for (int v = 0; v < VECTORS; ++v) add_other_terms<Kind>(x, tiles[v], groups, c.from(0, j + v * LANES), rows);
  }
}

}  // namespace

void round_row(Code code, const float* values, Index groups, RoundedRow& to) {
  with_integer_code(code, [&](auto kind) { round_groups<decltype(kind)>(values, groups, to); });
}

void integer_matmul(const RoundedRow* const* x, const PackedMatrix& weights, Index first, Matrix c, Index rows,
                    Index columns, float* scales) {
  with_integer_code(weights.code(), [&](auto kind) {
    using Kind = decltype(kind);
    const auto multiply = rows <= STREAMED_INTEGER_ROWS ? multiply_streamed<Kind> : multiply_panels<Kind>;
    multiply(x, weights, first, c, rows, columns, scales);
  });
}

}  // namespace mixpass
