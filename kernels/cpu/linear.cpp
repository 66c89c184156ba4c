// Matmuls with weights that are read in place. Only the activations are rearranged, once for many weights.
#include <algorithm>
#include <numeric>

#include "integer_tiles.h"
#include "threads.h"

namespace mixpass {
namespace {

// A task is a block of rows by a strip of outputs, of at most these sizes.
constexpr Index BLOCK_ROWS = 128, STRIP = 96, TRANSPOSED_STRIP = 512;
constexpr Index L2_FLOATS = 80'000;  // how much of a block is multiplied before moving on in depth
constexpr Index TRANSPOSED_DEPTH = 32;
constexpr Index STREAMED_ROWS = 8, STREAMED_PAIRED_ROWS = 3;  // the most for which `combine` beats `outer`

// Rows of the matmul that meet the same matrix.
struct Block {
  Index matrix, head, first, rows;
};

struct Matmul {
  const Array& x;
  const std::vector<Projection>& projections;
  const Index *sources = nullptr, *targets = nullptr;  // each row's place in `x` and in the results, if not its own
  std::vector<Block> blocks = {};

  Index source(const Block& block, Index i) const { return sources ? sources[block.first + i] : block.first + i; }
  Index target(const Block& block, Index i) const { return targets ? targets[block.first + i] : block.first + i; }

  void add(Index matrix, Index head, Index first, Index rows) {
    for (Index i = 0; i < rows; i += BLOCK_ROWS) {
      blocks.push_back({matrix, head, first + i, std::min(BLOCK_ROWS, rows - i)});
    }
  }
};

// Neighbouring outputs of one projection.
struct Strip {
  const Projection* projection;
  Index first, outputs;
};

// Adds the bias to a block's results for a strip, and stores them.
void save(const Matmul& matmul, const Block& block, const Strip& strip, Matrix results) {
  const auto& [weights, biases, out] = *strip.projection;
  const Index offset = strip.first * size_of(out.type), outputs = strip.outputs;
  float bias[TRANSPOSED_STRIP];
  if (biases) to_floats(out.type, biases + offset, bias, outputs);
  for (Index i = 0; i < block.rows; ++i) {
    if (weights.in == 0) std::fill_n(results[i], outputs, 0.f);
    if (biases) {
      for (Index n = 0; n < outputs; ++n) results[i][n] += bias[n];
    }
    from_floats(out.type, results[i], out.at(matmul.target(block, i), block.head) + offset, outputs);
  }
}

// In half precision, integer codes meet activations that are rounded to integers.
bool meets_integers(const Weights& weights, Type activations) {
  return MULTIPLIES_INTEGERS && weights.packing && weights.packing->code != Code::E4M3 && activations != Type::F32 &&
         weights.packing->grouped(weights.in) && weights.in > 0;
}

// Each row is rounded once, however many experts it goes to. The result lasts until this thread's next call.
const RoundedRow* rounded(const Array& x, Code code) {
  constexpr Index VALUE_COST = 16;  // in multiply-adds
  thread_local std::vector<RoundedRow> kept;
  if (Index(kept.size()) < x.rows) kept.resize(x.rows);
  RoundedRow* rows = kept.data();
  parallel(x.rows, workers_for(x.rows * x.width * VALUE_COST), [&](Tasks& tasks) {
    const Index room = round_up(x.width, LANES * GROUP);
    float* values;
    scratch({{&values, room}});
    std::fill(values + x.width, values + room, 0.f);
    for (Index row; tasks.take(row);) {
      x.read(row, 0, values);
      round_row(code, values, x.width / GROUP, rows[row]);
    }
  });
  return rows;
}

class IntegerWorker {
 public:
  IntegerWorker(const Matmul& matmul, const RoundedRow* x) : matmul_(matmul), x_(x) {
    Index tile_bytes = 0;
    for (const Projection& each : matmul.projections) {
      tile_bytes = std::max(tile_bytes, PackedMatrix(each.weights, 0).tile_bytes());
    }
    results_.stride = sizeof(StripRow) / sizeof(float);
    scratch({{&room_, STRIP_TILES * tile_bytes / 4}, {&results_.data, BLOCK_ROWS * results_.stride}});
  }

