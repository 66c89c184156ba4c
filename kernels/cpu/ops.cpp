// The torch ops: they check their arguments, allocate the results and call the kernels.
#include <torch/library.h>

#include "kernels.h"
#include "recording.h"

namespace mixpass {

void throw_out_of_range(const char* name, Index index, Index size) {
  C10_THROW_ERROR(IndexError, c10::str(name, " ", index, " is out of range: there are ", size));
}

namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Shape = c10::IntArrayRef;

constexpr Index ANY = -1;
constexpr size_t FORMAT_NUMBERS = 5;

void check_shape(const char* name, const Tensor& tensor, Shape shape) {
  TORCH_CHECK_VALUE(tensor.dim() == Index(shape.size()), name, " must have ", shape.size(), " dimensions, not shape ",
                    tensor.sizes());
  for (size_t i = 0; i < shape.size(); ++i) {
    TORCH_CHECK_VALUE(shape[i] == ANY || shape[i] == tensor.size(i), name, " must have size ", shape[i],
                      " in dimension ", i, ", not shape ", tensor.sizes());
  }
}

void check_dtype(const char* name, const Tensor& tensor, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(tensor.scalar_type() == dtype, name, " must have dtype ", dtype, ", not ", tensor.scalar_type());
}

Type type_of(const char* name, const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  if (dtype == at::kFloat) return Type::F32;
  if (dtype == at::kBFloat16) return Type::BF16;
  TORCH_CHECK_VALUE(dtype == at::kHalf, name, " must have dtype float32, bfloat16 or float16, not ", dtype);
  return Type::F16;
}

bool has_unit_stride(const Tensor& tensor, Index dim) {
  return tensor.stride(dim) == 1 || tensor.size(dim) == 1 || tensor.numel() == 0;
}

Index byte_stride(const Tensor& tensor, Index dim) { return tensor.stride(dim) * tensor.element_size(); }

// The start of a tensor of that shape whose last dimension is contiguous.
char* data_of(const char* name, const Tensor& tensor, Shape shape) {
  check_shape(name, tensor, shape);
  TORCH_CHECK_VALUE(has_unit_stride(tensor, -1), name, " must have a last stride of 1, not strides ", tensor.strides());
  return static_cast<char*>(tensor.data_ptr());
}

// Of [rows, width] or [rows, heads, width].
Array array_of(const char* name, const Tensor& tensor, Shape shape) {
  char* data = data_of(name, tensor, shape);
  const bool heads = shape.size() == 3;
  return {data,
          type_of(name, tensor),
          tensor.size(0),
          heads ? tensor.size(1) : 1,
          tensor.size(-1),
          byte_stride(tensor, 0),
          heads ? byte_stride(tensor, 1) : 0};
}

template <class T = int32_t>
const T* indices_of(const char* name, const Tensor& tensor, Shape shape) {
  check_shape(name, tensor, shape);
  check_dtype(name, tensor, c10::CppTypeToScalarType<T>::value);
  TORCH_CHECK_VALUE(tensor.is_contiguous(), name, " must be contiguous, not of strides ", tensor.strides());
  return static_cast<const T*>(tensor.const_data_ptr());
}

// Of [out, in] or [count, out, in]. Activations in fp32 may meet a weight in half precision, as a router's do.
Weights weights_of(const Tensor& weight, const Tensor& x, Shape shape) {
  check_shape("weight", weight, shape);
  if (x.scalar_type() != at::kFloat) check_dtype("weight", weight, x.scalar_type());
  const bool stacked = shape.size() == 3, transposed = !has_unit_stride(weight, -1);
  TORCH_CHECK_VALUE(!transposed || has_unit_stride(weight, -2), "one of weight's last two strides must be 1, not ",
                    weight.strides());
  return {static_cast<const char*>(weight.const_data_ptr()),
          type_of("weight", weight),
          stacked ? weight.size(0) : 1,
          weight.size(-2),
          weight.size(-1),
          stacked ? byte_stride(weight, 0) : 0,
          byte_stride(weight, transposed ? -1 : -2),
          transposed};
}

// `format` has the numbers of a Code and a ScaleType, a block's height and width, and the parts.
Weights packed_weights_of(const Tensor& codes, const Tensor& scales, Shape format, Type type, Index dims,
                          Index inputs) {
  TORCH_CHECK_VALUE(format.size() == FORMAT_NUMBERS && 0 <= format[0] && format[0] <= Index(Code::E4M3) &&
                        0 <= format[1] && format[1] <= Index(ScaleType::E8M0) && format[2] > 0 && format[3] > 0 &&
                        format[4] > 0,
                    "there is no weight format ", format);
  const Code code = Code(format[0]);
  const ScaleType scale_type = ScaleType(format[1]);
  const Index height = format[2], width = format[3], parts = format[4], per_byte = 8 / bits_of(code);
  const bool interleaved = codes.scalar_type() == at::kShort;
  const Index size = interleaved ? 2 : 1;
  TORCH_CHECK_VALUE(codes.dim() == dims && codes.element_size() == size && codes.size(-1) * size * per_byte == inputs,
                    "a packed weight must be bytes in ", dims, " dimensions that hold ", inputs, " codes a row, not ",
                    codes.scalar_type(), " of shape ", codes.sizes());
  const Index count = dims == 3 ? codes.size(0) : 1, outputs = codes.size(-2);
  TORCH_CHECK_VALUE(outputs % parts == 0, "a weight of ", outputs, " outputs cannot have ", parts, " equal parts");
  const Index shape[] = {count, parts * ceil_div(outputs / parts, height), ceil_div(inputs, width)};
  check_shape("scales", scales, Shape(shape).slice(3 - dims));
  TORCH_CHECK_VALUE(Index(scales.element_size()) == size_of(scale_type), "each of the scales must take ",
                    size_of(scale_type), " bytes, unlike ", scales.scalar_type());
  TORCH_CHECK_VALUE(codes.is_contiguous() && scales.is_contiguous(), "codes and scales must be contiguous");
  const Index stride = inputs / per_byte, scale_stride = shape[2] * size_of(scale_type);
  TORCH_CHECK_VALUE(!interleaved || (height == 1 && stride % 4 == 0),
                    "interleaved rows need whole words and scales of their own");
  const Packing packing{code,
                        scale_type,
                        std::min(height, outputs + 1),
                        width,
                        parts,
                        interleaved,
                        static_cast<const char*>(scales.const_data_ptr()),
                        shape[1] * scale_stride,
                        scale_stride};
  return {static_cast<const char*>(codes.const_data_ptr()),
          type,
          count,
          outputs,
          inputs,
          outputs * stride,
          stride,
          false,
          packing};
}

// Of `dims` dimensions, and packed if there are `scales`.
Weights weights_of(const Tensor& weight, const MaybeTensor& scales, Shape format, const Tensor& x, Index dims,
                   Index inputs) {
  if (scales) return packed_weights_of(weight, *scales, format, type_of("x", x), dims, inputs);
  const Index shape[] = {ANY, ANY, inputs};
  return weights_of(weight, x, Shape(shape).slice(3 - dims));
}

Weights with_invariance(bool invariant, Weights weights) {
  weights.invariant = invariant;
  return weights;
}

Cache slot_cache_of(const Tensor& cache, Index rank, Index rope, Index latents, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(latents > 0, "the cache must have at least one latent for each slot, not ", latents);
  TORCH_CHECK_VALUE(rank >= 0 && rope >= 0, "the cache's rank and rope must not be negative: ", rank, ", ", rope);
  const bool quantized = dtype == at::kFloat8_e4m3fn;
  const Index scale_offset = round_up(rank, 16);
  const Index rope_offset = scale_offset + round_up(4 * ceil_div(rank, SCALE_GROUP), 16);
  const Index width = quantized ? rope_offset + round_up(2 * rope, 16) : rank + rope;
  check_dtype("cache", cache, quantized ? at::kByte : dtype);
  return {data_of("cache", cache, {ANY, width}),
          quantized ? Type::BF16 : type_of("cache", cache),
          false,
          cache.size(0) / latents,
          byte_stride(cache, 0),
          rank,
          rope,
          quantized ? rank : 0,
          width * cache.element_size(),
          quantized ? rope_offset : 0,
          quantized ? scale_offset : 0,
          1,
          0,
          latents};
}

void check_page_size(const char* name, Index size) {
  TORCH_CHECK_VALUE(0 < size && size <= INT32_MAX, name, " must be a positive int32, not ", size);
}

Cache compact_cache_of(const Tensor& cache, Index rank, Index tail, Index page_size) {
  TORCH_CHECK_VALUE(0 <= tail && tail <= rank, "the cache's tail must be from 0 to its rank, ", rank, ", not ", tail);
  check_page_size("the layout's page_size", page_size);
  const Index coded = rank - tail, tail_offset = round_up(coded, 16), data_bytes = tail_offset + round_up(2 * tail, 16);
  const Index scale_bytes = round_up(ceil_div(coded, COMPACT_SCALE_GROUP), 8);
  check_dtype("cache", cache, at::kByte);
  return {data_of("cache", cache, {ANY, round_up(page_size * (data_bytes + scale_bytes), 16)}),
          Type::BF16,
          true,
          cache.size(0) * page_size,
          byte_stride(cache, 0),
          rank,
          0,
          coded,
          data_bytes,
          tail_offset,
          page_size * data_bytes,
          page_size,
          scale_bytes};
}

// `sizes` are a layout's rank, rope and latents, and then a CompactLayout's tail and page size.
Cache cache_of(const Tensor& cache, Shape sizes, at::ScalarType dtype) {
  if (sizes.size() == 5) return compact_cache_of(cache, sizes[0], sizes[3], sizes[4]);
  return slot_cache_of(cache, sizes.at(0), sizes.at(1), sizes.at(2), dtype);
}

PagedKeys paged_keys_of(const Cache& cache, const Tensor& page_table, Index requests, Index page_size) {
  check_page_size("page_size", page_size);
  const int32_t* pages = indices_of("page_table", page_table, {requests, ANY});
  return {cache, pages, page_table.size(0), page_table.size(1), page_size};
}

Rows rows_of(const Tensor& query, Index latents, const Tensor& query_starts, const Tensor& lengths, Index window,
             const MaybeTensor& indices) {
  const Index count = query.size(0);
  TORCH_CHECK_VALUE(latents > 0 && query.size(1) % latents == 0, "the query's ", query.size(1),
                    " heads cannot be shared out among keys with ", latents);
  const int32_t* sizes = indices_of("lengths", lengths, {ANY});
  const Index requests = lengths.size(0);
  const int32_t* starts = indices_of("query_starts", query_starts, {requests + 1});
  TORCH_CHECK_VALUE(starts[0] == 0 && starts[requests] == count && std::is_sorted(starts, starts + requests + 1),
                    "query_starts must rise from 0 to the number of query rows, ", count);
  TORCH_CHECK_VALUE(window >= 0, "window must not be negative: ", window);
  if (indices) {
    const bool shared = indices->dim() != 3;
    const int32_t* listed =
        shared ? indices_of("indices", *indices, {count, ANY}) : indices_of("indices", *indices, {count, latents, ANY});
    return {starts, sizes, requests, 0, true, listed, indices->size(-1), shared ? 1 : latents};
  }
  for (Index i = 0; i < requests; ++i) {
    TORCH_CHECK_VALUE(sizes[i] >= 0, "lengths must not be negative: request ", i, " has ", sizes[i]);
  }
  return {starts, sizes, requests, window, false, nullptr, 0};
}

// Allocates attention's results, and has `kernel` fill them.
template <class Kernel>
std::tuple<Tensor, Tensor> attend(const Tensor& query, const Tensor& query_rope, const Rows& rows, double scale,
                                  double softcap, Index key_width, Index rope_width, Index value_width, Kernel kernel) {
  TORCH_CHECK_VALUE(softcap >= 0, "softcap must not be negative: ", softcap);
  const Array queries = array_of("query", query, {ANY, ANY, query.size(2) || !rope_width ? key_width : 0});
  const Array ropes = array_of("query_rope", query_rope, {queries.rows, queries.heads, rope_width});
  Tensor out = empty({queries.rows, queries.heads, value_width}, query.scalar_type());
  Tensor lse = empty({queries.rows, queries.heads}, at::kFloat);
  const Array outputs = array_of("out", out, out.sizes());
  const Attention work{queries, ropes, outputs, lse.data_ptr<float>(), rows, float(scale), float(softcap)};
  launch([=] { kernel(work); });
  return {std::move(out), std::move(lse)};
}

void write_cache_op(const Tensor& cache, Shape sizes, at::ScalarType dtype, const Tensor& latent, const Tensor& rope,
                    const Tensor& slots) {
  const Cache stored = cache_of(cache, sizes, dtype);
  const Array latents = array_of("latent", latent, {ANY, stored.rank});
  const Array ropes = array_of("rope", rope, {latents.rows, stored.rope});
  const int32_t* listed = indices_of("slots", slots, {latents.rows / stored.latents});
  TORCH_CHECK_VALUE(latents.rows % stored.latents == 0, "latent must have ", stored.latents, " rows for each slot");
  launch([=] { write_cache(stored, latents, ropes, listed); });
}

Tensor read_cache_op(const Tensor& cache, Shape sizes, at::ScalarType dtype, const Tensor& slots) {
  const Cache stored = cache_of(cache, sizes, dtype);
  const int32_t* listed = indices_of("slots", slots, {ANY});
  const Index rows = slots.size(0) * stored.latents;
  Tensor out = empty({rows, stored.rank + stored.rope}, stored.type == Type::BF16 ? at::kBFloat16 : dtype);
  launch([=, to = array_of("out", out, out.sizes())] { read_cache(stored, listed, to); });
  return out;
}

template <bool INVARIANT>
std::tuple<Tensor, Tensor> decode_op(const Tensor& query, const Tensor& query_rope, const Tensor& cache, Shape sizes,
                                     at::ScalarType dtype, const Tensor& page_table, Index page_size,
                                     const Tensor& query_starts, const Tensor& lengths, Index window,
                                     const MaybeTensor& indices, double scale, double softcap) {
  check_shape("query", query, {ANY, ANY, ANY});
  const Cache stored = cache_of(cache, sizes, dtype);
  const Rows rows = rows_of(query, stored.latents, query_starts, lengths, window, indices);
  const PagedKeys keys = paged_keys_of(stored, page_table, rows.requests, page_size);
  return attend(query, query_rope, rows, scale, softcap, keys.cache.rank, keys.cache.rope, keys.cache.rank,
                [=](Attention work) { work.invariant = INVARIANT, decode(work, keys); });
}

std::tuple<Tensor, Tensor> prefill_op(const Tensor& query, const Tensor& query_rope, const Tensor& keys,
                                      const Tensor& rope, const MaybeTensor& values, const Tensor& starts,
                                      const Tensor& query_starts, const Tensor& lengths, Index window,
                                      const MaybeTensor& indices, double scale, double softcap) {
  check_shape("query", query, {ANY, ANY, ANY});
  TORCH_CHECK_VALUE(!(values && indices), "the expanded form takes no indices");
  const Array key_rows = array_of("keys", keys, {ANY, values ? query.size(1) : ANY, ANY});
  const Rows rows = rows_of(query, key_rows.heads, query_starts, lengths, window, indices);
  const Array ropes = rope.dim() == 3 ? array_of("rope", rope, {key_rows.rows, key_rows.heads, ANY})
                                      : array_of("rope", rope, {key_rows.rows, ANY});
  WorkspaceKeys workspace{key_rows, ropes, std::nullopt, indices_of("starts", starts, {rows.requests})};
  if (values) workspace.values = array_of("values", *values, {key_rows.rows, key_rows.heads, ANY});
  return attend(query, query_rope, rows, scale, softcap, key_rows.width, workspace.rope.width,
                workspace.values.value_or(key_rows).width, [=](const Attention& work) { prefill(work, workspace); });
}

Tensor index_scores_op(const Tensor& query, const Tensor& weights, const Tensor& cache, Shape sizes,
                       at::ScalarType dtype, const Tensor& page_table, Index page_size, const Tensor& requests,
                       const Tensor& counts, Index width) {
  const PagedKeys keys = paged_keys_of(cache_of(cache, sizes, dtype), page_table, ANY, page_size);
  TORCH_CHECK_VALUE(keys.cache.rope == 0, "an indexer's keys must have no rope, not ", keys.cache.rope);
  TORCH_CHECK_VALUE(keys.cache.latents == 1, "an indexer must have one key for each slot, not ", keys.cache.latents);
  TORCH_CHECK_VALUE(width >= 0, "width must not be negative: ", width);
  const Array queries = array_of("query", query, {ANY, ANY, keys.cache.rank});
  const int32_t* listed = indices_of("counts", counts, {queries.rows});
  for (Index row = 0; row < queries.rows; ++row) {
    TORCH_CHECK_VALUE(0 <= listed[row] && listed[row] <= width, "counts must be from 0 to the width, ", width, ": row ",
                      row, " has ", listed[row]);
  }
  Tensor out = empty({queries.rows, width}, at::kFloat);
  const Indexer indexer{queries, array_of("weights", weights, {queries.rows, queries.heads}),
                        array_of("out", out, out.sizes()), indices_of("requests", requests, {queries.rows}), listed};
  launch([=] { index_scores(indexer, keys); });
  return out;
}

// Several layers on one input. `formats` has the numbers of each.
template <bool INVARIANT>
std::vector<Tensor> linears_op(const Tensor& x, at::TensorList matrices, const c10::List<MaybeTensor>& scales,
                               Shape formats, const c10::List<MaybeTensor>& biases) {
  const Array rows = array_of("x", x, {ANY, ANY});
  TORCH_CHECK_VALUE(biases.size() == matrices.size(), "there are ", matrices.size(), " weights, but ", biases.size(),
                    " biases");
  TORCH_CHECK_VALUE(scales.size() == matrices.size() && formats.size() == FORMAT_NUMBERS * matrices.size(),
                    "each weight needs an entry in scales and in formats");
  std::vector<Tensor> outs;
  std::vector<Projection> projections;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Weights weights =
        weights_of(matrices[i], scales[i], formats.slice(FORMAT_NUMBERS * i, FORMAT_NUMBERS), x, 2, rows.width);
    TORCH_CHECK_VALUE(!weights.transposed || matrices.size() == 1,
                      "of several weights, each must have a last stride "
                      "of 1, not strides ",
                      matrices[i].strides());
    const MaybeTensor bias = biases[i];
    if (bias) check_dtype("bias", *bias, x.scalar_type());
    const Tensor& out = outs.emplace_back(empty({rows.rows, weights.out}, x.scalar_type()));
    projections.push_back({with_invariance(INVARIANT, weights), bias ? data_of("bias", *bias, {weights.out}) : nullptr,
                           array_of("out", out, out.sizes())});
  }
  launch([rows, projections = std::move(projections)] { head_linear(rows, projections); });
  return outs;
}

