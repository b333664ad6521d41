// Attention in three parallel loops: rotate and cache the new rows; run tiles of queries through
// parts of their context; merge the parts.

#include "graph/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/rotation.h"
#include "backends/cpu/team.h"
#include "core/error.h"
#include "formats/quantize.h"

namespace nybble::cpu {
namespace {

// A small batch is split along its context until it has about this many tasks. The number of
// threads plays no part, or it would change the bits.
constexpr int64_t kWantedTasks = 128;
constexpr int64_t kMinPartPages = 4;
constexpr int64_t kTasksPerThread = 4;
// In cheap operations: a sine and a cosine, and an element on its way into the cache.
constexpr int64_t kTurnCost = 32;
constexpr int64_t kPrepareCost = 32;

// Consecutive queries of one sequence, the same for every key head.
struct QueryTile {
  const int32_t* pages;
  int64_t index;        // Of the first query in the batch: row * group + head.
  int64_t first_query;  // The same query within its sequence: position * group + head.
  int64_t count;
  int64_t first_key;
  int64_t end_key;
  int64_t parts;

  // Parts meet at page boundaries.
  int64_t part_start(int64_t part) const {
    const int64_t first_page = first_key / kPageTokens;
    const int64_t page_count = ceil_div(end_key, kPageTokens) - first_page;
    return std::clamp((first_page + page_count * part / parts) * kPageTokens, first_key, end_key);
  }
};

struct Attention {
  Cores cores;
  HeadShape head;
  Rotation rotation;
  int64_t rows;
  int64_t sequences;
  int64_t table_width;
  int64_t max_parts;
  Scratch<float> turns;
  Scratch<float> queries;  // [kv_head][row * group + head][size]
  Scratch<float> keys;     // [kv_head][row][size]
  Scratch<QueryTile> tiles;
  Scratch<float> partials;  // [part][kv_head][row * group + head][partial_stride]
};

class Step {
 public:
  Step(const Attention& attention, const LaunchArgs& args)
      : a_(attention), op_(attention.head.op), args_(args) {}

  void run() const {
    const int threads = a_.cores.threads;
    for_each_row(threads, a_.rows, kTurnCost * a_.rotation.frequencies, [&](int64_t row) {
      a_.rotation.find_turns(position(row), weight(args_, AttentionOp::kFrequencies), turns(row));
    });
    const int64_t kv_heads = op_.kv_heads;
    for_each_row(threads, kv_heads * a_.rows, kPrepareCost * (a_.head.group + 2) * a_.head.size,
                 [&](int64_t task) { prepare(task % kv_heads, task / kv_heads); });

    const std::span<const QueryTile> tiles = cut_tiles();
    const int64_t count = std::ssize(tiles);
    int64_t parts = 1;
    for (const QueryTile& tile : tiles) parts = std::max(parts, tile.parts);
    const int64_t run = kv_heads_per_task(count * parts);
    parallel_for(threads, kv_heads / run * count * parts, [&](int64_t task) {
      attend(task / parts / count * run, run, tiles[task / parts % count], task % parts);
    });
    parallel_for(threads, kv_heads * count,
                 [&](int64_t task) { merge(task / count, tiles[task % count]); });
  }

 private:
  int32_t position(int64_t row) const {
    return input<int32_t>(args_, AttentionOp::kPositions)[row];
  }
  const int32_t* pages(int64_t sequence) const {
    return input<int32_t>(args_, AttentionOp::kPageTable) + sequence * a_.table_width;
  }
  float* turns(int64_t row) const { return a_.turns.in(args_) + row * a_.rotation.turn_floats(); }
  std::byte* cache(int64_t kv_head) const {
    return static_cast<std::byte*>(args_.state) + kv_head * a_.head.part_bytes();
  }
  float* query(int64_t kv_head, int64_t index) const {
    return a_.queries.in(args_) + (kv_head * a_.rows * a_.head.group + index) * a_.head.size;
  }
  float* partial(int64_t part, int64_t kv_head, int64_t index) const {
    const int64_t first = (part * op_.kv_heads + kv_head) * a_.rows * a_.head.group;
    return a_.partials.in(args_) + (first + index) * a_.head.partial_stride();
  }
  float* result(int64_t kv_head, int64_t index) const {
    const int64_t group = a_.head.group;
    const int64_t head = kv_head * group + index % group;
    return output(args_) + (index / group * op_.heads + head) * a_.head.size;
  }