  // A spread strip trades its tiles for one from each quarter of the matrix. The strips that follow it then continue
  // four long streams.
  void run(const Block& block, const Strip& strip) {
    const RoundedRow* rows[BLOCK_ROWS];
    for (Index i = 0; i < block.rows; ++i) rows[i] = &x_[matmul_.source(block, i)];
    const PackedMatrix weights(strip.projection->weights, block.matrix);
    const bool spread = !READS_IN_ORDER && block.rows <= STREAMED_INTEGER_ROWS && strip.outputs == STRIP_OUTPUTS;
    const TileSet tiles =
        spread ? TileSet{strip.first / STRIP_TILES, weights.rows() / STRIP_OUTPUTS * TILE_ROWS, STRIP_TILES}
               : TileSet{strip.first, TILE_ROWS, ceil_div(strip.outputs, TILE_ROWS)};
    integer_matmul(rows, block.rows, weights, tiles, reinterpret_cast<StripRow*>(results_.data),
                   reinterpret_cast<char*>(room_));
    if (!spread) return save(matmul_, block, strip, results_);
    for (Index t = 0; t < STRIP_TILES; ++t) {
      const Strip tile{strip.projection, tiles.first + t * tiles.spacing, TILE_ROWS};
      save(matmul_, block, tile, results_.from(0, t * TILE_ROWS));
    }
  }

 private:
  const Matmul& matmul_;
  const RoundedRow* x_;
  float* room_;
  Matrix results_;
};

class FloatWorker {
 public:
  FloatWorker(const Matmul& matmul, Index strip)
      : matmul_(matmul), transposed_(matmul.projections[0].weights.transposed), inputs_(matmul.x.width) {
    Index rows = 0;
    for (const Block& block : matmul.blocks) rows = std::max(rows, round_up(block.rows, PANEL));
    x_.stride = staged_.stride = padded_stride(inputs_);
    by_output_.stride = padded_stride(rows);
    by_row_.stride = padded_stride(strip);
    scratch({{&x_.data, rows * x_.stride},
             {&staged_.data,
              std::max(std::max(OUTER_ROWS + 1, SQUARE) * staged_.stride, TRANSPOSED_DEPTH * by_row_.stride)},
             {&by_output_.data, STRIP * by_output_.stride},
             {&by_row_.data, rows * by_row_.stride}});
  }

  // The tiles for few rows sum in one order for any number of them. An invariant matmul keeps to those, or
  // for transposed weights to the tiles for many. Only `packed_dot` has a limit on its rows.
  void run(const Block& block, const Strip& strip) {
    const Weights& weights = strip.projection->weights;
    const bool limited = weights.invariant && weights.packing && weights.packing->grouped(inputs_);
    for (Index i = 0, most = limited ? PACKED_DOT_ROWS : block.rows; i < block.rows; i += most) {
      multiply({block.matrix, block.head, block.first + i, std::min(most, block.rows - i)}, strip);
    }
  }

 private:
  void multiply(const Block& block, const Strip& strip) {
    const Weights& weights = strip.projection->weights;
    const Stored matrix{weights.data + block.matrix * weights.matrix_stride, weights.type, weights.stride};
    matrix_stride_ = weights.matrix_stride;
    if (!block_ || !same_input(*block_, block)) load(block, weights);
    block_ = block;
    if (transposed_) {
      streamed_ ? combine(x_, matrix.from(0, strip.first), by_row_, block.rows, strip.outputs, depth_)
                : multiply_transposed(matrix.from(0, strip.first), strip.outputs);
    } else if (streamed_) {
      packed_dot(x_, {weights, block.matrix}, strip.first, by_row_, block.rows, strip.outputs, depth_, staged_.data);
    } else {
      const Stored rows{matrix.from(strip.first).data, paired_ ? Type::PAIR : weights.type, weights.stride};
      if (weights.packing) {
        multiply_packed({weights, block.matrix}, strip);
      } else if (uses_dot()) {
        dot(rows, x_, by_output_, strip.outputs, block.rows, depth_);
      } else {
        multiply_panels(rows, strip.outputs);
      }
      transpose(by_output_, by_row_, strip.outputs, block.rows);
    }
    save(matmul_, block, strip, by_row_);
  }

