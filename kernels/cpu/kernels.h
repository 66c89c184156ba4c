// The kernels, on plain memory, so that only ops.cpp pays for torch's headers. `interface.py` has their contract.
// ops.cpp checks shapes and types; the kernels check the indices that they follow.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace mixpass {

using Index = int64_t;

constexpr Index ceil_div(Index size, Index unit) { return (size + unit - 1) / unit; }
constexpr Index round_up(Index size, Index unit) { return ceil_div(size, unit) * unit; }

[[noreturn]] void throw_out_of_range(const char* name, Index index, Index size);

inline void check_index(const char* name, Index index, Index size) {
  if (index < 0 || index >= size) throw_out_of_range(name, index, size);
}

// PAIR is two neighbouring bf16 values, which the kernels move about as one float. No tensor has it.
enum class Type { F32, BF16, F16, PAIR };

constexpr Index size_of(Type type) { return type == Type::BF16 || type == Type::F16 ? 2 : 4; }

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
  Array as_pairs() const { return {data, Type::PAIR, rows, heads, width / 2, row_stride, head_stride}; }
};

// In the order of `weights.CODES` and `weights.SCALE_DTYPES`.
enum class Code { UINT4B8, E2M1, UINT8B128, INT8, E4M3 };
enum class ScaleType { F32, BF16, F16, E8M0 };

constexpr Index bits_of(Code code) { return code == Code::UINT4B8 || code == Code::E2M1 ? 4 : 8; }
constexpr Index size_of(ScaleType type) { return type == ScaleType::F32 ? 4 : type == ScaleType::E8M0 ? 1 : 2; }

constexpr Index GROUP = 32;      // codes that the kernels unpack at once
constexpr Index TILE_ROWS = 16;  // of a weight, that are interleaved

// A `weights.WeightFormat` with its scales. Strides are in bytes.
struct Packing {
  Code code;
  ScaleType scale_type;
  Index height, width, parts;
  bool interleaved;
  const char* scales;
  Index matrix_stride, stride;

  // Whether a row is whole GROUPs with one scale each, as in every released checkpoint.
  bool grouped(Index inputs) const { return inputs % GROUP == 0 && (width % GROUP == 0 || width >= inputs); }
};

// A stack of [out, in] matrices. `stride` bytes part their rows or, if `transposed`, their columns.
struct Weights {
  const char* data;
  Type type;
  Index count, out, in, matrix_stride, stride;
  bool transposed;
  std::optional<Packing> packing = {};  // if so, `data` holds codes, and `type` is that of the activations
  bool invariant = false;               // whether a row's sums must have one order, whatever the other rows
};

struct Projection {
  Weights weights;
  const char* bias;  // may be null
  Array out;
};

// A `layout.Layout` with its tensor. A token's data are `coded` e4m3 values and, from `plain_offset`, the rest in
// `type`, which is the workspace's too. Offsets and `stride` are in bytes. The methods take the `index` of one latent.
struct Cache {
  struct Token {
    char *data, *scales;
  };

  char* data;
  Type type;
  bool compact;
  Index slots, stride, rank, rope, coded;
  Index data_bytes, plain_offset, scale_offset;  // the scales' is from the start of the tensor's row
  Index row_slots = 1, scale_bytes = 0;          // a compact row has each slot's data, then each slot's scales
  Index latents = 1;

  Index index(Index slot, Index latent) const { return slot * latents + latent; }
  Token at(Index index) const;
  void read(Index index, float* to) const;           // `to` has room for a multiple of 32
  void read_pairs(Index index, float* to) const;     // if `type` is bf16
  void write(Index index, const float* from) const;  // `from` has room for whole vectors
  void prefetch(Index index) const;
};

struct Rows {
  const int32_t *query_starts, *lengths;
  Index requests, window;
  bool sparse;
  const int32_t* indices;
  Index top_k, lists = 1;  // A row has one list, or one for each latent.
};

struct Attention {
  Array query, query_rope, out;
  float* lse;
  Rows rows;
  float scale, softcap;
  bool invariant = false;  // as in `Weights`
};

struct PagedKeys {
  Cache cache;
  const int32_t* page_table;
  Index requests, pages, page_size;

  Index slot(Index request, Index position) const {
    const uint32_t size = page_size, page = uint32_t(position) / size;  // 64-bit division is slow
    check_index("page table column", page, pages);
    const Index found = page_table[request * pages + page] * page_size + uint32_t(position) % size;
    check_index("slot", found, cache.slots);
    return found;
  }
};

struct WorkspaceKeys {
  Array keys, rope;
  std::optional<Array> values;
  const int32_t* starts;
};

struct Indexer {
  Array query, weights, out;
  const int32_t *requests, *counts;
};

// A counting sort of some picks of experts. It leaves out those of an expert that is not in the stack.
struct Routing {
  std::vector<Index> starts, order;  // Expert `e` has the picks `order[starts[e]]` up to `order[starts[e + 1]]`.

  Routing(const int64_t* experts, Index count, Index expert_count);
};

enum class Activation { SILU, GELU_TANH, GELU, RELU };  // in the order of `interface.ACTIVATIONS`

struct Experts {
  Weights gate_up, down;
  Activation activation;
  float limit;
};

// Each token's experts and their weights, both [tokens, top_k].
struct Picks {
  const int64_t* experts;
  const float* weights;
  Index top_k;
};

constexpr Index SCALE_GROUP = 128, COMPACT_SCALE_GROUP = 64;

void write_cache(const Cache& cache, const Array& latent, const Array& rope, const int32_t* slots);
void read_cache(const Cache& cache, const int32_t* slots, const Array& out);
void decode(const Attention& attention, const PagedKeys& keys);
void prefill(const Attention& attention, const WorkspaceKeys& keys);
void index_scores(const Indexer& indexer, const PagedKeys& keys);
// Head `h` of `x` times matrix `h` of each projection. Only a lone one may be transposed.
void head_linear(const Array& x, std::vector<Projection> projections);
// A row for each of the sorted picks. It reads `x[sources[i]]` and writes `out[targets[i]]`, or row `i` if one is null.
void grouped_linear(const Array& x, const Weights& weights, const Routing& routing, const Index* sources,
                    const Index* targets, const Array& out);
void fused_experts(const Array& x, const Picks& picks, const Experts& experts, const Array& out);
void routed_linear(const Array& x, const Weights& weights, const int64_t* experts, const Array& out);
// `out` has the rows of all matrices.
void dequantize(const Weights& weights, const Array& out);
void quantize(const Array& weight, Index bits, char* codes, const Array& scales);
int64_t checksum(const uint32_t* words, Index count);

}  // namespace mixpass
