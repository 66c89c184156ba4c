// Products with weights that are read in place. Only the activations are rearranged, once for many weights.
#include <algorithm>
#include <numeric>

#include "threads.h"
#include "tiles.h"

namespace mixpass {
namespace {

// A task is a block of rows by a strip of outputs, of at most these sizes.
constexpr Index BLOCK_ROWS = 128, STRIP = 96, TRANSPOSED_STRIP = 512;
constexpr Index L2_FLOATS = 80'000;  // how much of a block is multiplied before moving on in depth
constexpr Index TRANSPOSED_DEPTH = 32;
constexpr Index STREAMED_ROWS = 8;  // the most for which `combine` beats `outer`

// Rows that meet the same matrix: `first` onwards, or those listed in `order` from there.
struct Block {
  Index matrix, head, first, rows;
};

struct Product {
  const Array& x;
  const Weights& weights;
  const char* bias;
  const Array& out;
  const Index* order;
  std::vector<Block> blocks = {};

  void add(Index matrix, Index head, Index first, Index rows) {
    for (Index i = 0; i < rows; i += BLOCK_ROWS) {
      blocks.push_back({matrix, head, first + i, std::min(BLOCK_ROWS, rows - i)});
    }
  }
};

class Worker {
 public:
  Worker(const Product& product, Index strip) : product_(product), strip_(strip), depth_(product.weights.in) {
    const Index rows = std::min(BLOCK_ROWS, round_up(product.x.rows, PANEL));
    x_.stride = staged_.stride = padded_stride(depth_);
    by_output_.stride = padded_stride(rows);
    by_row_.stride = padded_stride(strip);
    scratch({{&x_.data, rows * x_.stride},
             {&staged_.data, std::max(OUTER_ROWS * staged_.stride, TRANSPOSED_DEPTH * by_row_.stride)},
             {&by_output_.data, STRIP * by_output_.stride},
             {&by_row_.data, rows * by_row_.stride}});
  }

  void run(const Block& block, Index first_output) {
    const Weights& weights = product_.weights;
    const Index outputs = std::min(strip_, weights.out - first_output);
    const Stored matrix{weights.data + block.matrix * weights.matrix_stride, weights.type, weights.stride};
    if (block_ != &block) load(block);
    if (weights.transposed && block.rows <= STREAMED_ROWS && outputs % LANES == 0 && depth_ % COMBINE_DEPTH == 0) {
      stream_transposed(matrix.from(0, first_output), outputs);
    } else if (weights.transposed) {
      multiply_transposed(matrix.from(0, first_output), outputs);
    } else {
      if (prefers_dot(block.rows, depth_)) {
        dot(matrix.from(first_output), x_, by_output_, outputs, block.rows, depth_);
      } else {
        multiply_panels(matrix.from(first_output), outputs);
      }
      transpose(by_output_, by_row_, outputs, block.rows);
    }
    save(first_output, outputs);
  }

 private:
  Index row(Index i) const { return product_.order ? product_.order[block_->first + i] : block_->first + i; }

  // Rows `first` onwards, as [depth, PANEL].
  Matrix panel(Index first) const { return {x_[first], PANEL}; }

  void load(const Block& block) {
    block_ = &block;
    const bool transposed = product_.weights.transposed;
    if (transposed || prefers_dot(block.rows, depth_)) {
      for (Index i = 0; i < block.rows; ++i) {
        product_.x.read(row(i), block.head, x_[i]);
        if (!transposed) arrange_for_dot(product_.weights.type, x_[i], depth_);
      }
      return;
    }
    for (Index i = 0; i < round_up(block.rows, LANES); i += 4) {
      for (Index n = 0; n < 4; ++n) product_.x.read(row(std::min(i + n, block.rows - 1)), block.head, staged_[n]);
      transpose(staged_, panel(i - i % PANEL).from(0, i % PANEL), 4, depth_);
    }
  }

  // Widens a few rows of weights at a time, and broadcasts them against every panel.
  void multiply_panels(Stored weights, Index outputs) {
    const Index rows = block_->rows;
    const Index piece = round_up(ceil_div(depth_, depth_ * rows / L2_FLOATS + 1), 32);
    for (Index k = 0; k < depth_; k += piece) {
      const Index depth = std::min(piece, depth_ - k);
      for (Index n = 0; n < outputs; n += OUTER_ROWS) {
        const Index height = std::min(OUTER_ROWS, outputs - n);
        for (Index i = 0; i < height; ++i) to_floats(weights.type, weights.from(n + i, k).data, staged_[i], depth);
        Stored upcoming = weights.from(n + height, k);
        if (n + height == outputs) upcoming = k + depth < depth_ ? weights.from(0, k + depth) : weights.from(outputs);
        for (Index i = 0; i < rows; i += PANEL) {
          outer({staged_.data, staged_.stride, 1}, panel(i).from(k), by_output_.from(n, i), height,
                std::min(PANEL, rows - i), depth, k > 0, i == 0 ? upcoming : Stored{});
        }
      }
    }
  }