  bool uses_dot() const { return invariant_ || prefers_dot(block_->rows, depth_); }

  Index row(Index i) const { return matmul_.source(*block_, i); }

  // Heads share their input when a latent is expanded.
  bool same_input(const Block& a, const Block& b) const {
    return a.first == b.first && a.rows == b.rows && matmul_.x.at(0, a.head) == matmul_.x.at(0, b.head);
  }

  // Rows `first` onwards, as [depth, up to PANEL].
  Matrix panel(Index first) const { return {x_[first], round_up(std::min(PANEL, block_->rows - first), LANES)}; }

  void load(const Block& block, const Weights& weights) {
    block_ = block;
    const bool pairs = in_pairs(matmul_.x.type, inputs_),
               few = block.rows <= (pairs ? STREAMED_PAIRED_ROWS : STREAMED_ROWS);
    invariant_ = weights.invariant;
    streamed_ = transposed_ && few && !invariant_ && weights.out % LANES == 0 && inputs_ % COMBINE_DEPTH == 0;
    if (weights.packing) streamed_ = block.rows <= PACKED_DOT_ROWS && weights.packing->grouped(inputs_);
    paired_ = pairs && !streamed_;
    const Array x = paired_ ? matmul_.x.as_pairs() : matmul_.x;
    depth_ = x.width;
    if (transposed_ || uses_dot()) {
      for (Index i = 0; i < block.rows; ++i) {
        x.read(row(i), block.head, x_[i]);
        if (!transposed_) arrange_for_dot(weights.packing || paired_ ? Type::F32 : weights.type, x_[i], depth_);
      }
      return;
    }
    for (Index i = 0; i < round_up(block.rows, LANES); i += SQUARE) {
      for (Index n = 0; n < SQUARE; ++n) x.read(row(std::min(i + n, block.rows - 1)), block.head, staged_[n]);
      transpose(staged_, panel(i - i % PANEL).from(0, i % PANEL), SQUARE, depth_);
    }
  }

  Index cached_depth() const { return round_up(ceil_div(depth_, depth_ * block_->rows / L2_FLOATS + 1), 32); }

  // Dequantizes a few rows of weights at a time, for the same tiles as plain ones.
  void multiply_packed(const PackedMatrix& weights, const Strip& strip) {
    const Index rows = block_->rows, per_step = paired_ ? 2 : 1;
    const bool few = uses_dot();
    const Stored upcast = stored(staged_, paired_ ? Type::PAIR : Type::F32);
    for (Index k = 0, piece = few ? depth_ : cached_depth(); k < depth_; k += piece) {
      const Index depth = std::min(piece, depth_ - k);
      for (Index n = 0; n < strip.outputs; n += OUTER_ROWS) {
        const Index height = std::min(OUTER_ROWS, strip.outputs - n);
        Prefetcher upcoming = weights.prefetcher(strip.first + n + OUTER_ROWS, k ? 0 : OUTER_ROWS, height);
        for (Index i = 0; i < height; ++i) {
          upcoming.advance();
          weights.dequantize(strip.first + n + i, per_step * k, per_step * depth, staged_[paired_ ? OUTER_ROWS : i]);
          if (paired_) from_floats(Type::BF16, staged_[OUTER_ROWS], staged_[i], 2 * depth);
        }
        if (few) dot(upcast, x_, by_output_.from(n), height, rows, depth);
        for (Index i = 0; i < rows && !few; i += PANEL) {
          outer(upcast, panel(i).from(k), by_output_.from(n, i), height, std::min(PANEL, rows - i), depth, k > 0);
        }
      }
    }
  }

