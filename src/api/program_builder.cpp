#include <algorithm>
#include <array>
#include <utility>

#include "api/parameters.h"
#include "api/program_state.h"
#include "core/error.h"
#include "graph/builder.h"
#include "nybble/program.h"

namespace nybble {
namespace {

Dim dim_of(const Size& size) { return {size.factor, size.symbols}; }
Size public_size(const Dim& dim) {
  Size size(dim.factor);
  size.symbols = dim.symbols;
  return size;
}

std::vector<Dim> dims_of(const std::vector<Size>& shape) {
  std::vector<Dim> dims(shape.size());
  std::ranges::transform(shape, dims.begin(), dim_of);
  return dims;
}

void require_rank(const Parameter& parameter, const char* name, size_t rank, const char* axes) {
  if (parameter.shape().size() == rank) return;
  fail("{}: expected shape {}, found {}", name, axes,
       parameter ? to_string(parameter.shape()) : "no elements");
}

}  // namespace

Size operator*(const Size& a, const Size& b) {
  return public_size(product(std::array{dim_of(a), dim_of(b)}));
}

struct ProgramBuilder::State {
  // Weights are named by role, and numbered from the second of that role on: "up", "up.1".
  WeightId weight(const std::string& role, const Parameter& parameter) {
    if (!parameter) return kAbsent;
    const int number = role_counts[role]++;
    return graph.weight(
        parameters.add(number == 0 ? role : text("{}.{}", role, number), parameter));
  }

  ValueId rounded(Expr x, const Rounding& rounding) {
    return rounding.format == Format::fp32 ? x.id
                                           : graph.quantize(x.id, {rounding.format, rounding.amax});
  }

  ValueId shared_expert(Expr x, const MoeParameters& moe) {
    require_rank(moe.shared_up, "shared_up", 2, "[width, hidden]");
    require_rank(moe.shared_down, "shared_down", 2, "[hidden, width]");
    require(!moe.gate == !moe.shared_gate,
            "shared_gate: expected one just if the experts have a gate");
    const ValueId inner = graph.linear(
        x.id,
        {.up = weight("shared_up", moe.shared_up), .gate = weight("shared_gate", moe.shared_gate)},
        {.activation = moe.activation});
    return graph.linear(inner, {.up = weight("shared_down", moe.shared_down)});
  }

