#include "quantize/experts.h"

#include <algorithm>

#include "core/activation.h"
#include "quantize/plan.h"

namespace nybble::quantizer {
namespace {

constexpr int64_t kTokensAtOnce = 1024;

// [outputs, tokens], from x [inputs, tokens]. A bias may be a row or a column.
Matrix project(const Matrix& weights, const Matrix& bias, const Matrix& x) {
  Matrix y = multiply(weights, x);
  if (bias.rows() == 0) return y;
  for (int64_t row = 0; row < y.rows(); ++row) {
    const float offset = bias.rows() == 1 ? bias[0][row] : bias[row][0];
    for (int64_t token = 0; token < y.columns(); ++token) y[row][token] += offset;
  }
  return y;
}

}  // namespace

ExpertInputs::ExpertInputs(const Graph& graph, const Node& node, const WeightReader& reader)
    : graph_(graph),
      node_(node),
      reader_(reader),
      op_(node.as<MoeOp>()),
      visits_(graph.weights[node.weights[MoeOp::kUp]].matrices) {}

void ExpertInputs::add(Matrix x, const Matrix& router_logits) {
  const Matrix& tokens = tokens_.emplace_back(std::move(x));
  all_.add(tokens, false, 1);
  const WeightId id = node_.weights[MoeOp::kChoiceBias];
  const Matrix bias = id == kAbsent ? Matrix() : Matrix(reader_.read(graph_.weights[id], 0, 1));
  for (int64_t row = 0; row < tokens.rows(); ++row) {
    for (const Route& route :
         route_token(op_, router_logits.row(row), id == kAbsent ? nullptr : bias[0])) {
      visits_[route.expert].push_back({tokens[row], route.share});
    }
  }
}

Matrix ExpertInputs::read(MoeOp::WeightSlot slot, int64_t expert) const {
  if (node_.weights[slot] == kAbsent) return {};
  const Weight weight =
      weight_of_expert(graph_.weights[node_.weights[slot]], expert, std::ssize(visits_));
  return Matrix(reader_.read(weight, 0, weight.rows));
}

// Two Gram matrices and two weights, then the tokens twice and their products three times.
int64_t ExpertInputs::working_bytes(int64_t hidden, int64_t width) {
  return 4 * ((hidden + width) * (hidden + width) + kTokensAtOnce * (2 * hidden + 3 * width));
}

std::pair<InputStatistics, InputStatistics> ExpertInputs::statistics(int64_t expert,
                                                                     bool with_gram) const {
  std::pair<InputStatistics, InputStatistics> result;
  const std::vector<Visit>& visits = visits_[expert];
  const Matrix up = read(MoeOp::kUp, expert);
  const Matrix gate = read(MoeOp::kGate, expert);
  for (int64_t first = 0; first < std::ssize(visits); first += kTokensAtOnce) {
    Matrix x(std::min(kTokensAtOnce, std::ssize(visits) - first), up.columns());
    for (int64_t row = 0; row < x.rows(); ++row) {
      const Visit& visit = visits[first + row];
      const float factor = op_.weigh_inputs ? visit.share : 1;
      for (int64_t i = 0; i < x.columns(); ++i) x[row][i] = factor * visit.token[i];
    }
    result.first.add(x, with_gram, 1);

    x = x.transposed();
    Matrix inner = project(up, read(MoeOp::kUpBias, expert), x);
    const Matrix gates = project(gate, read(MoeOp::kGateBias, expert), x);
    for (int64_t row = 0; row < inner.rows(); ++row) {
      for (int64_t token = 0; token < inner.columns(); ++token) {
        float& y = inner[row][token];
        y = gate.rows() == 0 ? activate(op_.activation, y)
                             : activate_gated(op_.activation, gates[row][token], y);
      }
    }
    result.second.add(inner.transposed(), with_gram, 1);
  }
  return result;
}

}  // namespace nybble::quantizer