  // Row `k` of transposed weights or, past their end, the start of the next matrix.
  const char* upcoming_row(Stored weights, Index k) const {
    return k < depth_ ? weights.from(k).data : weights.data + product_.weights.matrix_stride;
  }

  void stream_transposed(Stored weights, Index outputs) {
    for (Index i = 0; i < block_->rows; ++i) std::fill_n(by_row_[i], outputs, 0.f);
    for (Index k = 0; k < depth_; k += COMBINE_DEPTH) {
      const char* upcoming = upcoming_row(weights, k + COMBINE_DEPTH);
      combine(x_.from(0, k), weights.from(k), by_row_, block_->rows, outputs, upcoming);
    }
  }

  // Here the vectors run along the outputs, and the activations are broadcast.
  void multiply_transposed(Stored weights, Index outputs) {
    const Matrix widened{staged_.data, by_row_.stride};
    const Index rows = block_->rows, piece = TRANSPOSED_DEPTH;
    const Index bytes = outputs * size_of(weights.type), columns = round_up(ceil_div(outputs, piece), PANEL);
    const Index share = ceil_div(piece, ceil_div(outputs, columns));
    for (Index k = 0; k < depth_; k += piece) {
      const Index depth = std::min(piece, depth_ - k);
      for (Index i = 0; i < depth; ++i) to_floats(weights.type, weights.from(k + i).data, widened[i], outputs);
      const char* upcoming = upcoming_row(weights, k + depth);
      for (Index n = 0; n < outputs; n += columns) {
        for (Index i = 0; i < share; ++i, upcoming += weights.stride) prefetch_bytes(upcoming, bytes);
        outer({x_.data + k, x_.stride, 1}, widened.from(0, n), by_row_.from(0, n), rows,
              std::min(columns, outputs - n), depth, k > 0);
      }
    }
  }

  void save(Index first_output, Index outputs) {
    const Array& out = product_.out;
    const Index offset = first_output * size_of(out.type);
    float bias[TRANSPOSED_STRIP];
    if (product_.bias) to_floats(out.type, product_.bias + offset, bias, outputs);
    for (Index i = 0; i < block_->rows; ++i) {
      if (depth_ == 0) std::fill_n(by_row_[i], outputs, 0.f);
      if (product_.bias) {
        for (Index n = 0; n < outputs; ++n) by_row_[i][n] += bias[n];
      }
      from_floats(out.type, by_row_[i], out.at(row(i), block_->head) + offset, outputs);
    }
  }

  const Product& product_;
  const Index strip_, depth_;
  const Block* block_ = nullptr;  // the one in `x_`
  Matrix x_, staged_, by_output_, by_row_;
};

// The widest that gives each worker two tasks, in whole tiles.
Index strip_for(const Weights& weights, Index blocks, Index workers) {
  const Index outputs = ceil_div(weights.out, ceil_div(2 * workers, blocks));
  if (weights.transposed) return std::min(TRANSPOSED_STRIP, round_up(outputs, 64));
  return std::min(STRIP, round_up(outputs, 4 * OUTER_ROWS));
}

void multiply(const Product& product) {
  constexpr Index READ_COST = 8;  // of a weight, in multiply-adds
  const Weights& weights = product.weights;
  const Index blocks = product.blocks.size();
  if (blocks == 0 || weights.out == 0) return;
  const Index workers = workers_for((product.x.rows * product.x.heads + READ_COST * blocks) * weights.out * weights.in);
  const Index strip = strip_for(weights, blocks, workers), strips = ceil_div(weights.out, strip);
  parallel(blocks * strips, workers, [&](Tasks& tasks) {
    Worker worker(product, strip);
    for (Index task; tasks.take(task);) worker.run(product.blocks[task / strips], task % strips * strip);
  });
}

}  // namespace

void head_linear(const Array& x, const Weights& weights, const char* bias, const Array& out) {
  Product product{x, weights, bias, out, nullptr};
  for (Index head = 0; head < x.heads; ++head) product.add(head, head, 0, x.rows);
  multiply(product);
}

void routed_linear(const Array& x, const Weights& weights, const int64_t* experts, const Array& out) {
  std::vector<Index> order(x.rows), starts(weights.count + 1);
  for (Index row = 0; row < x.rows; ++row) {
    check_index("expert", experts[row], weights.count);
    ++starts[experts[row]];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Index row = x.rows - 1; row >= 0; --row) order[--starts[experts[row]]] = row;
  Product product{x, weights, nullptr, out, order.data()};
  for (Index expert = 0; expert < weights.count; ++expert) {
    product.add(expert, 0, starts[expert], starts[expert + 1] - starts[expert]);
  }
  multiply(product);
}

}  // namespace mixpass
