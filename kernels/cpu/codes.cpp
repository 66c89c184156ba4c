// Packed weights as floats: widened for the plain tiles, or in registers for a few rows.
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
  // e4m3 goes through memory as fp16. Done some groups ahead, that is no part of the chain that the products wait for.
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
      Kind::widen(codes, values);
    }
    UNROLL for (int i = 0; i < ROWS; ++i) {
      Floats sum = values[0] * load_floats(inputs + i * x.stride);
      UNROLL for (int n = 1; n < GROUP_VECTORS; ++n) sum += values[n] * load_floats(inputs + i * x.stride + n * LANES);
      sums[i] += sum * scales[g];
    }
  }
  return totals(sums) * Kind::UNIT;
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

INLINE float PackedMatrix::scale(const char* scales, Index block) const {
  if (packing_.scale_type == ScaleType::F32) return load<float>(scales + 4 * block);
  if (packing_.scale_type == ScaleType::E8M0) return from_ue8m0(scales[block]);
  const Shorts bits = Shorts{} + load<uint16_t>(scales + 2 * block);
  return (packing_.scale_type == ScaleType::F16 ? from_half(bits) : Floats(mixpass::widen(bits) << 16))[0];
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
  const auto convert = [&](auto vector_at) __attribute__((always_inline)) {
    // The last vector overlaps the one before it.
    for (Index i = 0; i < count - LANES; i += LANES) store(to + i, vector_at(i));
    store(to + count - LANES, vector_at(count - LANES));
  };
  if (count < LANES) {
    for (Index i = 0; i < count; ++i) to[i] = scale(own, i);
  } else if (packing_.scale_type == ScaleType::BF16) {
    convert([&](Index i) { return load_floats(reinterpret_cast<const BFloat16*>(own) + i); });
  } else if (packing_.scale_type == ScaleType::E8M0) {
    convert([&](Index i) { return from_ue8m0(load_unsigned(own + i)); });
  } else {
    to_floats(packing_.scale_type == ScaleType::F32 ? Type::F32 : Type::F16, own, to, count);
  }
}

void PackedMatrix::read_scale_columns(Index first, Index rows, Floats* to) const {
  const Index count = groups(), stride = packing_.stride;
  const Index blocks = packing_.width == GROUP ? count : ceil_div(weights_.in, packing_.width);
  // Transposes 16 bytes of each row at a time. The last of them may overlap those before.
  const auto transpose_words = [&](auto per_word, auto convert) __attribute__((always_inline)) {
    const char* own = scales(first);
    for (Index done = 0; done < blocks; done += 4 * per_word) {
      const Index block = std::min(done, blocks - 4 * per_word);
      Words words[4];
      load_across(own + block * 4 / per_word, stride, words);
      UNROLL for (int n = 0; n < 4 * per_word; ++n) {
        to[block + n] = convert(words[n / per_word] >> n % per_word * (32 / per_word));
      }
    }
  };
  if (rows < LANES || packing_.height > 1 || stride < 16) {
    std::fill_n(to, blocks, Floats{});
    for (Index lane = 0; lane < rows; ++lane) {
      for (Index block = 0; block < blocks; ++block) to[block][lane] = scale(scales(first + lane), block);
    }
  } else if (packing_.scale_type == ScaleType::BF16) {
    transpose_words(std::integral_constant<int, 2>{}, [](Words bits) { return Floats(bits << 16); });
  } else if (packing_.scale_type == ScaleType::F16) {
    transpose_words(std::integral_constant<int, 2>{}, [](Words bits) { return from_half(narrow(bits)); });
  } else if (packing_.scale_type == ScaleType::E8M0) {
    transpose_words(std::integral_constant<int, 4>{}, [](Words bits) { return from_ue8m0(Ints(bits & 255)); });
  } else {
    transpose_words(std::integral_constant<int, 1>{}, [](Words bits) { return Floats(bits); });
  }
  for (Index block = blocks - 1; blocks < count && block >= 0; --block) {
    const Index span = ceil_div(packing_.width, GROUP);
    std::fill(to + block * span, to + std::min(count, (block + 1) * span), Floats(to[block]));
  }
}

void PackedMatrix::widen(Index row, Index first, Index count, float* to) const {
  constexpr Index BATCH = 64;  // of groups
  const bool grouped = packing_.grouped(weights_.in);
  with_code(code(), [&](auto kind) {
    using Kind = decltype(kind);
    constexpr Index BYTES = GROUP * Kind::BITS / 8;
    const char* from = codes(row) + first / GROUP * BYTES;
    const auto widen_group = [&](const char* group, float scale, float* values_to) __attribute__((always_inline)) {
      Floats values[GROUP_VECTORS];
      Kind::widen(group, values);
      UNROLL for (int n = 0; n < GROUP_VECTORS; ++n) store(values_to + n * LANES, values[n] * (scale * Kind::UNIT));
    };
    for (Index done = 0, whole = count / GROUP; done < whole; done += BATCH) {
      float batch[BATCH];
      const Index groups = std::min(BATCH, whole - done);
      grouped ? read_scales(row, first / GROUP + done, groups, batch) : std::fill(batch, batch + groups, 1.f);
      for (Index g = 0; g < groups; ++g) widen_group(from + (done + g) * BYTES, batch[g], to + (done + g) * GROUP);
    }
    if (const Index rest = count % GROUP) {
      char last[BYTES] = {};
      std::memcpy(last, from + count / GROUP * BYTES, rest * Kind::BITS / 8);
      widen_group(last, 1, to + count - rest);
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
  return {codes(row), scales(row), ceil_div(rows * stride(), iterations), scale_bytes};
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
        PackedMatrix(weights, row / weights.out).widen(row % weights.out, 0, out.width, values);
        out.write(row, 0, values);
      }
    }
  });
}

}  // namespace mixpass
