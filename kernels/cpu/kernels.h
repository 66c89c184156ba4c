// The kernels, on plain memory, so that only ops.cpp pays for torch's headers. `interface.py` has their contract.
// ops.cpp checks shapes and types; the kernels check the indices that they follow.
#pragma once

#include <cstdint>
#include <optional>

namespace mixpass {

using Index = int64_t;

constexpr Index ceil_div(Index size, Index unit) { return (size + unit - 1) / unit; }
constexpr Index round_up(Index size, Index unit) { return ceil_div(size, unit) * unit; }

enum class Type { F32, BF16, F16 };

constexpr Index size_of(Type type) { return type == Type::F32 ? 4 : 2; }

void to_floats(Type type, const void* from, float* to, Index count);
void from_floats(Type type, const float* from, void* to, Index count);

// [rows, heads, width] with a contiguous last dimension. Strides are in bytes.
struct Array {
  char* data;
  Type type;
  Index rows, heads, width, row_stride, head_stride;

  char* at(Index row, Index head = 0) const { return data + row * row_stride + head * head_stride; }
  void read(Index row, Index head, float* to) const { to_floats(type, at(row, head), to, width); }
  void write(Index row, Index head, const float* from) const { from_floats(type, from, at(row, head), width); }
};

// A stack of [out, in] matrices. `stride` bytes part their rows or, if `transposed`, their columns.
struct Weights {
  const char* data;
  Type type;
  Index count, out, in, matrix_stride, stride;
  bool transposed;
};

// `layout.CacheLayout` with its tensor. `type` is the workspace's; offsets and `stride` are in bytes.
struct Cache {
  char* data;
  Type type;
  Index slots, stride, row_bytes, rank, rope;
  bool quantized;
  Index scale_offset, rope_offset;

  char* at(Index slot) const { return data + slot * stride; }
  void read(Index slot, float* to) const;
};

struct Rows {
  const int32_t *query_starts, *lengths;
  Index requests, window;
  bool sparse;
  const int32_t* indices;
  Index top_k;
};

struct Attention {
  Array query, query_rope, out;
  float* lse;
  Rows rows;
  float scale;
};

struct PagedKeys {
  Cache cache;
  const int32_t* page_table;
  Index pages, page_size;
};

struct WorkspaceKeys {
  Array keys, rope;
  std::optional<Array> values;
  const int32_t* starts;
};

constexpr Index SCALE_GROUP = 128;

void write_cache(const Cache& cache, const Array& latent, const Array& rope, const int32_t* slots);
void read_cache(const Cache& cache, const int32_t* slots, const Array& out);
void decode(const Attention& attention, const PagedKeys& keys);
void prefill(const Attention& attention, const WorkspaceKeys& keys);
// Head `h` of `x` times matrix `h`. `bias` may be null.
void head_linear(const Array& x, const Weights& weights, const char* bias, const Array& out);
void routed_linear(const Array& x, const Weights& weights, const int64_t* experts, const Array& out);

[[noreturn]] void throw_out_of_range(const char* name, Index index, Index size);

inline void check_index(const char* name, Index index, Index size) {
  if (index < 0 || index >= size) throw_out_of_range(name, index, size);
}

}  // namespace mixpass