  void normalize_and_rotate(const float* x, int gain_slot, int64_t row, float* y) const {
    if (const float* gain = weight(args_, gain_slot)) {
      a_.cores.routines->rms_norm(x, gain, op_.norm_epsilon, a_.head.size, y);
    } else {
      std::copy_n(x, a_.head.size, y);
    }
    a_.rotation.rotate(turns(row), y);
  }

  void prepare(int64_t kv_head, int64_t row) const {
    const int64_t size = a_.head.size;
    const int64_t group = a_.head.group;
    const int32_t sequence = input<int32_t>(args_, AttentionOp::kRowSequences)[row];
    if (sequence < 0) {
      std::fill_n(result(kv_head, row * group), group * size, 0.0F);
      return;
    }
    const float* qkv =
        input(args_, AttentionOp::kQkv) + row * (op_.heads + op_.cached_heads()) * size;
    for (int64_t head = 0; head < group; ++head) {
      normalize_and_rotate(qkv + (kv_head * group + head) * size, AttentionOp::kQueryGain, row,
                           query(kv_head, row * group + head));
    }
    if (const float factor = query_factor(op_, position(row)); factor != 1) {
      for (float& x : std::span(query(kv_head, row * group), group * size)) x *= factor;
    }
    const float* raw_key = qkv + (op_.heads + kv_head) * size;
    float* key = a_.keys.in(args_) + (kv_head * a_.rows + row) * size;
    normalize_and_rotate(raw_key, AttentionOp::kKeyGain, row, key);

    const float* value = op_.keys_are_values ? nullptr : raw_key + op_.kv_heads * size;
    const int64_t slot = position(row) % kPageTokens;
    std::byte* part =
        cache(kv_head) + pages(sequence)[position(row) / kPageTokens] * op_.page_bytes();
    a_.cores.routines->cache(a_.head, {key, value, slot, part});
  }

  std::span<const QueryTile> cut_tiles() const {
    const int64_t group = a_.head.group;
    QueryTile* end = a_.tiles.in(args_);
    for (int64_t sequence = 0; sequence < a_.sequences; ++sequence) {
      const int32_t* span = input<int32_t>(args_, AttentionOp::kSpans) + 2 * sequence;
      const int64_t first_row = span[0];
      const int64_t queries = span[1] * group;
      for (int64_t done = 0; done < queries; done += kTileQueries) {
        QueryTile tile{.pages = pages(sequence),
                       .index = first_row * group + done,
                       .first_query = position(first_row) * group + done,
                       .count = std::min(kTileQueries, queries - done)};
        tile.first_key = a_.head.first_visible(tile.first_query / group);
        tile.end_key = ceil_div(tile.first_query + tile.count, group);
        tile.parts = std::min(ceil_div(tile.end_key - tile.first_key, kMinPartPages * kPageTokens),
                              a_.max_parts);
        *end++ = tile;
      }
    }
    return {a_.tiles.in(args_), end};
  }

  // Decoding waits for memory, which streams faster when a task reads the neighbouring heads of
  // each page. Prefill gains more from keeping one head in the core's cache.
  int64_t kv_heads_per_task(int64_t tile_parts) const {
    if (a_.rows > a_.sequences) return 1;
    int64_t run = std::clamp<int64_t>(
        op_.kv_heads * tile_parts / (kTasksPerThread * a_.cores.threads), 1, op_.kv_heads);
    while (op_.kv_heads % run != 0) --run;
    return run;
  }