template <bool INVARIANT>
Tensor head_linear_op(const Tensor& x, const Tensor& weight) {
  const Array rows = array_of("x", x, {ANY, ANY, ANY});
  const Weights weights = with_invariance(INVARIANT, weights_of(weight, x, {rows.heads, ANY, rows.width}));
  Tensor out = empty({rows.rows, rows.heads, weights.out}, x.scalar_type());
  launch([=, to = array_of("out", out, out.sizes())] { head_linear(rows, {{weights, nullptr, to}}); });
  return out;
}

template <bool INVARIANT>
Tensor routed_linear_op(const Tensor& x, const Tensor& weight, const MaybeTensor& scales, Shape format,
                        const Tensor& experts) {
  const Array rows = array_of("x", x, {ANY, ANY});
  const Weights weights = with_invariance(INVARIANT, weights_of(weight, scales, format, x, 3, rows.width));
  Tensor out = empty({rows.rows, weights.out}, x.scalar_type());
  const int64_t* listed = indices_of<int64_t>("experts", experts, {rows.rows});
  launch([=, to = array_of("out", out, out.sizes())] { routed_linear(rows, weights, listed, to); });
  return out;
}

template <bool INVARIANT>
Tensor fused_experts_op(const Tensor& x, const Tensor& ids, const Tensor& routing, const Tensor& gate_up,
                        const MaybeTensor& gate_up_scales, Shape gate_up_format, const Tensor& down,
                        const MaybeTensor& down_scales, Shape down_format, Index activation, double limit) {
  const Array rows = array_of("x", x, {ANY, ANY});
  const int64_t* listed = indices_of<int64_t>("ids", ids, {rows.rows, ANY});
  const Picks picks{listed, indices_of<float>("routing", routing, ids.sizes()), ids.size(1)};
  const Weights first = weights_of(gate_up, gate_up_scales, gate_up_format, x, 3, rows.width);
  const Weights second = weights_of(down, down_scales, down_format, x, 3, first.out / 2);
  TORCH_CHECK_VALUE(first.out % 2 == 0 && first.count == second.count && second.out == rows.width,
                    "gate_up and down must be [experts, 2 * inner, hidden] and [experts, hidden, inner], not ",
                    gate_up.sizes(), " and ", down.sizes());
  TORCH_CHECK_VALUE(0 <= activation && activation <= Index(Activation::RELU), "there is no activation ", activation);
  const Experts experts{with_invariance(INVARIANT, first), with_invariance(INVARIANT, second), Activation(activation),
                        float(limit)};
  Tensor out = empty({rows.rows, second.out}, x.scalar_type());
  launch([=, to = array_of("out", out, out.sizes())] { fused_experts(rows, picks, experts, to); });
  return out;
}

