#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "engine/step.h"
#include "engine/step_graph.h"

namespace nybble::engine {

// Whether each span is one token, with logits.
bool is_decode(const Step& step);

// The shape that a step runs at. Page tables come in a few widths, so that plans are reused, and
// with `pad_decode` so do the batches of decode steps.
StepShape shape_of(const Step& step, const Capacity& capacity, bool pad_decode);
// No step is larger in any size.
StepShape largest_shape(const Capacity& capacity);

// The inputs that the host sends, laid out in one block so that a step costs one copy.
class StepBlock {
 public:
  static constexpr int kInputs = StepGraph::kEarlierTokens;

  explicit StepBlock(const StepShape& shape);

  int64_t bytes() const { return offsets_.back(); }
  int64_t offset(int input) const { return offsets_.at(input); }
  void write(const Step& step, std::byte* block) const;

 private:
  StepShape shape_;
  std::array<int64_t, kInputs + 1> offsets_{};
};

}  // namespace nybble::engine
