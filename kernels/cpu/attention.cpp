// Flash attention, for decode and prefill alike: they differ only in where a key comes from.
//
// A query is one head of one row. Scores are held as [key][query], so the softmax needs no sum across a vector, and
// keys are decoded a tile at a time without being transposed: to fp32, or to bf16 where the CPU multiplies that. Then
// the softmax's weights are rounded to bf16 too, as on a GPU.
#include <algorithm>
#include <cmath>
#include <limits>

#include "threads.h"
#include "tiles.h"

namespace mixpass {
namespace {

constexpr Index TILE_KEYS = 72, BLOCK_QUERIES = 192, MERGE_QUERIES = 16;
constexpr float INF = std::numeric_limits<float>::infinity();

struct KeySource {
  bool expanded;  // each head has its own keys, and values apart from them
  bool paired;    // it reads pairs
  Index heads;    // that have keys of their own: the latents or, if expanded, all
  Index width;    // of a key without its rope part, in values or pairs
  Index places;
  const char* place_name;

  virtual Index place(Index request, Index position) const = 0;
  // The key, then its rope part; if expanded, the value too.
  virtual void read(Index place, Index head, float* key, float* value) const = 0;
  virtual void prefetch(Index place, Index head) const = 0;
};

bool in_pairs(const Array& array) { return mixpass::in_pairs(array.type, array.width); }

Array as_read(const Array& array, bool paired) { return paired ? array.as_pairs() : array; }

struct PagedSource final : KeySource {
  const PagedKeys& keys;

  PagedSource(const PagedKeys& paged, bool paired_queries) : keys(paged) {
    expanded = false, paired = paired_queries && mixpass::in_pairs(keys.cache.type, keys.cache.rank);
    heads = keys.cache.latents, width = keys.cache.rank / (paired ? 2 : 1);
    places = keys.cache.slots, place_name = "slot";
  }
  Index place(Index request, Index position) const override { return keys.slot(request, position); }
  void read(Index slot, Index head, float* key, float*) const override {
    const Index index = keys.cache.index(slot, head);
    paired ? keys.cache.read_pairs(index, key) : keys.cache.read(index, key);
  }
  void prefetch(Index slot, Index head) const override { keys.cache.prefetch(keys.cache.index(slot, head)); }
};

struct WorkspaceSource final : KeySource {
  WorkspaceKeys keys;

  WorkspaceSource(const WorkspaceKeys& workspace, bool paired_queries) : keys(workspace) {
    expanded = keys.values.has_value(), places = keys.keys.rows, place_name = "workspace row";
    paired = paired_queries && in_pairs(keys.keys) && in_pairs(keys.rope) && (!expanded || in_pairs(*keys.values));
    keys.keys = as_read(keys.keys, paired), keys.rope = as_read(keys.rope, paired);
    if (expanded) keys.values = as_read(*keys.values, paired);
    heads = keys.keys.heads, width = keys.keys.width;
  }
  Index place(Index request, Index position) const override { return keys.starts[request] + position; }
  void read(Index row, Index head, float* key, float* value) const override {
    keys.keys.read(row, head, key);
    keys.rope.read(row, head, key + keys.keys.width);
    if (expanded) keys.values->read(row, head, value);
  }
  void prefetch(Index row, Index head) const override {
    prefetch_bytes(keys.keys.at(row, head), keys.keys.width * size_of(keys.keys.type));
    if (keys.rope.heads > 1) prefetch_bytes(keys.rope.at(row, head), keys.rope.width * size_of(keys.rope.type));
    if (expanded) prefetch_bytes(keys.values->at(row, head), keys.values->width * size_of(keys.values->type));
  }
};

// Positions in a request or, if sparse, in a row's list.
struct Span {
  Index first, end;

  Index size() const { return std::max<Index>(end - first, 0); }
};

// Queries that share their keys.
struct Block {
  Index request, first_row, rows, first_head, heads;