  void attend(int64_t kv_head, int64_t kv_heads, const QueryTile& tile, int64_t part) const {
    if (part >= tile.parts) return;
    a_.cores.routines->attend(a_.head, {.kv_heads = kv_heads,
                                        .queries_per_kv_head = a_.rows * a_.head.group,
                                        .queries = query(kv_head, tile.index),
                                        .first_query = tile.first_query,
                                        .query_count = tile.count,
                                        .cache = cache(kv_head),
                                        .pages = tile.pages,
                                        .first_key = tile.part_start(part),
                                        .end_key = tile.part_start(part + 1),
                                        .partials = partial(part, kv_head, tile.index)});
  }

  void merge(int64_t kv_head, const QueryTile& tile) const {
    const int64_t size = a_.head.size;
    const float* sinks = weight(args_, AttentionOp::kSinks);
    for (int64_t index = tile.index; index < tile.index + tile.count; ++index) {
      float* y = result(kv_head, index);
      a_.cores.routines->merge(
          a_.head,
          {.partials = partial(0, kv_head, index),
           .parts = tile.parts,
           .part_stride = partial(1, 0, 0) - partial(0, 0, 0),
           .sink = sinks == nullptr ? -INFINITY
                                    : sinks[kv_head * a_.head.group + index % a_.head.group],
           .y = y});
      if (op_.rounds_output())
        fake_quantize_row(op_.output_format, std::span(y, size), op_.output_amax);
    }
  }

  const Attention& a_;
  const AttentionOp& op_;
  const LaunchArgs& args_;
};

}  // namespace

PlanOrRejection plan_attention(const Problem& problem, const InstructionSet& set) {
  const auto op = problem.node.as<AttentionOp>();
  if (op.head_size % 2 != 0) return Rejection{text("the head size {} is odd", op.head_size)};
  const HeadShape head{.op = op,
                       .size = op.head_size,
                       .group = op.heads / op.kv_heads,
                       .precision = op.head_size <= kMaxStagedHeadSize
                                        ? float_precision(problem, set)
                                        : Precision::f32};
  if (head.is_staged() && head.size > kMaxStagedHeadSize) {
    return Rejection{text("takes FP8 and latent heads of at most {}", kMaxStagedHeadSize)};
  }
  const Shape& table = problem.inputs[AttentionOp::kPageTable].shape;
  Attention a{.cores = cores_of(problem, set),
              .head = head,
              .rotation = Rotation(op.rope, problem.weights[AttentionOp::kFrequencies]),
              .rows = problem.outputs[0].rows(),
              .sequences = table[0],
              .table_width = table[1]};
  const int64_t max_tiles = std::min(a.sequences, a.rows) + a.rows * a.head.group / kTileQueries;
  a.max_parts = ceil_div(kWantedTasks, std::max<int64_t>(max_tiles, 1) * op.kv_heads);

  Plan plan;
  a.turns = reserve<float>(plan, a.rows * a.rotation.turn_floats());
  a.queries = reserve<float>(plan, a.rows * op.heads * op.head_size);
  a.keys = reserve<float>(plan, a.rows * op.kv_heads * op.head_size);
  a.tiles = reserve<QueryTile>(plan, max_tiles);
  a.partials = reserve<float>(plan, a.max_parts * a.rows * op.heads * a.head.partial_stride());
  plan.set_parameters(a);
  plan.summary = text("tiles of {} {} queries, context in at most {} parts", kTileQueries,
                      name_of(head.precision), a.max_parts);
  // The context's length is known only at launch, so this counts the new rows alone.
  plan.microseconds = estimate_microseconds(problem, set, 2.0 * a.rows);
  return plan;
}

void launch_attention(const Plan& plan, const LaunchArgs& args) {
  const auto attention = plan.parameters<Attention>();
  Step(attention, args).run();
}

}  // namespace nybble::cpu
