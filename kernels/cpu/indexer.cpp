// An indexer's scores. A tile of keys is decoded once for a block of rows, and their heads are summed a few keys at a
// time. Each score's sums run in one order, so no top-k depends on the threads or on the rest of the batch.
#include <algorithm>
#include <limits>

#include "threads.h"
#include "tiles.h"

namespace mixpass {
namespace {

// A task is a block of rows by a tile of keys. The tile stays in L2, and a step of it in L1.
constexpr Index BLOCK_ROWS = 64, TILE_KEYS = 384, STEP_KEYS = 4 * OUTER_ROWS;

// Neighbouring rows of one request.
struct Block {
  Index request, first_row, rows, keys;
};

class Worker {
 public:
  Worker(const Indexer& indexer, const PagedKeys& paged)
      : indexer_(indexer), paged_(paged), heads_(indexer.query.heads), depth_(indexer.query.width) {
    keys_.stride = staged_.stride = padded_stride(depth_);
    query_.stride = products_.stride = padded_stride(heads_);
    scratch({{&keys_.data, TILE_KEYS * keys_.stride},
             {&staged_.data, SQUARE * staged_.stride},
             {&query_.data, round_up(depth_, SQUARE) * query_.stride},
             {&products_.data, STEP_KEYS * products_.stride},
             {&weights_, round_up(heads_, LANES)}});
    std::fill_n(weights_, round_up(heads_, LANES), 0.f);
  }

  void run(const Block& block, Index first_key) {
    const Index columns = std::min(TILE_KEYS, indexer_.out.width - first_key);
    for (Index i = 0; i < std::min(columns, block.keys - first_key); ++i) {
      paged_.cache.read(paged_.slot(block.request, first_key + i), keys_[i]);
    }
    for (Index row = block.first_row; row < block.first_row + block.rows; ++row) {
      float* out = reinterpret_cast<float*>(indexer_.out.at(row)) + first_key;
      const Index keys = std::clamp<Index>(indexer_.counts[row] - first_key, 0, columns);
      if (keys > 0 && row != row_) load(row);
      for (Index key = 0; key < keys; key += STEP_KEYS) {
        if (row == block.first_row) prefetch(block, first_key + TILE_KEYS + key);
        score(keys_.from(key), std::min(STEP_KEYS, keys - key), out + key);
      }
      std::fill(out + keys, out + columns, -std::numeric_limits<float>::infinity());
    }
  }

 private:
  // The query as [depth, heads]. Spare lanes repeat the last head, and have no weight.
  void load(Index row) {
    row_ = row;
    for (Index head = 0; head < round_up(heads_, LANES); head += SQUARE) {
      for (Index n = 0; n < SQUARE; ++n) indexer_.query.read(row, std::min(head + n, heads_ - 1), staged_[n]);
      transpose(staged_, query_.from(0, head), SQUARE, depth_);
    }
    indexer_.weights.read(row, 0, weights_);
  }

  void prefetch(const Block& block, Index first_key) const {
    for (Index key = first_key; key < std::min(first_key + STEP_KEYS, block.keys); ++key) {
      paged_.cache.prefetch(paged_.slot(block.request, key));
    }
  }

  void score(Matrix keys, Index count, float* out) const {
    outer(stored(keys, Type::F32), query_, products_, count, heads_, depth_, false);
    for (Index key = 0; key < count; key += 4) {
      Floats sums[4] = {};
      for (Index head = 0; head < heads_; head += LANES) {
        UNROLL for (int n = 0; n < 4; ++n) {
          const Floats product = load_floats(products_[key + n] + head);
          sums[n] += load_floats(weights_ + head) * select(product < 0, Floats{}, product);  // keeps NaN
        }
      }
      const Quad scores = totals(sums);
      UNROLL for (int n = 0; n < 4; ++n) {
        if (key + n < count) out[key + n] = scores[n];
      }
    }
  }

  const Indexer& indexer_;
  const PagedKeys& paged_;
  const Index heads_, depth_;
  Index row_ = -1;  // the one in `query_` and `weights_`
  Matrix keys_, staged_, query_, products_;
  float* weights_;
};

}  // namespace

void index_scores(const Indexer& indexer, const PagedKeys& keys) {
  std::vector<Block> blocks;
  Index scores = 0;
  for (Index row = 0; row < indexer.query.rows; ++row) {
    const Index request = indexer.requests[row], count = indexer.counts[row];
    check_index("request", request, keys.requests);
    if (blocks.empty() || blocks.back().request != request || blocks.back().rows == BLOCK_ROWS) {
      blocks.push_back({request, row, 0, 0});
    }
    ++blocks.back().rows;
    blocks.back().keys = std::max(blocks.back().keys, count);
    scores += count;
  }
  const Index tiles = ceil_div(indexer.out.width, TILE_KEYS);
  const Index work = scores * indexer.query.heads * indexer.query.width + indexer.out.rows * indexer.out.width;
  parallel(blocks.size() * tiles, workers_for(work), [&](Tasks& tasks) {
    Worker worker(indexer, keys);
    for (Index task; tasks.take(task);) worker.run(blocks[task / tiles], task % tiles * TILE_KEYS);
  });
}

}  // namespace mixpass
