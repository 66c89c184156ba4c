// The cache's rows, as `layout.py` lays them out.
#include <algorithm>
#include <cmath>

#include "simd.h"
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
    // The mask keeps the product out of a fused multiply-add, which would not round it as the twin does.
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

INLINE void dequantize(const char* codes, float scale, float* to, Index count) {
  // Moved up by 7 bits, an e4m3 code is the fp16 of its value over 256, subnormals too. That leaves a copy of the sign
  // in the exponent's top bit. The XOR clears it, or sets it for the NaN code, which alone carries into it.
  Float16 halves[SCALE_GROUP];
  for (Index i = 0; i < count; ++i) {
    const uint16_t moved = int8_t(codes[i]) * 128;
    halves[i] = Float16(moved ^ ((moved + 128) & 0x4000));
  }
  // 256 * scale could overflow.
  const auto values = [&](Index i) { return load_floats(halves + i) * 256.f * scale; };
  Index i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, values(i));
  if (i == count) return;
  std::fill(halves + count, halves + i + LANES, Float16{});
  const Floats rest = values(i);
  std::memcpy(to + i, &rest, (count - i) * sizeof(float));
}

// Calls `visit(token, buffer)` for each slot, once all are known to be in range. The buffer holds a token's floats.
template <class Visit>
void for_each_token(const Cache& cache, const int32_t* slots, Index tokens, Visit visit) {
  constexpr Index TASK_TOKENS = 16;
  const Index width = cache.rank + cache.rope;
  for (Index token = 0; token < tokens; ++token) check_index("slot", slots[token], cache.slots);
  parallel(ceil_div(tokens, TASK_TOKENS), workers_for(tokens * width * ELEMENT_COST), [&](Tasks& tasks) {
    float* buffer;
    scratch({{&buffer, width}});
    for (Index task; tasks.take(task);) {
      const Index end = std::min(tokens, (task + 1) * TASK_TOKENS);
      for (Index token = task * TASK_TOKENS; token < end; ++token) visit(token, buffer);
    }
  });
}

}  // namespace

void Cache::read(Index slot, float* to) const {
  const char* row = at(slot);
  if (!quantized) return to_floats(type, row, to, rank + rope);
  const auto scale = [&](Index i) { return load<float>(row + scale_offset + i / SCALE_GROUP * sizeof(float)); };
  Index i = 0;
  for (; i + SCALE_GROUP <= rank; i += SCALE_GROUP) dequantize(row + i, scale(i), to + i, SCALE_GROUP);
  if (i < rank) dequantize(row + i, scale(i), to + i, rank - i);
  to_floats(type, row + rope_offset, to + rank, rope);
}

void write_cache(const Cache& cache, const Array& latent, const Array& rope, const int32_t* slots) {
  for_each_token(cache, slots, latent.rows, [&](Index token, float* values) {
    char* row = cache.at(slots[token]);
    latent.read(token, 0, values);
    rope.read(token, 0, values + cache.rank);
    if (!cache.quantized) return from_floats(cache.type, values, row, cache.rank + cache.rope);
    std::memset(row + cache.rank, 0, cache.row_bytes - cache.rank);
    for (Index i = 0; i < cache.rank; i += SCALE_GROUP) {
      const Index count = std::min(SCALE_GROUP, cache.rank - i);
      const float peak = peak_of(values + i, count), power = power_for(peak);
      const float factor = std::isfinite(peak) ? best_factor(values + i, peak, power, count) : 1;
      store(row + cache.scale_offset + i / SCALE_GROUP * sizeof(float), power * factor);
      quantize(values + i, power, factor, row + i, count);
    }
    from_floats(cache.type, values + cache.rank, row + cache.rope_offset, cache.rope);
  });
}

void read_cache(const Cache& cache, const int32_t* slots, const Array& out) {
  for_each_token(cache, slots, out.rows, [&](Index token, float* values) {
    if (cache.quantized) {
      cache.read(slots[token], values);
      out.write(token, 0, values);
    } else {
      std::memcpy(out.at(token), cache.at(slots[token]), cache.row_bytes);
    }
  });
}

}  // namespace mixpass
