// Plain weights to integer codes, as `reference.quantize` chooses them. Each lane works on a group of its own.
#include <algorithm>

#include "codes.h"
#include "threads.h"

namespace mixpass {
namespace {

constexpr float PEAK_OFFSETS[] = {0, -0.5f, 0.5f};

// NaN, which a group of zeros gives, becomes 0.
INLINE Floats nearest_code(Floats values, float top) {
  const Floats low = splat(-top), high = splat(top - 1), finite = select(values == values, values, Floats{});
  const Floats above = finite > low ? finite : low;
  return (above < high ? above : high) + ROUNDER - ROUNDER;
}

Floats best_scales(const Floats (&columns)[GROUP], float top) {
  Floats low = columns[0], high = low, zeros = {};
  for (const Floats& column : columns) {
    low = column < low ? column : low, high = column > high ? column : high;
    zeros += column * 0.f;  // NaN for a group that is not finite
  }
  const Floats peak = -low > high ? low : high;
  Floats units[GROUP], best = {}, scales = {};
  for (int k = 0; k < GROUP; ++k) units[k] = select(peak != 0, columns[k] / peak, Floats{});
  for (const float offset : PEAK_OFFSETS) {
    Floats overlap = {}, norm = {};
    for (const Floats& unit : units) {
      const Floats code = nearest_code(unit * -(top + offset), top);
      overlap += code * unit, norm += code * code;
    }
    const Floats fitted = overlap / norm;
    const Ints better = overlap * fitted > best;
    best = select(better, overlap * fitted, best), scales = select(better, fitted * peak, scales);
  }
  return scales + zeros;
}

// `groups` of the LANES at `values`.
template <int BITS>
void quantize_groups(const float* values, Index groups, char* codes, Type scale_type, char* scales) {
  constexpr int TOP = 1 << (BITS - 1), PER_WORD = 32 / BITS, WORDS = GROUP / PER_WORD;
  Floats columns[GROUP];
  load_groups(values, columns);
  float rounded[LANES];
  char stored[sizeof rounded];
  store(rounded, best_scales(columns, TOP));
  from_floats(scale_type, rounded, stored, LANES);
  to_floats(scale_type, stored, rounded, LANES);
  std::memcpy(scales, stored, groups * size_of(scale_type));
  Words words[WORDS] = {};
  UNROLL for (int k = 0; k < GROUP; ++k) {
    const Floats code = nearest_code(columns[k] / load_floats(rounded), TOP);
    words[k / PER_WORD] |= Words(__builtin_convertvector(code, Ints) + TOP) << k % PER_WORD * BITS;
  }
  for (Index g = 0; g < groups; ++g) {
    UNROLL for (int j = 0; j < WORDS; ++j) store<uint32_t>(codes + 4 * (g * WORDS + j), words[j][g]);
  }
}

}  // namespace

void quantize(const Array& weight, Index bits, char* codes, const Array& scales) {
  constexpr Index TASK_ROWS = 16, WEIGHT_COST = 32;
  const Index groups = weight.width / GROUP, room = round_up(groups, LANES) * GROUP;
  parallel(ceil_div(weight.rows, TASK_ROWS), workers_for(weight.rows * weight.width * WEIGHT_COST), [&](Tasks& tasks) {
    float* values;
    scratch({{&values, room}});
    std::fill_n(values, room, 0.f);
    for (Index task; tasks.take(task);) {
      for (Index row = task * TASK_ROWS; row < std::min(weight.rows, (task + 1) * TASK_ROWS); ++row) {
        weight.read(row, 0, values);
        for (Index g = 0; g < groups; g += LANES) {
          (bits == 4 ? quantize_groups<4> : quantize_groups<8>)(values + g * GROUP, std::min<Index>(LANES, groups - g),
                                                                codes + (row * groups + g) * GROUP * bits / 8,
                                                                scales.type, scales.at(row) + g * size_of(scales.type));
        }
      }
    }
  });
}

}  // namespace mixpass