  Index queries() const { return rows * heads; }
  Index row(Index query) const { return first_row + query / heads; }
  Index head(Index query) const { return first_head + query % heads; }
};

// A block with all of its keys, or with one of `parts` shares of them. Then its result is `partial` until merged.
struct Task {
  Block block;
  Span keys;
  Index parts;
  float* partial = nullptr;  // for each query, the output and then the log-sum-exp
};

struct KeyTile {
  Index head, keys, places[TILE_KEYS];
};

// The keys that any of these rows reads.
Span visible(const Rows& rows, Index request, Index first_row, Index last_row) {
  if (rows.sparse) return {0, rows.top_k};
  const Index shift = Index(rows.lengths[request]) - rows.query_starts[request + 1] + 1;
  return {rows.window ? std::max<Index>(first_row + shift - rows.window, 0) : 0, last_row + shift};
}

void save(const Attention& attention, const Block& block, Index query, const float* out, float lse) {
  attention.out.write(block.row(query), block.head(query), out);
  attention.lse[block.row(query) * attention.out.heads + block.head(query)] = lse;
}

// Near 0, where the difference of exponentials would lose its digits, it takes the series.
INLINE Floats tanh_of(Floats x) {
  const Floats size = Floats(Words(x) & 0x7fffffff), power = exp_nonpositive(size * -2.f), square = x * x;
  Floats series = splat(62.f / 2835);
  constexpr float TAYLOR[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1.f};
  UNROLL for (float term : TAYLOR) series = series * square + term;
  return select(size < 0.25f, series * x, Floats(Words((1.f - power) / (1.f + power)) | (Words(x) & 0x80000000)));
}

class Worker {
 public:
  Worker(const Attention& attention, const KeySource& source, Index most_queries)
      : attention_(attention),
        source_(source),
        query_(as_read(attention.query, source.paired)),
        query_rope_(as_read(attention.query_rope, source.paired)),
        type_(source.paired ? Type::PAIR : Type::F32),
        depth_(query_.width + query_rope_.width),
        unscored_(source.width - query_.width),
        width_(attention.out.width) {
    const Index queries = round_up(most_queries, PANEL);
    queries_.stride = padded_stride(depth_), keys_.stride = padded_stride(unscored_ + depth_);
    values_.stride = value_pairs_.stride = out_.stride = padded_stride(width_);
    scratch({{&queries_.data, queries * queries_.stride},
             {&keys_.data, TILE_KEYS * keys_.stride},
             {&values_.data, source.expanded ? TILE_KEYS * values_.stride : 0},
             {&value_pairs_.data, source.paired ? TILE_KEYS / 2 * value_pairs_.stride : 0},
             {&scores_.data, TILE_KEYS * (PANEL + LANES)},
             {&out_.data, queries * out_.stride},
             {&peaks_, queries},
             {&totals_, queries}});
    if (!source.expanded) values_ = keys_;
  }

  // `following` is likely to be this worker's next task.
  void run(const Task& task, const Task& following) {
    const bool loaded = block_.first_row == task.block.first_row && block_.first_head == task.block.first_head;
    block_ = task.block;
    if (!loaded) load_queries();
    clear_sums();
    upcoming_ = locate(task, task.keys.first);
    for (Index first = task.keys.first; first < task.keys.end; first += TILE_KEYS) {
      const KeyTile tile = upcoming_;
      const bool last = first + TILE_KEYS >= task.keys.end;
      upcoming_ = last ? locate(following, following.keys.first) : locate(task, first + TILE_KEYS);
      prefetched_ = 0;
      load_keys(tile);
      for (Index query = 0; query < block_.queries(); query += PANEL) attend(query, {first, first + tile.keys});
    }
    finish(task);
  }

 private:
  // Whether the panel from `first` is too empty for vectors that run along the queries.
  bool uses_dot(Index first) const { return block_.queries() - first <= 12 && !attention_.invariant; }

  Index panel_width(Index first) const { return round_up(std::min(PANEL, block_.queries() - first), LANES); }

  // Queries `first` onwards, as [depth, panel_width].
  Matrix panel(Index first) const { return {queries_[first], panel_width(first)}; }

  void load_query(Index query, float* to) const {
    query_.read(block_.row(query), block_.head(query), to);
    query_rope_.read(block_.row(query), block_.head(query), to + query_.width);
  }

