#include "integer_tiles.h"

#include <algorithm>

namespace mixpass {
namespace {

constexpr int TILE_VECTORS = TILE_ROWS / LANES, PANEL_VECTORS = PANEL / LANES;

INLINE Words broadcast(uint32_t word) { return Words{} + word; }

// One term of a `RoundedRow`.
template <class Kind>
struct Term {
  static constexpr int WORDS = 2 * Kind::BITS;
  using Sums = typename Kind::Sums;
  // Sums of 16 bits start from the offset only where they would overflow without it. As a float, it saves an addition.
  static constexpr bool FLOAT_OFFSET = std::is_same_v<Sums, HalfWords> && (2 * Kind::BIAS - 1) * 127 * 16 <= INT16_MAX;

  uint32_t words[WORDS];  // the inputs that meet the even and the odd codes of each word of codes, in turn
  uint32_t offset;        // takes back what the codes' BIAS adds
  float scale;            // with the codes' UNIT

  static const Term* of(const RoundedRow& row) { return reinterpret_cast<const Term*>(row.terms.data()); }

  INLINE Sums start() const { return FLOAT_OFFSET ? Sums{} : Sums(broadcast(offset)); }

  // Every path ends a term in this way, so that they all round alike. The totals stay in the first-level cache, since
  // the integer sums take the registers.
  INLINE void add_to(Floats& total, Sums sums, Floats weight_scales) const {
    const Floats value = to_floats(total_of(sums)) * scale;
    total += (FLOAT_OFFSET ? value + Floats(broadcast(offset)) : value) * weight_scales;
  }
};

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
    offsets_ = Term<Kind>::FLOAT_OFFSET ? Words(to_floats(total_of(bias)) * -(step_ * Kind::UNIT)) : Words(-bias);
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

// The tiles of one call.
struct Tiles {
  Tile tiles[STRIP_TILES];
  Index count, groups;
  ScaleType scale_type;
  Index scale_size, groups_per_scale;

  Index scale_offset(Index group) const {
    return (groups_per_scale == 1 ? group : uint32_t(group) / uint32_t(groups_per_scale)) * TILE_ROWS * scale_size;
  }

  // Word `j` of a group's codes, for vector `v` of the tile's rows.
  template <class Kind>
  INLINE Words word(Index tile, Index group, int j, int v) const {
    return load<Words>(tiles[tile].codes + ((group * Kind::BITS + j) * TILE_ROWS + v * LANES) * 4);
  }

  // The next tile follows this one in memory, so the lead may reach into it.
  template <class Kind>
  INLINE void prefetch_beyond(Index tile, Index group, Index scale_offset) const {
    constexpr Index GROUP_BYTES = Kind::BITS * TILE_ROWS * 4, CODE_LEAD = 8192, SCALE_LEAD = 1024;
    const char* codes = tiles[tile].codes + group * GROUP_BYTES;
    UNROLL for (Index i = 0; i < GROUP_BYTES; i += 64) prefetch_stream(codes + i, CODE_LEAD);
    prefetch_stream(tiles[tile].scales + scale_offset, SCALE_LEAD);
  }

  INLINE Floats scales(Index tile, Index offset, int v) const {
    return load_scales(scale_type, tiles[tile].scales + offset + v * LANES * scale_size);
  }
};

// Adds term `term` of each row, times one group of one tile.
template <class Kind, int ROWS>
INLINE void add_group(const Term<Kind>* const* terms, Index term, const Tiles& tiles, Index tile, Index group,
                      Index scale_offset, StripRow* c) {
  typename Kind::Sums sums[ROWS][TILE_VECTORS];
  UNROLL for (int i = 0; i < ROWS; ++i) { UNROLL for (auto& each : sums[i]) each = terms[i][term].start(); }
  UNROLL for (int j = 0; j < Term<Kind>::WORDS; ++j) {
    Words codes[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
      const Words word = tiles.word<Kind>(tile, group, j / 2, v);
      codes[v] = j % 2 ? Kind::odd_codes(word) : Kind::even_codes(word);
    }
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const Words inputs = broadcast(terms[i][term].words[j]);
      UNROLL for (int v = 0; v < TILE_VECTORS; ++v) Kind::multiply_add(sums[i][v], codes[v], inputs);
    }
  }
  UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
    const Floats scales = tiles.scales(tile, scale_offset, v);
    UNROLL for (int i = 0; i < ROWS; ++i) { terms[i][term].add_to(c[i][tile * TILE_VECTORS + v], sums[i][v], scales); }
  }
}

