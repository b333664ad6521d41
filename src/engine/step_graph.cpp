#include "engine/step_graph.h"

#include <utility>

#include "graph/ops/sample.h"

namespace nybble::engine {

StepGraph build_step_graph(const Checkpoint& checkpoint, const models::BuildOptions& options) {
  GraphBuilder graph;
  // In the order of StepShape::sizes.
  const Dim tokens = graph.symbol("tokens");
  const Dim sequences = graph.symbol("sequences");
  const Dim table_pages = graph.symbol("table_pages");
  const Dim window_table_pages = graph.symbol("window_table_pages");
  const Dim rows = graph.symbol("logit_rows");
  const Dim earlier_rows = graph.symbol("earlier_tokens");

  // In the order of StepGraph::Input.
  const ValueId ids = graph.input("ids", DType::i32, {tokens});
  const RaggedBatch batch{
      .positions = graph.input("positions", DType::i32, {tokens}),
      .row_sequences = graph.input("row_sequences", DType::i32, {tokens}),
      .spans = graph.input("spans", DType::i32, {sequences, {2}}),
      .page_table = graph.input("page_table", DType::i32, {sequences, table_pages}),
      .window_page_table =
          graph.input("window_page_table", DType::i32, {sequences, window_table_pages}),
      .state_slots = graph.input("state_slots", DType::i32, {sequences, {2}})};
  const ValueId logit_rows = graph.input("logit_rows", DType::i32, {rows});
  const ValueId settings =
      graph.input("settings", DType::f32, {rows, {sizeof(SampleSettings) / sizeof(float)}});
  const ValueId earlier = graph.input("earlier_tokens", DType::i32, {earlier_rows});

  models::Model model = models::build_model(
      checkpoint, options,
      {.ids = graph.feed_tokens(ids, earlier), .batch = batch, .logit_rows = logit_rows}, graph);
  graph.output(model.logits, "logits");
  graph.output(graph.sample(model.logits, settings), "tokens");
  return {.graph = graph.finish(), .model = std::move(model)};
}

}  // namespace nybble::engine