  // Broadcasts a few rows of weights at a time against every panel: pairs from where they lie, others once upcast.
  void multiply_panels(Stored weights, Index outputs) {
    const Index rows = block_->rows;
    const Index piece = cached_depth();
    for (Index k = 0; k < depth_; k += piece) {
      const Index depth = std::min(piece, depth_ - k);
      for (Index n = 0; n < outputs; n += OUTER_ROWS) {
        const Index height = std::min(OUTER_ROWS, outputs - n);
        for (Index i = 0; i < height && !paired_; ++i) {
          to_floats(weights.type, weights.from(n + i, k).data, staged_[i], depth);
        }
        const Stored scalars = paired_ ? weights.from(n, k) : stored(staged_, Type::F32);
        Stored upcoming = weights.from(n + height, k);
        if (n + height == outputs) upcoming = k + depth < depth_ ? weights.from(0, k + depth) : weights.from(outputs);
        for (Index i = 0; i < rows; i += PANEL) {
          outer(scalars, panel(i).from(k), by_output_.from(n, i), height, std::min(PANEL, rows - i), depth, k > 0,
                i == 0 ? upcoming : Stored{});
        }
      }
    }
  }

  // Row `k` of transposed weights or, past their end, the start of the next matrix.
  const char* upcoming_row(Stored weights, Index k) const {
    return k < inputs_ ? weights.from(k).data : weights.data + matrix_stride_;
  }

  // Here the vectors run along the outputs, and the activations are broadcast.
  void multiply_transposed(Stored weights, Index outputs) {
    const Matrix vectors{staged_.data, by_row_.stride};
    const Index rows = block_->rows, piece = TRANSPOSED_DEPTH, per_step = paired_ ? 2 : 1;
    const Index bytes = outputs * size_of(weights.type), columns = round_up(ceil_div(outputs, piece), PANEL);
    for (Index k = 0; k < depth_; k += piece) {
      const Index depth = std::min(piece, depth_ - k), share = ceil_div(per_step * depth, ceil_div(outputs, columns));
      for (Index i = 0; i < depth; ++i) {
        const char* from = weights.from(per_step * (k + i)).data;
        paired_ ? pair_up(from, from + weights.stride, vectors[i], outputs)
                : to_floats(weights.type, from, vectors[i], outputs);
      }
      const char* upcoming = upcoming_row(weights, per_step * (k + depth));
      for (Index n = 0; n < outputs; n += columns) {
        for (Index i = 0; i < share; ++i, upcoming += weights.stride) prefetch_bytes(upcoming, bytes);
        outer({stored(x_.from(0, k), paired_ ? Type::PAIR : Type::F32), invariant_}, vectors.from(0, n),
              by_row_.from(0, n), rows, std::min(columns, outputs - n), depth, k > 0);
      }
    }
  }