// It reads the tiles one after another, or else all at once, as streams that the hardware prefetches best by itself.
template <class Kind, int ROWS>
__attribute__((noinline)) void multiply_streamed(const RoundedRow* const* x, const Tiles& given, StripRow* c) {
  const Tiles tiles = given;
  const Term<Kind>* terms[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) terms[i] = Term<Kind>::of(*x[i]);
  const Index streams = READS_IN_ORDER ? 1 : tiles.count;
  for (Index first = 0; first < tiles.count; first += streams) {
    for (Index group = 0; group < tiles.groups; ++group) {
      const Index offset = tiles.scale_offset(group);
      if (READS_IN_ORDER) tiles.prefetch_beyond<Kind>(first, group, offset);
      _Pragma("GCC unroll 1") for (Index tile = first; tile < first + streams; ++tile) {
        add_group<Kind, ROWS>(terms, group, tiles, tile, group, offset, c);
      }
    }
  }
}

template <class Kind>
void add_other_terms(const RoundedRow& x, const Tiles& tiles, StripRow* c) {
  const Term<Kind>* terms = Term<Kind>::of(x);
  Index term = tiles.groups;
  for (const Index group : x.groups_of_others) {
    for (Index tile = 0; tile < tiles.count; ++tile) {
      add_group<Kind, 1>(&terms, term, tiles, tile, group, tiles.scale_offset(group), c);
    }
    ++term;
  }
}

// One group of PANEL outputs, unpacked.
template <class Kind>
struct PanelGroup {
  Words codes[Term<Kind>::WORDS][PANEL_VECTORS];
  Floats scales[PANEL_VECTORS];
};

// Prefetches `pace` bytes on average in each iteration of a loop.
struct PacedPrefetch {
  const char *next, *end;
  Index pace;

  INLINE void advance() {
    for (end += pace; next < end; next += 64) __builtin_prefetch(next, 0, 2);
  }
};

template <class Kind, int ROWS>
__attribute__((noinline)) void panel_tile(const RoundedRow* const* x, Index first, const PanelGroup<Kind>* panel,
                                          Index groups, StripRow* c, Index column, PacedPrefetch& upcoming) {
  const Term<Kind>* terms[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) terms[i] = Term<Kind>::of(*x[i]) + first;
  PacedPrefetch prefetch = upcoming;
  StripRow* totals = reinterpret_cast<StripRow*>(&c[0][column / LANES]);
  for (Index group = 0; group < groups; ++group, ++panel) {
    prefetch.advance();
    asm("" : "+r"(totals));  // Otherwise GCC keeps each total's address, on the stack.
    typename Kind::Sums sums[ROWS][PANEL_VECTORS];
    UNROLL for (int i = 0; i < ROWS; ++i) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) sums[i][v] = terms[i][group].start();
    }
    UNROLL for (int j = 0; j < Term<Kind>::WORDS; ++j) {
      Words codes[PANEL_VECTORS];
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) codes[v] = panel->codes[j][v];
      UNROLL for (int i = 0; i < ROWS; ++i) {
        const Words inputs = broadcast(terms[i][group].words[j]);
        UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) Kind::multiply_add(sums[i][v], codes[v], inputs);
      }
    }
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const Term<Kind> term = terms[i][group];
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) { term.add_to(totals[i][v], sums[i][v], panel->scales[v]); }
    }
  }
  upcoming = prefetch;
}

