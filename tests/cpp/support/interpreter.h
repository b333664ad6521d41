#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "graph/op.h"
#include "graph/shapes.h"

namespace nybble::test {

// f32 [matrices, rows, columns]
inline Tensor dequantize(const WeightReader& reader, const Weight& weight) {
  constexpr int64_t kStep = 64;
  Tensor values = Tensor::empty(DType::f32, {weight.matrices, weight.rows, weight.columns});
  const int64_t total = weight.matrices * weight.rows;
#pragma omp parallel for schedule(dynamic) if (total > 16 * kStep)
  for (int64_t first = 0; first < total; first += kStep) {
    const Rows rows = reader.read(weight, first, std::min(kStep, total - first));
    for (int64_t i = 0; i < rows.rows; ++i) {
      decode_row(rows, i, values.as<float>() + (first + i) * weight.columns);
    }
  }
  return values;
}

inline double relative_error(const Tensor& actual, const Tensor& expected) {
  const Tensor a = actual.to(DType::f32);
  double error = 0;
  double norm = 0;
  for (int64_t i = 0, count = expected.count(); i < count; ++i) {
    const double value = expected.as<float>()[i];
    error += std::pow(a.as<float>()[i] - value, 2);
    norm += value * value;
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

// Runs a graph as it stands, in f32, with its ops' references. State lasts from run to run.
class Interpreter {
 public:
  Interpreter(Graph graph, std::shared_ptr<const WeightSource> source, int64_t state_units = 0)
      : graph_(std::move(graph)) {
    const WeightReader reader(std::move(source));
    for (const Weight& weight : graph_.weights) weights_.push_back(dequantize(reader, weight));
    for (const Node& node : graph_.nodes) {
      states_.push_back(Tensor::zeros(DType::u8, {state_units, state_need(node).unit_bytes}));
    }
  }

  decltype(ReferenceArgs::round_activations) round_activations;

  std::vector<Tensor> run(const Sizes& sizes, const std::vector<Tensor>& inputs) const {
    std::vector<Tensor> values(graph_.values.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      values[graph_.inputs[i]] = is_float(inputs[i].dtype) ? inputs[i].to(DType::f32) : inputs[i];
    }
    for (size_t index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      ReferenceArgs args{.node = node,
                         .inputs = pick(values, node.inputs),
                         .weights = pick(weights_, node.weights),
                         .state = states_[index].data,
                         .round_activations = round_activations,
                         .sizes = sizes};
      for (const ValueId id : node.outputs) {
        const ValueType& type = graph_.values[id].type;
        values[id] = args.outputs.emplace_back(Tensor::empty(
            is_float(type.dtype) ? DType::f32 : type.dtype, evaluate(type.shape, sizes)));
      }
      find_op(node.op).reference(args);
    }
    std::vector<Tensor> outputs;
    for (const auto& output : pick(values, graph_.outputs)) outputs.push_back(*output);
    return outputs;
  }

 private:
  static std::vector<std::optional<Tensor>> pick(const std::vector<Tensor>& all,
                                                 const std::vector<int32_t>& ids) {
    std::vector<std::optional<Tensor>> picked(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] != kAbsent) picked[i] = all[ids[i]];
    }
    return picked;
  }

  Graph graph_;
  std::vector<Tensor> weights_;
  std::vector<Tensor> states_;
};

}  // namespace nybble::test