  const Matmul& matmul_;
  const bool transposed_;
  const Index inputs_;
  Index matrix_stride_;
  std::optional<Block> block_;  // the one in `x_`, which these describe
  bool invariant_, streamed_, paired_;
  Index depth_;
  Matrix x_, staged_, by_output_, by_row_;
};

// The widest that gives each worker two tasks, in whole tiles.
Index strip_for(const Weights& weights, Index outputs, Index blocks, Index workers) {
  const Index share = ceil_div(outputs, ceil_div(2 * workers, blocks));
  if (weights.transposed) return std::min(TRANSPOSED_STRIP, round_up(share, 64));
  return std::min(STRIP, round_up(share, 4 * OUTER_ROWS));
}

// All blocks' tasks are handed out together, so no thread waits at the end of an expert.
void multiply(const Matmul& matmul) {
  constexpr Index READ_COST = 8;  // of a weight, in multiply-adds
  const Index blocks = matmul.blocks.size();
  Index rows = 0, outputs = 0;
  for (const Block& block : matmul.blocks) rows += block.rows;
  for (const Projection& projection : matmul.projections) outputs += projection.weights.out;
  if (blocks == 0 || outputs == 0) return;
  const Index workers = workers_for((rows + READ_COST * blocks) * outputs * matmul.x.width);
  const Weights& first_weights = matmul.projections[0].weights;
  const bool integers = meets_integers(first_weights, matmul.x.type);
  const RoundedRow* rounded_rows = integers ? rounded(matmul.x, first_weights.packing->code) : nullptr;
  const Index width = integers ? STRIP_OUTPUTS : strip_for(first_weights, outputs, blocks, workers);
  std::vector<Strip> strips;
  strips.reserve(outputs / width + matmul.projections.size());
  for (const Projection& projection : matmul.projections) {
    for (Index first = 0; first < projection.weights.out; first += width) {
      strips.push_back({&projection, first, std::min(width, projection.weights.out - first)});
    }
  }
  parallel(blocks * strips.size(), workers, [&](Tasks& tasks) {
    const auto work = [&](auto worker) {
      for (Index task; tasks.take(task);) worker.run(matmul.blocks[task / strips.size()], strips[task % strips.size()]);
    };
    integers ? work(IntegerWorker(matmul, rounded_rows)) : work(FloatWorker(matmul, width));
  });
}

// Whether one layout of the activations serves both.
bool alike(const Weights& a, const Weights& b) {
  if (!a.packing || !b.packing) return !a.packing && !b.packing && a.type == b.type;
  return a.packing->code == b.packing->code && a.packing->grouped(a.in) == b.packing->grouped(b.in);
}

}  // namespace

void head_linear(const Array& x, std::vector<Projection> projections) {
  while (!projections.empty()) {
    const Weights last = projections.back().weights;
    const auto others = std::stable_partition(projections.begin(), projections.end(),
                                              [&](const Projection& each) { return !alike(each.weights, last); });
    const std::vector<Projection> together(others, projections.end());
    projections.erase(others, projections.end());
    Matmul matmul{x, together};
    for (Index head = 0; head < x.heads; ++head) matmul.add(head, head, 0, x.rows);
    if (x.head_stride == 0) {
      std::stable_sort(matmul.blocks.begin(), matmul.blocks.end(), [](auto& a, auto& b) { return a.first < b.first; });
    }
    multiply(matmul);
  }
}

Routing::Routing(const int64_t* experts, Index count, Index expert_count) : starts(expert_count + 1) {
  const auto is_here = [&](Index i) { return 0 <= experts[i] && experts[i] < expert_count; };
  for (Index i = 0; i < count; ++i) {
    if (is_here(i)) ++starts[experts[i]];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  order.resize(starts.back());
  for (Index i = count - 1; i >= 0; --i) {
    if (is_here(i)) order[--starts[experts[i]]] = i;
  }
}

void grouped_linear(const Array& x, const Weights& weights, const Routing& routing, const Index* sources,
                    const Index* targets, const Array& out) {
  const std::vector<Projection> projections{{weights, nullptr, out}};
  Matmul matmul{x, projections, sources, targets};
  for (Index expert = 0; expert < weights.count; ++expert) {
    matmul.add(expert, 0, routing.starts[expert], routing.starts[expert + 1] - routing.starts[expert]);
  }
  multiply(matmul);
}

void routed_linear(const Array& x, const Weights& weights, const int64_t* experts, const Array& out) {
  for (Index row = 0; row < x.rows; ++row) check_index("expert", experts[row], weights.count);
  const Routing routing(experts, x.rows, weights.count);
  grouped_linear(x, weights, routing, routing.order.data(), routing.order.data(), out);
}

}  // namespace mixpass
