// Packed weights as floats: upcast for the plain tiles, or in registers for a few rows.
#include "codes.h"

#include <algorithm>

#include "threads.h"

namespace mixpass {
namespace {

template <class Kind, int ROWS>
__attribute__((noinline)) Quad dot_row(Matrix x, const char* codes, const float* scales, Index groups) {
  constexpr int BYTES = GROUP * Kind::BITS / 8;
  Floats sums[ROWS] = {};
  const float* inputs = x.data;
  // e4m3 goes through memory as fp16. Done some groups ahead, that is no part of the chain that the sums wait for.
  constexpr Index AHEAD = std::is_same_v<Kind, E4m3> ? 8 : 0;
  alignas(64) Float16 halves[AHEAD + 1][GROUP];
  for (Index g = 0; g < std::min(AHEAD, groups); ++g) E4m3::to_halves(codes + g * BYTES, halves[g]);
  _Pragma("GCC unroll 2") for (Index g = 0; g < groups; ++g, codes += BYTES, inputs += GROUP) {
    prefetch_stream(codes);
    Floats values[GROUP_VECTORS];
    if constexpr (AHEAD > 0) {
      E4m3::from_halves(halves[g & (AHEAD - 1)], values);
      if (g + AHEAD < groups) E4m3::to_halves(codes + AHEAD * BYTES, halves[g & (AHEAD - 1)]);
    } else {
      Kind::decode(codes, values);
    }
    UNROLL for (int i = 0; i < ROWS; ++i) {
      Floats sum = values[0] * load_floats(inputs + i * x.stride);
      UNROLL for (int n = 1; n < GROUP_VECTORS; ++n) sum += values[n] * load_floats(inputs + i * x.stride + n * LANES);
      sums[i] += sum * scales[g];
    }
  }
  return totals(sums) * Kind::UNIT;
}

// Copies `count` items of `size` bytes, which lie so many items apart on each side.
void copy_items(const char* from, Index from_step, char* to, Index to_step, Index count, Index size) {
  const auto copy = [&](auto item) {
    using Item = decltype(item);
    for (Index i = 0; i < count; ++i) {
      store(to + i * to_step * sizeof(Item), load<Item>(from + i * from_step * sizeof(Item)));
    }
  };
  size == 4 ? copy(uint32_t{}) : size == 2 ? copy(uint16_t{}) : copy(uint8_t{});
}

const char* row_of_tile(const char* tile, Index row, Index bytes, Index size, std::vector<char>& room) {
  room.resize(bytes);
  copy_items(tile + row * size, TILE_ROWS, room.data(), 1, bytes / size, size);
  return room.data();
}

}  // namespace

PackedMatrix::PackedMatrix(const Weights& weights, Index matrix)
    : weights_(weights),
      packing_(*weights.packing),
      codes_(weights.data + matrix * weights.matrix_stride),
      scales_(packing_.scales + matrix * packing_.matrix_stride) {}

Index PackedMatrix::block_row(Index row) const {
  const uint32_t part = weights_.out / packing_.parts, height = packing_.height;  // 64-bit division is slow
  return uint32_t(row) / part * ((part + height - 1) / height) + uint32_t(row) % part / height;
}

Tile PackedMatrix::tile(Index first_row, char* room) const {
  if (is_interleaved(first_row)) return {stored_codes(first_row), stored_scales(first_row)};
  const Index count = std::min(TILE_ROWS, rows() - first_row), stride = weights_.stride;
  const Index size = size_of(packing_.scale_type);
  char* scales = room + TILE_ROWS * stride;
  if (count < TILE_ROWS) std::memset(room, 0, tile_bytes());
  Index row = 0;
  for (; row + LANES <= count; row += LANES) {
    const char* from = stored_codes(first_row + row);
    for (Index byte = 0; byte < stride; byte += 16) {
      prefetch_bytes(from + TILE_ROWS * stride + byte * LANES, 16 * LANES);
      Words words[4];
      load_across(from + byte, stride, words);
      UNROLL for (int j = 0; j < 4; ++j) store(room + (byte + 4 * j) * TILE_ROWS + 4 * row, words[j]);
    }
  }
  for (; row < count; ++row) copy_items(stored_codes(first_row + row), 1, room + 4 * row, TILE_ROWS, stride / 4, 4);
  for (row = 0; row < count; ++row) {
    copy_items(stored_scales(first_row + row), 1, scales + row * size, TILE_ROWS, packing_.stride / size, size);
  }
  return {room, scales};
}

const char* PackedMatrix::codes(Index row) const {
  if (!is_interleaved(row)) return stored_codes(row);
  thread_local std::vector<char> room;
  return row_of_tile(stored_codes(row - row % TILE_ROWS), row % TILE_ROWS, weights_.stride, 4, room);
}

const char* PackedMatrix::scales(Index row) const {
  if (!is_interleaved(row)) return stored_scales(row);
  thread_local std::vector<char> room;
  const Index size = size_of(packing_.scale_type);
  return row_of_tile(stored_scales(row - row % TILE_ROWS), row % TILE_ROWS, packing_.stride, size, room);
}

INLINE float PackedMatrix::scale(const char* scales, Index block) const {
  if (packing_.scale_type == ScaleType::F32) return load<float>(scales + 4 * block);
  if (packing_.scale_type == ScaleType::E8M0) return from_ue8m0(scales[block]);
  const Shorts bits = Shorts{} + load<uint16_t>(scales + 2 * block);
  return (packing_.scale_type == ScaleType::F16 ? from_half(bits) : Floats(zero_extend(bits) << 16))[0];
}

void PackedMatrix::read_scales(Index row, Index first, Index count, float* to) const {
  const char* own = scales(row);
  if (packing_.width != GROUP) {
    const Index span = ceil_div(packing_.width, GROUP);
    for (Index i = 0, block = first ? first / span : 0; i < count; ++block) {
      const float shared = scale(own, block);
      for (const Index end = std::min(count, (block + 1) * span - first); i < end; ++i) to[i] = shared;
    }
    return;
  }
  own += first * size_of(packing_.scale_type);
  const Index size = size_of(packing_.scale_type);
  if (count < LANES) {
    for (Index i = 0; i < count; ++i) to[i] = scale(own, i);
    return;
  }
  // The last vector overlaps the one before it.
  for (Index i = 0; i < count - LANES; i += LANES) store(to + i, load_scales(packing_.scale_type, own + i * size));
  store(to + count - LANES, load_scales(packing_.scale_type, own + (count - LANES) * size));
}

void PackedMatrix::dequantize(Index row, Index first, Index count, float* to) const {
  constexpr Index BATCH = 64;  // of groups
  const bool grouped = packing_.grouped(weights_.in);
  with_code(code(), [&](auto kind) {
    using Kind = decltype(kind);
    constexpr Index BYTES = GROUP * Kind::BITS / 8;
    const char* from = codes(row) + first / GROUP * BYTES;
    const auto dequantize_group = [&](const char* group, float scale, float* values_to) __attribute__((always_inline)) {
      Floats values[GROUP_VECTORS];
      Kind::decode(group, values);
      UNROLL for (int n = 0; n < GROUP_VECTORS; ++n) store(values_to + n * LANES, values[n] * (scale * Kind::UNIT));
    };
    for (Index done = 0, whole = count / GROUP; done < whole; done += BATCH) {
      float batch[BATCH];
      const Index groups = std::min(BATCH, whole - done);
      grouped ? read_scales(row, first / GROUP + done, groups, batch) : std::fill(batch, batch + groups, 1.f);
      for (Index g = 0; g < groups; ++g) dequantize_group(from + (done + g) * BYTES, batch[g], to + (done + g) * GROUP);
    }
    if (const Index rest = count % GROUP) {
      char last[BYTES] = {};
      std::memcpy(last, from + count / GROUP * BYTES, rest * Kind::BITS / 8);
      dequantize_group(last, 1, to + count - rest);
    }
  });
  if (grouped) return;
  const char* own = scales(row);
  for (Index i = 0, block = first / packing_.width; i < count; ++block) {
    const float shared = scale(own, block);
    for (const Index end = std::min(count, (block + 1) * packing_.width - first); i < end; ++i) to[i] *= shared;
  }
}

Prefetcher PackedMatrix::prefetcher(Index row, Index rows, Index iterations) const {
  const Index scale_bytes = packing_.height == 1 ? ceil_div(rows * packing_.stride, iterations) : 0;
  return {stored_codes(row), stored_scales(row), ceil_div(rows * weights_.stride, iterations), scale_bytes};
}

void packed_dot(Matrix x, const PackedMatrix& weights, Index first, Matrix c, Index rows, Index columns, Index depth,
                float* scales) {
  const Index groups = depth / GROUP;
  with_code(weights.code(), [&](auto kind) {
    with_constant<PACKED_DOT_ROWS>(rows, [&](auto tile_rows) {
      for (Index j = 0; j < columns; ++j) {
        weights.stream_scales(first + j, j > 0, scales);
        const Quad sums =
            dot_row<decltype(kind), decltype(tile_rows)::value>(x, weights.codes(first + j), scales, groups);
        for (int i = 0; i < tile_rows; ++i) c[i][j] = sums[i];
      }
    });
  });
}

void dequantize(const Weights& weights, const Array& out) {
  constexpr Index TASK_ROWS = 16, WEIGHT_COST = 8;
  parallel(ceil_div(out.rows, TASK_ROWS), workers_for(out.rows * out.width * WEIGHT_COST), [&](Tasks& tasks) {
    float* values;
    scratch({{&values, padded_stride(out.width)}});
    for (Index task; tasks.take(task);) {
      for (Index row = task * TASK_ROWS; row < std::min(out.rows, (task + 1) * TASK_ROWS); ++row) {
        PackedMatrix(weights, row / weights.out).dequantize(row % weights.out, 0, out.width, values);
        out.write(row, 0, values);
      }
    }
  });
}

}  // namespace mixpass