Tensor dequantize_op(const Tensor& codes, const Tensor& scales, Shape format, Index inputs, at::ScalarType dtype) {
  const Weights weights = packed_weights_of(codes, scales, format, Type::F32, 3, inputs);
  Tensor out = empty({weights.count * weights.out, inputs}, dtype);
  launch([=, to = array_of("out", out, out.sizes())] { dequantize(weights, to); });
  return out;
}

std::tuple<Tensor, Tensor> quantize_op(const Tensor& weight, Index bits, at::ScalarType scale_dtype) {
  const Array rows = array_of("weight", weight, {ANY, ANY});
  TORCH_CHECK_VALUE(bits == 4 || bits == 8, "codes must have 4 or 8 bits, not ", bits);
  TORCH_CHECK_VALUE(rows.width % GROUP == 0, "weight must have whole groups of ", GROUP, " inputs, not ", rows.width);
  Tensor codes = empty({rows.rows, rows.width * bits / 8}, at::kByte);
  Tensor scales = empty({rows.rows, rows.width / GROUP}, scale_dtype);
  quantize(rows, bits, static_cast<char*>(codes.data_ptr()), array_of("scales", scales, scales.sizes()));
  return {std::move(codes), std::move(scales)};
}

Tensor checksum_op(const Tensor& words) {
  Tensor out = empty({}, at::kLong);
  *out.data_ptr<int64_t>() =
      checksum(reinterpret_cast<const uint32_t*>(indices_of("words", words, {ANY})), words.size(0));
  return out;
}

