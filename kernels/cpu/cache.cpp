// The cache's rows, as `layout.py` lays them out.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "codes.h"
#include "threads.h"

namespace mixpass {
namespace {

constexpr int MIN_SCALE_EXPONENT = -100;
constexpr float FP8_MAX = 448, ERROR_STEPS = 64;
constexpr Index ELEMENT_COST = 16;  // in multiply-adds

float peak_of(const float* values, Index count) {
  int32_t peak = 0;  // as integers, magnitudes keep their order and NaN is the greatest
  for (Index i = 0; i < count; ++i) peak = std::max(peak, load<int32_t>(values + i) & 0x7fffffff);
  return load<float>(&peak);
}

// The least power of two that brings `peak` within 448, which is 1.75 * 2^8. If `peak` is not finite, nor is this.
float power_for(float peak) {
  if (!std::isfinite(peak)) return peak;
  const int32_t bits = std::max(((load<int32_t>(&peak) + 0x1fffff) >> 23) - 8, 127 + MIN_SCALE_EXPONENT) << 23;
  return load<float>(&bits);
}

// The squared error of storing the magnitudes with that scale. They are whole vectors, in units of 1 / ERROR_STEPS.
int32_t squared_error(const float* magnitudes, float scale, Index count) {
  const float inverse = 1 / scale;
  const Floats least_normal = splat(ERROR_STEPS * 0x1p-6f);
  Ints sums = {};
  for (Index i = 0; i < count; i += LANES) {
    // The mask keeps the product out of a fused multiply-add, which would not round it as the reference does.
    const Floats exact = load_floats(magnitudes + i), scaled = Floats(Words(exact * inverse) & 0x7fffffff);
    // Adding 2^20 times a value's leading bit rounds the value to four bits.
    const Floats leading = Floats(Words(scaled) & 0x7f800000);
    const Floats aligner = Floats(Words(leading > least_normal ? leading : least_normal) + (20 << 23));
    const Ints error = __builtin_convertvector(exact - (scaled + aligner - aligner) * scale, Ints);
    sums += error * error;
  }
  int32_t sum = 0;
  for (int lane = 0; lane < LANES; ++lane) sum += sums[lane];
  return sum;
}

// The factor of a group's `power` that stores it with the least error, as `reference._quantize` picks it.
float best_factor(const float* values, float peak, float power, Index count) {
  float magnitudes[SCALE_GROUP];
  const float unit = ERROR_STEPS / power;
  for (Index i = 0; i < count; ++i) magnitudes[i] = std::abs(values[i]) * unit;
  std::fill(magnitudes + count, magnitudes + round_up(count, LANES), 0.f);
  float best = 1;
  for (int32_t sixteenths = 9, least = INT32_MAX; sixteenths <= 16; ++sixteenths) {
    const float significand = sixteenths / 16.f;
    const float factor = peak / power > FP8_MAX * significand ? 2 * significand : significand;
    const int32_t error = squared_error(magnitudes, factor, count);
    if (error < least) least = error, best = factor;
  }
  return best;
}

// `values` has room for whole vectors.
void quantize(const float* values, float power, float factor, char* to, Index count) {
  const float inverse_power = 1 / power, inverse_factor = 1 / factor;
  uint32_t codes[SCALE_GROUP];
  for (Index i = 0; i < count; i += LANES) {
    const Floats scaled = load_floats(values + i) * inverse_power * inverse_factor;
    const Words code = select(scaled == scaled, round_magnitude<4, 3>(Words(scaled) & 0x7fffffff), Words{} + 0x7f);
    store(codes + i, code | (Words(scaled) >> 24 & 0x80));
  }
  for (Index i = 0; i < count; ++i) to[i] = char(codes[i]);
}

// `to` has room for whole GROUPs.
template <class T>
INLINE void dequantize(const char* codes, float scale, T* to, Index count) {
  for (Index i = 0; i < count; i += GROUP) {
    char last[GROUP] = {};
    Floats values[GROUP_VECTORS];
    E4m3::decode(i + GROUP <= count ? codes + i : static_cast<char*>(std::memcpy(last, codes + i, count - i)), values);
    UNROLL for (Floats& value : values) value = value * E4m3::UNIT * scale;  // UNIT * scale could overflow
    UNROLL for (int n = 0; n < GROUP_VECTORS; n += 2) {
      if constexpr (std::is_same_v<T, float>) {
        store(to + i + n * LANES, values[n]), store(to + i + (n + 1) * LANES, values[n + 1]);
      } else {
        store_factors(to + i + n * LANES, values[n], values[n + 1]);
      }
    }
  }
}

// `scale(g)` is that of group `g`.
template <Index SIZE, class Scale, class T>
INLINE void dequantize_groups(const char* codes, Scale scale, T* to, Index count) {
  Index i = 0;
  for (; i + SIZE <= count; i += SIZE) dequantize(codes + i, scale(i / SIZE), to + i, SIZE);
  if (i < count) dequantize(codes + i, scale(i / SIZE), to + i, count - i);
}

template <class T>
INLINE void dequantize_token(const Cache& cache, Cache::Token token, T* to) {
  const auto power = [&](Index g) { return from_ue8m0(token.scales[g]); };
  const auto scale = [&](Index g) { return load<float>(token.scales + 4 * g); };
  if (cache.compact) return dequantize_groups<COMPACT_SCALE_GROUP>(token.data, power, to, cache.coded);
  dequantize_groups<SCALE_GROUP>(token.data, scale, to, cache.coded);
}

// Calls `visit(row, index, buffer)` for each latent of each slot, once all are known to be in range. The buffer holds a
// row's floats.
template <class Visit>
void for_each_latent(const Cache& cache, const int32_t* slots, Index rows, Visit visit) {
  constexpr Index TASK_ROWS = 16;
  const Index width = cache.rank + cache.rope, latents = cache.latents;
  for (Index token = 0; token < rows / latents; ++token) check_index("slot", slots[token], cache.slots);
  parallel(ceil_div(rows, TASK_ROWS), workers_for(rows * width * ELEMENT_COST), [&](Tasks& tasks) {
    float* buffer;
    scratch({{&buffer, padded_stride(width)}});
    for (Index task; tasks.take(task);) {
      for (Index row = task * TASK_ROWS; row < std::min(rows, (task + 1) * TASK_ROWS); ++row)
        visit(row, cache.index(slots[row / latents], row % latents), buffer);
    }
  });
}

}  // namespace

Cache::Token Cache::at(Index index) const {
  if (!compact) return {data + index * stride, data + index * stride + scale_offset};
  char* row = data + index / row_slots * stride;
  return {row + index % row_slots * data_bytes, row + scale_offset + index % row_slots * scale_bytes};
}

void Cache::read(Index index, float* to) const {
  const Token token = at(index);
  dequantize_token(*this, token, to);
  to_floats(type, token.data + plain_offset, to + coded, rank + rope - coded);
}

// This rounds nothing that `write` stored: a code and its scale have eight significant bits between them.
void Cache::read_pairs(Index index, float* to) const {
  const Token token = at(index);
  auto* values = reinterpret_cast<BFloat16*>(to);
  dequantize_token(*this, token, values);
  std::memcpy(values + coded, token.data + plain_offset, (rank + rope - coded) * sizeof(BFloat16));
}

void Cache::write(Index index, const float* from) const {
  const Token token = at(index);
  const Index group = compact ? COMPACT_SCALE_GROUP : SCALE_GROUP;
  if (coded && !compact) std::memset(token.data + coded, 0, data_bytes - coded);  // the padding
  for (Index g = 0, i = 0; i < coded; ++g, i += group) {
    const Index count = std::min(group, coded - i);
    const float peak = peak_of(from + i, count), power = power_for(peak);
    const float factor = !compact && std::isfinite(peak) ? best_factor(from + i, peak, power, count) : 1;
    quantize(from + i, power, factor, token.data + i, count);
    if (compact) {
      token.scales[g] = char(load<uint32_t>(&power) >> 23);
    } else {
      store(token.scales + 4 * g, power * factor);
    }
  }
  from_floats(type, from + coded, token.data + plain_offset, rank + rope - coded);
}

void Cache::prefetch(Index index) const {
  const Token token = at(index);
  prefetch_bytes(token.data, data_bytes);
  prefetch_bytes(token.scales, scale_bytes);
}

void write_cache(const Cache& cache, const Array& latent, const Array& rope, const int32_t* slots) {
  for_each_latent(cache, slots, latent.rows, [&](Index row, Index index, float* values) {
    latent.read(row, 0, values);
    rope.read(row, 0, values + cache.rank);
    cache.write(index, values);
  });
}

void read_cache(const Cache& cache, const int32_t* slots, const Array& out) {
  for_each_latent(cache, slots, out.rows, [&](Index row, Index index, float* values) {
    if (cache.coded) {
      cache.read(index, values);
      out.write(row, 0, values);
    } else {
      std::memcpy(out.at(row), cache.at(index).data, out.width * size_of(cache.type));
    }
  });
}

}  // namespace mixpass
