#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "graph/ops/moe.h"
#include "quantize/compensation.h"

namespace nybble::quantizer {

// The calibration tokens that a mixture sends to each of its experts. Statistics for all experts at
// once would not fit in memory, so the tokens are kept and each expert's are worked out on demand.
class ExpertInputs {
 public:
  // All arguments must outlive this.
  ExpertInputs(const Graph& graph, const Node& node, const WeightReader& reader);

  void add(Matrix x, const Matrix& router_logits);

  // Of all tokens, whichever experts they went to.
  float amax() const { return all_.amax; }
  // For the inputs of the expert's first and last projection. Callable from several threads.
  std::pair<InputStatistics, InputStatistics> statistics(int64_t expert, bool with_gram) const;
  // The most memory that such a call takes.
  static int64_t working_bytes(int64_t hidden, int64_t width);

 private:
  struct Visit {
    const float* token;
    float share;
  };

  Matrix read(MoeOp::WeightSlot slot, int64_t expert) const;  // Empty if the node has none.

  const Graph& graph_;
  const Node& node_;
  const WeightReader& reader_;
  MoeOp op_;
  std::vector<Matrix> tokens_;
  std::vector<std::vector<Visit>> visits_;  // By expert.
  InputStatistics all_;
};

}  // namespace nybble::quantizer
