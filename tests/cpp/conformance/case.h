#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "support/test_weights.h"

namespace nybble::test {

// Bounds on the relative L2 error against the op's reference.
constexpr double kExact = 0;  // Once the reference is rounded to the output's type.
constexpr double kLinearTolerance = 5e-3;
constexpr double kMoeTolerance = 8e-3;
constexpr double kAttentionTolerance = 1e-2;  // Queries, keys and shares are each rounded to bf16.
constexpr double kRecurrentTolerance = 1e-2;  // Each product's operands are rounded to bf16.
// For ops that round once. bf16 is off by at most 2^-8; f32 leaves room for vectorised exp and sin.
constexpr double rounding_tolerance(DType dtype) { return dtype == DType::f32 ? 1e-4 : 4e-3; }

// One launch.
struct Step {
  Sizes sizes;
  // Changes the inputs before they are rounded to their types. Floats start random, integers zero.
  std::function<void(std::span<const Tensor> inputs)> edit;
};

// A graph of one node, and launches that share its weights and its state. It holds no data, so
// it is cheap to make and to plan.
struct Case {
  std::string name;
  double tolerance = kExact;
  std::vector<Step> steps;
  int64_t state_units = 0;
  bool ignore_nan = false;  // Where the reference gives NaN, any result will do.
  // Replaces the comparison with the reference. Says what is wrong, if anything.
  std::function<std::string(std::span<const Tensor> inputs, const Tensor& output)> judge;
  std::shared_ptr<TestWeights> weights = std::make_shared<TestWeights>();
  Graph graph;

  const Node& node() const { return graph.nodes.front(); }
};

using Cases = std::vector<Case>;

// Gives a case the builder's one node, with all of its outputs.
inline Case& add_case(Cases& cases, Case test, GraphBuilder& builder) {
  test.graph = builder.finish();
  test.graph.outputs = test.node().outputs;
  return cases.emplace_back(std::move(test));
}

// One step for each value of a graph's only symbol.
inline std::vector<Step> steps_at(const std::vector<int64_t>& sizes,
                                  const decltype(Step::edit)& edit = {}) {
  std::vector<Step> steps;
  steps.reserve(sizes.size());
  for (const int64_t size : sizes) steps.push_back({{size}, edit});
  return steps;
}

inline std::vector<int64_t> token_counts() { return {0, 1, 3, 8, 17, 33, 300}; }

inline TestWeights::Edit scale_rows(float factor) {
  return [=](Rows& rows, int64_t /*first_row*/) {
    for (float& scale : floats(rows.row_scales)) scale *= factor;
  };
}

// Rounds the first input as a QuantizeOp would have. One token in 64 is far below the others.
decltype(Step::edit) rounded_input(const QuantizeOp& op);

std::vector<Encoding> all_encodings();

// `dtype` is the device's compute type.
void add_attention_cases(Cases& cases, DType dtype);
void add_dense_attention_cases(Cases& cases, DType dtype);
void add_general_op_cases(Cases& cases, DType dtype);
void add_latent_cases(Cases& cases, DType dtype);
void add_linear_cases(Cases& cases, DType dtype);
void add_moe_cases(Cases& cases, DType dtype);
void add_recurrent_cases(Cases& cases, DType dtype);
void add_rounding_cases(Cases& cases, DType dtype);
void add_sample_cases(Cases& cases);
void add_small_op_cases(Cases& cases, DType dtype);

Cases all_cases(DType dtype);

}  // namespace nybble::test