NAMED_LIBRARY(OP_NAMESPACE, library) {
  const auto define = [&](const std::string& schema, auto op) {
    library.def(schema.c_str(), torch::dispatch(c10::DispatchKey::CPU, std::move(op)));
    // The ops have no gradients. Left to torch, each call would be boxed once more to find that out.
    library.impl(schema.substr(0, schema.find('(')).c_str(), c10::DispatchKey::Autograd,
                 torch::CppFunction::makeFallthrough());
  };
  define("write_cache(Tensor(a!) cache, int[] sizes, ScalarType dtype, Tensor latent, Tensor rope, Tensor slots) -> ()",
         write_cache_op);
  define("read_cache", read_cache_op);
  define("prefill", prefill_op);
  define("index_scores", index_scores_op);
  const auto define_sums = [&](const std::string& overload, auto invariant) {
    define("decode" + overload, decode_op<invariant()>);
    define("linears" + overload, linears_op<invariant()>);
    define("head_linear" + overload, head_linear_op<invariant()>);
    define("routed_linear" + overload, routed_linear_op<invariant()>);
    define("fused_experts" + overload, fused_experts_op<invariant()>);
  };
  define_sums("", std::false_type{});
  define_sums(".invariant", std::true_type{});
  define("dequantize", dequantize_op);
  define("quantize", quantize_op);
  define("checksum", checksum_op);
}

}  // namespace
}  // namespace mixpass
