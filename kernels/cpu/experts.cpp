// An MoE block. Its picks are sorted by expert once, and both matmuls work on them in that order.
#include <algorithm>
#include <cmath>

#include "threads.h"
#include "tiles.h"

namespace mixpass {
namespace {

constexpr Index VALUE_COST = 16;  // in multiply-adds

INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_nonpositive(x < 0 ? x : -x);
  return (x < 0 ? small : splat(1)) / (1 + small);
}

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::SILU:
      return x * sigmoid(x);
    case Activation::GELU_TANH:
      return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    case Activation::GELU:
      for (int lane = 0; lane < LANES; ++lane) x[lane] *= 0.5f * std::erfc(-0.70710678f * x[lane]);
      return x;
    case Activation::RELU:
      return x < 0 ? Floats{} : x;
  }
  __builtin_unreachable();
}

// Writes each row's activations over its gates.
void apply_gates(const Experts& experts, const Array& gates, const Array& ups) {
  parallel(gates.rows, workers_for(2 * gates.rows * gates.width * VALUE_COST), [&](Tasks& tasks) {
    const Index room = round_up(gates.width, LANES);
    const Floats limit = splat(experts.limit);
    float *gate, *up;
    scratch({{&gate, room}, {&up, room}});
    std::fill(gate + gates.width, gate + room, 0.f), std::fill(up + gates.width, up + room, 0.f);
    for (Index row; tasks.take(row);) {
      gates.read(row, 0, gate), ups.read(row, 0, up);
      for (Index i = 0; i < room; i += LANES) {
        const Floats g = load_floats(gate + i), u = load_floats(up + i);  // These comparisons keep a NaN.
        const Floats clamped = u > limit ? limit : u < -limit ? -limit : u;
        store(gate + i, activate(experts.activation, g > limit ? limit : g) * clamped);
      }
      gates.write(row, 0, gate);
    }
  });
}

// A token's picks are added in the order in which the router gave them. `rows` has each pick's result, or -1.
void add_picks(const Array& results, const std::vector<Index>& rows, const Picks& picks, const Array& out) {
  parallel(out.rows, workers_for(results.rows * out.width * VALUE_COST), [&](Tasks& tasks) {
    float *sum, *result;
    scratch({{&sum, out.width}, {&result, out.width}});
    for (Index token; tasks.take(token);) {
      std::fill_n(sum, out.width, 0.f);
      for (Index pick = token * picks.top_k; pick < (token + 1) * picks.top_k; ++pick) {
        if (rows[pick] < 0) continue;
        results.read(rows[pick], 0, result);
        const float weight = picks.weights[pick];
        for (Index i = 0; i < out.width; ++i) sum[i] += weight * result[i];
      }
      out.write(token, 0, sum);
    }
  });
}

}  // namespace

void fused_experts(const Array& x, const Picks& picks, const Experts& experts, const Array& out) {
  const Routing routing(picks.experts, x.rows * picks.top_k, experts.down.count);
  const Index count = routing.order.size(), inner = experts.down.in, size = size_of(x.type);
  std::vector<Index> tokens(count), rows(x.rows * picks.top_k, -1);
  for (Index row = 0; row < count; ++row) {
    tokens[row] = routing.order[row] / picks.top_k;
    rows[routing.order[row]] = row;
  }

  // Kept between calls: fresh memory would take a page fault for every row.
  thread_local std::vector<char> memory;
  const Index stride = round_up((2 * inner + out.width) * size, 64);
  if (Index(memory.size()) < count * stride) memory = std::vector<char>(count * stride);
  const auto columns = [&](Index first, Index width) {
    return Array{memory.data() + first * size, x.type, count, 1, width, stride, 0};
  };
  const Array gates = columns(0, inner), results = columns(2 * inner, out.width);

  grouped_linear(x, experts.gate_up, routing, tokens.data(), nullptr, columns(0, 2 * inner));
  apply_gates(experts, gates, columns(inner, inner));
  grouped_linear(gates, experts.down, routing, nullptr, nullptr, results);
  add_picks(results, rows, picks, out);
}

}  // namespace mixpass
