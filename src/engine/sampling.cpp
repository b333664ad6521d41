#include "engine/sampling.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "graph/builder.h"
#include "graph/ops/logprobs.h"

namespace nybble::engine {
namespace {

static_assert(kMaxLogprobs == LogprobsOp::kMostTokens);
constexpr int64_t kColumns = LogprobsOp::kColumns;
constexpr int32_t kNoToken = std::numeric_limits<int32_t>::max();

template <class T>
Dim words_of() {
  return {sizeof(T) / sizeof(int32_t)};
}

Executor load(GraphBuilder& graph, const SamplingSetup& setup) {
  Executor executor(CompiledGraph(graph.finish(), setup.backend->device(), setup.kernels),
                    setup.backend, nullptr);
  executor.reserve({setup.capacity.logit_rows});
  return executor;
}

Executor load_adjuster(const SamplingSetup& setup) {
  const Capacity& capacity = setup.capacity;
  GraphBuilder graph;
  const Dim rows = graph.symbol("rows");
  const ValueId logits = graph.input("logits", DType::f32, {rows, {setup.vocabulary}});
  const ValueId settings = graph.input("settings", DType::f32, {rows, words_of<SampleSettings>()});
  const ValueId earlier = graph.input("earlier_tokens", DType::i32, {{capacity.logit_rows}});
  const ValueId adjusted = graph.node(
      AdjustLogitsOp{},
      {logits, graph.input("adjustments", DType::i32, {rows, words_of<AdjustSettings>()}),
       graph.feed_tokens(graph.input("newest", DType::i32, {rows}), earlier),
       graph.input("edits", DType::i32, {{capacity.logit_edits}, words_of<LogitEdit>()}),
       graph.input("masks", DType::i32,
                   {{capacity.sequences}, {mask_words(setup.vocabulary)}})})[0];
  graph.output(graph.sample(adjusted, settings), "tokens");
  return load(graph, setup);
}

Executor load_scorer(const SamplingSetup& setup) {
  GraphBuilder graph;
  const Dim rows = graph.symbol("rows");
  const ValueId logits = graph.input("logits", DType::f32, {rows, {setup.vocabulary}});
  const ValueId sampled = graph.input("sampled", DType::i32, {rows});
  const ValueId tokens = graph.feed_tokens(graph.input("ids", DType::i32, {rows}), sampled);
  const ValueId counts = graph.input("counts", DType::i32, {rows});
  for (const ValueId output : graph.node(LogprobsOp{}, {logits, tokens, counts})) {
    graph.output(output);
  }
  return load(graph, setup);
}

}  // namespace

Adjuster::Adjuster(const SamplingSetup& setup)
    : mask_words_(mask_words(setup.vocabulary)),
      executor_(load_adjuster(setup)),
      settings_(*setup.backend, setup.capacity.logit_rows),
      newest_(*setup.backend, setup.capacity.logit_rows),
      edits_(*setup.backend, setup.capacity.logit_edits),
      masks_(*setup.backend, setup.capacity.sequences * mask_words_) {}

int64_t Adjuster::device_bytes(const Capacity& capacity, int64_t vocabulary) {
  return Mirror<float>::bytes(capacity.logit_rows * vocabulary) +
         Mirror<LogitEdit>::bytes(capacity.logit_edits) +
         Mirror<uint32_t>::bytes(capacity.sequences * mask_words(vocabulary));
}

void Adjuster::launch(const QueuedStep& queued) {
  if (std::ranges::none_of(queued.step, [](const Span& s) { return s.adjustment.has_value(); })) {
    return;
  }
  const int turn = queued.turn;
  std::fill_n(settings_.host(turn), queued.logit_rows, AdjustSettings{});
  std::fill_n(newest_.host(turn), queued.logit_rows, kNoToken);
  int64_t row = -1;
  int32_t edits = 0;
  int32_t masks = 0;
  for (const Span& span : queued.step) {
    row += span.logit_rows;
    if (!span.adjustment) continue;
    const Adjustment& adjustment = *span.adjustment;
    AdjustSettings& settings = settings_.host(turn)[row];
    settings = {adjustment.penalties, edits, static_cast<int32_t>(adjustment.edits.size())};
    newest_.host(turn)[row] = adjustment.newest.value_or(kNoToken);
    std::ranges::copy(adjustment.edits, edits_.host(turn) + edits);
    edits += settings.edits;
    if (!adjustment.mask) continue;
    settings.mask = masks++;
    std::ranges::copy(*adjustment.mask, masks_.host(turn) + settings.mask * mask_words_);
  }

  settings_.send(turn, queued.logit_rows, queued.stream);
  newest_.send(turn, queued.logit_rows, queued.stream);
  edits_.send(turn, edits, queued.stream);
  masks_.send(turn, masks * mask_words_, queued.stream);
  executor_.run({queued.logit_rows},
                {.inputs = {queued.logits, queued.settings, queued.earlier_tokens,
                            settings_.device(), newest_.device(), edits_.device(), masks_.device()},
                 .outputs = {queued.tokens}},
                queued.stream);
}

Scorer::Scorer(const SamplingSetup& setup)
    : executor_(load_scorer(setup)),
      ids_(*setup.backend, setup.capacity.logit_rows),
      counts_(*setup.backend, setup.capacity.logit_rows),
      values_(*setup.backend, setup.capacity.logit_rows * kColumns),
      ranked_(*setup.backend, setup.capacity.logit_rows * kColumns) {}

void Scorer::launch(const QueuedStep& queued) {
  const int turn = queued.turn;
  int32_t* ids = ids_.host(turn);
  int32_t* counts = counts_.host(turn);
  int64_t& rows = rows_.at(turn) = 0;
  std::fill_n(ids, queued.logit_rows, kNoToken);
  std::fill_n(counts, queued.logit_rows, -1);
  int32_t end = 0;
  for (const Span& span : queued.step) {
    std::ranges::copy(span.scored_ids, ids + end);
    std::fill_n(counts + end, span.scored_ids.size(), span.prompt_logprobs);
    end += static_cast<int32_t>(span.logit_rows);
    if (span.logprobs) {
      ids[end - 1] = -end;  // The row's own sampled token.
      counts[end - 1] = static_cast<int32_t>(*span.logprobs);
    }
    if (span.logprobs || !span.scored_ids.empty()) rows = end;
  }
  if (rows == 0) return;

  ids_.send(turn, rows, queued.stream);
  counts_.send(turn, rows, queued.stream);
  executor_.run({rows},
                {.inputs = {queued.logits, queued.tokens, ids_.device(), counts_.device()},
                 .outputs = {values_.device(), ranked_.device()}},
                queued.stream);
  values_.fetch(turn, rows * kColumns, queued.stream);
  ranked_.fetch(turn, rows * kColumns, queued.stream);
}

std::vector<Logprobs> Scorer::read(int turn) const {
  std::vector<Logprobs> rows(rows_.at(turn));
  const float* values = values_.host(turn);
  const int32_t* ranked = ranked_.host(turn);
  for (Logprobs& row : rows) {
    row = {.logprob = values[0], .rank = ranked[0]};
    for (int64_t i = 1; i < kColumns && ranked[i] >= 0; ++i) {
      row.top.emplace_back(ranked[i], values[i]);
    }
    values += kColumns;
    ranked += kColumns;
  }
  return rows;
}

}  // namespace nybble::engine