  void load_queries() {
    const Index queries = block_.queries();
    for (Index first = 0; first < queries; first += PANEL) {
      const Index count = std::min(PANEL, queries - first);
      if (uses_dot(first)) {
        for (Index query = first; query < first + count; ++query) {
          load_query(query, queries_[query]);
          arrange_for_dot(type_, queries_[query], depth_);
        }
        continue;
      }
      for (Index i = 0; i < panel_width(first); i += SQUARE) {
        for (Index n = 0; n < SQUARE; ++n) load_query(first + std::min(i + n, count - 1), keys_[n]);
        transpose(keys_, panel(first).from(0, i), SQUARE, depth_);
      }
    }
  }

  // The values' matmul runs along the keys, so its pairs are of two keys. An odd last one has a partner of no
  // weight.
  void load_keys(const KeyTile& tile) {
    for (Index i = 0; i < tile.keys; ++i) {
      source_.read(tile.places[i], tile.head, keys_[i], values_[i]);
      prefetch(i % 2);
      if (source_.paired && (i % 2 || i + 1 == tile.keys))
        pair_up(values_[i & ~1], values_[i], value_pairs_[i / 2], width_);
    }
  }

  void clear_sums() {
    const Index queries = block_.queries();
    std::fill_n(out_.data, queries * out_.stride, 0.f);
    // A finite peak, so that a masked score minus the peak is never NaN.
    std::fill_n(peaks_, round_up(queries, LANES), std::numeric_limits<float>::lowest());
    std::fill_n(totals_, round_up(queries, LANES), 0.f);
  }

  // Finds the places of the task's keys from `first`.
  KeyTile locate(const Task& task, Index first) const {
    const Rows& rows = attention_.rows;
    KeyTile tile;
    tile.head = task.block.first_head / task.block.heads, tile.keys = 0;
    const Index list = (task.block.first_row * rows.lists + tile.head % rows.lists) * rows.top_k;
    for (Index position = first; position < std::min(task.keys.end, first + TILE_KEYS); ++position) {
      const Index place = rows.sparse ? rows.indices[list + position] : source_.place(task.block.request, position);
      if (rows.sparse && place == -1) continue;
      check_index(source_.place_name, place, source_.places);
      tile.places[tile.keys++] = place;
    }
    return tile;
  }

  // Called all through the work on a tile, a few keys at a time: a longer burst would stall it. Half of the next tile
  // is asked for while this one is decoded, a third during the scores, and the last sixth during the values.
  void prefetch(Index keys) {
    for (; keys > 0 && prefetched_ < upcoming_.keys; --keys)
      source_.prefetch(upcoming_.places[prefetched_++], upcoming_.head);
  }

  Span visible_to(Index first_query, Index last_query) const {
    return visible(attention_.rows, block_.request, block_.row(first_query), block_.row(last_query));
  }

  // Adds a tile of keys to the panel of queries from `first`.
  void attend(Index first, Span tile) {
    const Index count = std::min(PANEL, block_.queries() - first), last = first + count - 1;
    const Span any = visible_to(first, last), all = visible_to(last, first);
    const Index skipped = std::max<Index>(any.first - tile.first, 0) & ~1;  // whole pairs
    const Span span{tile.first + skipped, std::min(tile.end, any.end)};
    const Index keys = span.size();
    if (keys == 0) return;
    scores_.stride = panel_width(first) + (uses_dot(first) ? LANES : 0);
    for (Index key = 0; key < keys; key += OUTER_ROWS) {
      const Stored key_rows = stored(keys_.from(skipped + key, unscored_), type_);
      const Index height = std::min(OUTER_ROWS, keys - key);
      prefetch(2);
      if (uses_dot(first)) {
        dot(key_rows, queries_.from(first), scores_.from(key), height, count, depth_);
      } else {
        outer({key_rows, attention_.invariant}, panel(first), scores_.from(key), height, count, depth_, false);
      }
    }
    const bool masked = span.first < all.first || span.end > all.end;
    for (Index i = 0; i < count; i += LANES) soften(first + i, scores_.from(0, i), span, masked);
    const Matrix values = source_.paired ? value_pairs_.from(skipped / 2) : values_.from(skipped);
    for (Index column = 0; column < width_; column += PANEL) {
      prefetch(ceil_div(TILE_KEYS / 6 * PANEL, width_));
      outer(Scalars(stored(scores_, type_), attention_.invariant).transposed(), values.from(0, column),
            out_.from(first, column), count, std::min(PANEL, width_ - column),
            source_.paired ? ceil_div(keys, 2) : keys, true);
    }
  }