// From column `first` of the tiles. Columns past the last tile repeat it.
template <class Kind>
void unpack_panel(const Tiles& tiles, Index first, Index first_group, Index groups, PanelGroup<Kind>* panel) {
  for (Index group = first_group; group < first_group + groups; ++group, ++panel) {
    UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
      const Index vector = first / LANES + v, tile = std::min(vector / TILE_VECTORS, tiles.count - 1);
      UNROLL for (int j = 0; j < Kind::BITS; ++j) {
        const Words word = tiles.word<Kind>(tile, group, j, vector % TILE_VECTORS);
        panel->codes[2 * j][v] = Kind::even_codes(word), panel->codes[2 * j + 1][v] = Kind::odd_codes(word);
      }
      panel->scales[v] = tiles.scales(tile, tiles.scale_offset(group), vector % TILE_VECTORS);
    }
  }
}

template <class Kind>
void multiply_panels(const RoundedRow* const* x, Index rows, const Tiles& tiles, StripRow* c,
                     const PackedMatrix& weights, Index first_row) {
  constexpr Index PANEL_GROUPS = (16 << 10) / sizeof(PanelGroup<Kind>::codes);  // half of the first-level cache
  PanelGroup<Kind> panel[PANEL_GROUPS];
  for (Index j = 0; j < tiles.count * TILE_ROWS; j += PANEL) {
    const Prefetcher next = weights.prefetcher(first_row + j + PANEL, PANEL, 1);
    prefetch_bytes(next.scales, next.scale_bytes);
    PacedPrefetch upcoming{next.codes, next.codes,
                           ceil_div(next.code_bytes, ceil_div(rows, OUTER_ROWS) * tiles.groups)};
    for (Index start = 0; start < tiles.groups; start += PANEL_GROUPS) {
      const Index groups = std::min(PANEL_GROUPS, tiles.groups - start);
      unpack_panel<Kind>(tiles, j, start, groups, panel);
      for (Index i = 0, height; i < rows; i += height) {
        height = even_piece(rows - i, OUTER_ROWS);
        with_constant<OUTER_ROWS>(height, [&](auto tile_rows) {
          panel_tile<Kind, decltype(tile_rows)::value>(x + i, start, panel, groups, c + i, j, upcoming);
        });
      }
    }
  }
}

}  // namespace

void round_row(Code code, const float* values, Index groups, RoundedRow& to) {
  with_integer_code(code, [&](auto kind) { round_groups<decltype(kind)>(values, groups, to); });
}

void integer_matmul(const RoundedRow* const* x, Index rows, const PackedMatrix& weights, TileSet set, StripRow* c,
                    char* room) {
  const Packing& packing = weights.packing();
  Tiles tiles{
      {}, set.count, weights.groups(), packing.scale_type, size_of(packing.scale_type), ceil_div(packing.width, GROUP)};
  for (Index t = 0; t < set.count; ++t) {
    tiles.tiles[t] = weights.tile(set.first + t * set.spacing, room + t * weights.tile_bytes());
  }
  for (Index i = 0; i < rows; ++i) std::fill_n(c[i], STRIP_OUTPUTS / LANES, Floats{});
  with_integer_code(weights.code(), [&](auto kind) {
    using Kind = decltype(kind);
    if (rows > STREAMED_INTEGER_ROWS) {
      multiply_panels<Kind>(x, rows, tiles, c, weights, set.first);
    } else {
      with_constant<STREAMED_INTEGER_ROWS>(rows, [&](auto count) { multiply_streamed<Kind, count>(x, tiles, c); });
    }
    for (Index i = 0; i < rows; ++i) add_other_terms<Kind>(*x[i], tiles, c + i);
  });
}

}  // namespace mixpass