  GraphBuilder graph;
  ParameterSet parameters;
  std::map<std::string, int> role_counts;
};

ProgramBuilder::ProgramBuilder() : state_(std::make_unique<State>()) {}
ProgramBuilder::~ProgramBuilder() = default;

Size ProgramBuilder::symbol(const std::string& name) {
  return public_size(state_->graph.symbol(name));
}

Expr ProgramBuilder::input(const std::string& name, DType dtype, const std::vector<Size>& shape) {
  return {state_->graph.input(name, dtype, dims_of(shape))};
}

void ProgramBuilder::output(Expr x) { state_->graph.output(x.id); }

std::vector<Size> ProgramBuilder::shape(Expr x) const {
  std::vector<Size> sizes;
  for (const Dim& dim : state_->graph.type(x.id).shape) sizes.push_back(public_size(dim));
  return sizes;
}

Expr ProgramBuilder::linear(Expr x, const LinearParameters& parameters) {
  require_rank(parameters.up, "weight", 2, "[outputs, inputs]");
  const LinearWeights weights{.up = state_->weight("weight", parameters.up),
                              .gate = state_->weight("gate", parameters.gate),
                              .up_bias = state_->weight("bias", parameters.bias),
                              .gate_bias = state_->weight("gate_bias", parameters.gate_bias)};
  return {state_->graph.linear(state_->rounded(x, parameters.round_input), weights,
                               {.activation = parameters.activation})};
}

Expr ProgramBuilder::moe(Expr x, Expr router_logits, const MoeParameters& parameters) {
  require_rank(parameters.up, "up", 3, "[experts, width, hidden]");
  require_rank(parameters.down, "down", 3, "[experts, hidden, width]");
  const MoeWeights weights{.up = state_->weight("up", parameters.up),
                           .gate = state_->weight("gate", parameters.gate),
                           .up_bias = state_->weight("up_bias", parameters.up_bias),
                           .gate_bias = state_->weight("gate_bias", parameters.gate_bias),
                           .down = state_->weight("down", parameters.down),
                           .down_bias = state_->weight("down_bias", parameters.down_bias),
                           .choice_bias = state_->weight("choice_bias", parameters.choice_bias)};
  if (state_->graph.type(router_logits.id).dtype != DType::f32) {
    router_logits = cast(router_logits, DType::f32);
  }
  const MoeOp op{.activation = parameters.activation,
                 .routing = parameters.routing,
                 .top_k = parameters.top_k,
                 .groups = parameters.groups,
                 .top_groups = parameters.top_groups,
                 .keys_per_group = parameters.scores_per_group,
                 .scale = parameters.scale,
                 .weigh_inputs = parameters.weigh_inputs,
                 .inner_format = parameters.round_inner.format,
                 .inner_amax = parameters.round_inner.amax};
  const ValueId input = state_->rounded(x, parameters.round_input);
  const Expr y{state_->graph.moe(input, router_logits.id, weights, op)};
  if (!parameters.shared_up && !parameters.shared_down && !parameters.shared_gate) return y;
  return add(y, Expr{state_->shared_expert(x, parameters)});
}

Expr ProgramBuilder::embedding(Expr ids, const Parameter& table, DType dtype) {
  require_rank(table, "table", 2, "[entries, width]");
  return {state_->graph.embedding(ids.id, state_->weight("table", table), dtype)};
}

Expr ProgramBuilder::rms_norm(Expr x, const Parameter& gain, float epsilon) {
  return {state_->graph.rms_norm(x.id, state_->weight("gain", gain), epsilon)};
}

Expr ProgramBuilder::activate(Expr x, Activation activation) {
  return {state_->graph.activate(x.id, activation)};
}

Expr ProgramBuilder::activate(Expr gate, Expr up, Activation activation) {
  return {state_->graph.activate(gate.id, activation, up.id)};
}

Expr ProgramBuilder::add(Expr a, Expr b) { return {state_->graph.add(a.id, b.id)}; }

Expr ProgramBuilder::add(Expr a, const Parameter& b) {
  return {state_->graph.binary_constant(BinaryOp::Kind::add, a.id, state_->weight("addend", b))};
}

Expr ProgramBuilder::multiply(Expr a, Expr b) {
  return {state_->graph.binary(BinaryOp::Kind::multiply, a.id, b.id)};
}

Expr ProgramBuilder::multiply(Expr a, const Parameter& b) {
  return {
      state_->graph.binary_constant(BinaryOp::Kind::multiply, a.id, state_->weight("factor", b))};
}

Expr ProgramBuilder::quantize(Expr x, Format format, float amax) {
  return {state_->graph.quantize(x.id, {.format = format, .amax = amax})};
}

Expr ProgramBuilder::cast(Expr x, DType dtype) { return {state_->graph.cast(x.id, dtype)}; }

Expr ProgramBuilder::reshape(Expr x, const std::vector<Size>& shape) {
  return {state_->graph.reshape(x.id, dims_of(shape))};
}

Expr ProgramBuilder::concat(const std::vector<Expr>& parts) {
  std::vector<ValueId> ids(parts.size());
  std::ranges::transform(parts, ids.begin(), &Expr::id);
  return {state_->graph.concat(std::move(ids))};
}

Program ProgramBuilder::compile(const ProgramOptions& options) const {
  // Copies, so that building can go on.
  Graph graph = GraphBuilder(state_->graph).finish();
  require(!graph.inputs.empty() && !graph.outputs.empty(),
          "program: expected at least one input and one output, found {} and {}",
          graph.inputs.size(), graph.outputs.size());
  return Program(std::make_shared<ProgramState>(
      std::move(graph), std::make_shared<ParameterSet>(state_->parameters), options));
}

}  // namespace nybble