  // Scales, caps and masks the scores of a vector of queries. Returns the greater of their peak and `peak`.
  Floats scale_scores(Index first, Matrix scores, Span span, bool masked, Floats peak) const {
    Ints firsts = {}, ends = Ints{} + int(span.size());
    for (Index lane = 0; masked && lane < std::min<Index>(LANES, block_.queries() - first); ++lane) {
      const Span own = visible_to(first + lane, first + lane);
      firsts[lane] = own.first - span.first, ends[lane] = own.end - span.first;
    }
    float scale = attention_.scale;
    if (const float cap = attention_.softcap) {
      for (int key = 0, keys = span.size(); key < keys; ++key)
        store(scores[key], tanh_of(load_floats(scores[key]) * (scale / cap)));
      scale = cap;
    }
    for (int key = 0, keys = span.size(); key < keys; ++key) {
      Floats score = load_floats(scores[key]) * scale;
      if (masked) score = (key >= firsts) & (key < ends) ? score : splat(-INF);
      store(scores[key], score);
      peak = score > peak ? score : peak;
    }
    return peak;
  }

  // Turns the scores of a vector of queries into weights, and rescales what was summed under a lower peak.
  void soften(Index first, Matrix scores, Span span, bool masked) {
    const Floats old_peak = load_floats(peaks_ + first), peak = scale_scores(first, scores, span, masked, old_peak);
    const auto weight = [&](Index key) { return exp_nonpositive(load_floats(scores[key]) - peak); };
    Floats total = {};
    for (Index key = 0, keys = span.size(); key < keys; key += 2) {
      const Floats even = weight(key), odd = key + 1 < keys ? weight(key + 1) : Floats{};
      total += even + odd;
      if (source_.paired) {
        store(scores[key / 2], pairs_of(even, odd));
      } else {
        store(scores[key], even), store(scores[key + 1], odd);
      }
    }
    const Floats decay = exp_nonpositive(old_peak - peak), old_total = load_floats(totals_ + first);
    store(peaks_ + first, peak);
    store(totals_ + first, old_total * decay + total);
    for (Index lane = 0; lane < std::min<Index>(LANES, block_.queries() - first); ++lane) {
      if (decay[lane] != 1 && old_total[lane] != 0) scale_out(first + lane, decay[lane]);
    }
  }

  void scale_out(Index query, float factor) {
    float* out = out_[query];
    for (Index i = 0, width = width_; i < width; i += LANES) store(out + i, load_floats(out + i) * factor);
  }

  void finish(const Task& task) {
    for (Index query = 0; query < block_.queries(); ++query) {
      if (totals_[query] != 0) scale_out(query, 1 / totals_[query]);
      const float lse = peaks_[query] + std::log(totals_[query]);
      if (task.parts > 1) {
        *std::copy_n(out_[query], width_, &task.partial[query * (width_ + 1)]) = lse;
      } else {
        save(attention_, block_, query, out_[query], lse);
      }
    }
  }

  const Attention& attention_;
  const KeySource& source_;
  const Array query_, query_rope_;
  const Type type_;                       // of both matmuls' operands
  const Index depth_, unscored_, width_;  // A query skips the first `unscored_` columns of a key.
  Block block_ = {-1, -1, 0, 0, 0};       // the one in `queries_`
  Matrix queries_, keys_, values_, value_pairs_, scores_, out_;
  float *peaks_, *totals_;
  KeyTile upcoming_;
  Index prefetched_;
};

// Saves the results of up to MERGE_QUERIES queries from `first`, of the block whose first part is `parts[0]`.
void merge(const Attention& attention, const Task* parts, Index first) {
  const Index width = attention.out.width;
  float* out;
  scratch({{&out, width}});
  for (Index query = first; query < std::min(first + MERGE_QUERIES, parts->block.queries()); ++query) {
    const auto result = [&](Index part) { return &parts[part].partial[query * (width + 1)]; };
    float peak = std::numeric_limits<float>::lowest(), total = 0;
    for (Index part = 0; part < parts->parts; ++part) peak = std::max(peak, result(part)[width]);
    for (Index part = 0; part < parts->parts; ++part) total += std::exp(result(part)[width] - peak);
    std::fill_n(out, width, 0.f);
    for (Index part = 0; part < parts->parts && total != 0; ++part) {
      const float *partial = result(part), weight = std::exp(partial[width] - peak) / total;
      for (Index i = 0; i < width; ++i) out[i] += weight * partial[i];
    }
    save(attention, parts->block, query, out, peak + std::log(total));
  }
}

std::vector<Task> whole_blocks(const Attention& attention, Index key_heads) {
  const Rows& rows = attention.rows;
  const Index heads = attention.query.heads / key_heads;
  std::vector<Task> tasks;
  for (Index request = 0; request < rows.requests; ++request) {
    const Index end = rows.query_starts[request + 1];
    for (Index head = 0; head < attention.query.heads; head += heads) {
      const Index most = rows.sparse ? 1 : std::max<Index>(BLOCK_QUERIES / heads, 1);
      for (Index row = rows.query_starts[request]; row < end; row += most) {
        const Index count = std::min(most, end - row);
        tasks.push_back({{request, row, count, head, heads}, visible(rows, request, row, row + count - 1), 1});
      }
    }
  }
  return tasks;
}

void attend(const Attention& attention, const KeySource& source) {
  constexpr Index TASKS_PER_WORKER = 4, LEAST_SPLIT_KEYS = 2 * TILE_KEYS;
  const std::vector<Task> blocks = whole_blocks(attention, source.heads);
  Index scores = 0, most_queries = 0;
  for (const Task& whole : blocks) {
    scores += whole.block.queries() * whole.keys.size();
    most_queries = std::max(most_queries, whole.block.queries());
  }
  const Index depth = attention.query.width ? attention.query.width : attention.query_rope.width;
  const Index workers = workers_for(scores * (depth + attention.out.width));

  // A block with more than its share of the work is split over its keys.
  const Index share = workers == 1 || attention.invariant ? scores + 1 : scores / (workers * TASKS_PER_WORKER) + 1;
  std::vector<Task> tasks;
  std::vector<std::pair<Index, Index>> merges;  // a first task and a first query
  for (const Task& whole : blocks) {
    const Index most = std::max(ceil_div(share, whole.block.queries()), LEAST_SPLIT_KEYS);
    const Index keys = round_up(most, TILE_KEYS), parts = std::max<Index>(ceil_div(whole.keys.size(), keys), 1);
    for (Index query = 0; parts > 1 && query < whole.block.queries(); query += MERGE_QUERIES) {
      merges.emplace_back(tasks.size(), query);
    }
    for (Index part = 0, first = whole.keys.first; part < parts; ++part, first += keys) {
      tasks.push_back({whole.block, {first, std::min(first + keys, whole.keys.end)}, parts});
    }
  }

  // Kept between calls: fresh memory would take a page fault for every two queries.
  thread_local std::vector<float> partials;
  const auto floats = [&](const Task& task) {
    return (task.parts > 1) * task.block.queries() * (attention.out.width + 1);
  };
  size_t needed = 0;
  for (const Task& task : tasks) needed += floats(task);
  if (partials.size() < needed) partials = std::vector<float>(needed);
  float* next = partials.data();
  for (Task& task : tasks) task.partial = std::exchange(next, next + floats(task));

  parallel(tasks.size(), workers, [&](Tasks& mine) {
    Worker worker(attention, source, most_queries);
    for (Index task; mine.take(task);) worker.run(tasks[task], tasks[(task + 1) % tasks.size()]);
  });
  parallel(merges.size(), workers, [&](Tasks& mine) {
    for (Index task; mine.take(task);) merge(attention, &tasks[merges[task].first], merges[task].second);
  });
}

bool has_paired_queries(const Attention& attention) {
  return in_pairs(attention.query) && in_pairs(attention.query_rope);
}

}  // namespace

void decode(const Attention& attention, const PagedKeys& keys) {
  attend(attention, PagedSource(keys, has_paired_queries(attention)));
}

void prefill(const Attention& attention, const WorkspaceKeys& keys) {
  attend(attention, WorkspaceSource(keys, has_paired_queries(attention)));
}

}  // namespace mixpass
