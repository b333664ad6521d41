#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string_view>
#include <utility>

#include "api/parameters.h"
#include "api/program_state.h"
#include "core/error.h"
#include "graph/arrange.h"
#include "graph/builder.h"
#include "graph/ops/cast.h"
#include "graph/ops/constant.h"
#include "graph/ops/elementwise.h"
#include "graph/validate.h"
#include "nybble/context.h"
#include "nybble/program.h"

namespace nybble {
namespace {

Dim dim_of(const Size& size) { return {size.factor, size.symbols}; }
Size public_size(const Dim& dim) {
  Size size(dim.factor);
  size.symbols = dim.symbols;
  return size;
}

void require_rank(const Parameter& parameter, const char* name, size_t rank, const char* axes) {
  if (parameter.shape().size() == rank) return;
  fail("{}: expected shape {}, found {}", name, axes,
       parameter ? to_string(parameter.shape()) : "no elements");
}

}  // namespace

Size operator*(const Size& a, const Size& b) { return public_size(dim_of(a) * dim_of(b)); }

struct ProgramBuilder::State {
  // Weights are named by role, and numbered from the second of that name on: "up", "up.1".
  WeightId weight(const std::string& role, const Parameter& parameter) {
    if (!parameter) return kAbsent;
    const std::string name = scope.empty() ? role : scope + "." + role;
    const int number = name_counts[name]++;
    return graph.weight(
        parameters.add(number == 0 ? name : text("{}.{}", name, number), parameter));
  }

  ValueId typed(Expr x, DType dtype) {
    return graph.type(x.id).dtype == dtype ? x.id : graph.cast(x.id, dtype);
  }

  ValueId floats(Expr x) { return is_float(graph.type(x.id).dtype) ? x.id : typed(x, DType::f32); }

  // The caller may have put anything in a Size.
  Dim dim(const Size& size) const {
    validate(graph.graph(), "size", {.shape = {{.symbols = size.symbols}}});
    return dim_of(size);
  }

  std::vector<Dim> dims(const std::vector<Size>& shape) const {
    std::vector<Dim> result(shape.size());
    std::ranges::transform(shape, result.begin(), [&](const Size& size) { return dim(size); });
    return result;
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
  std::string scope;
  std::map<std::string, int> name_counts;
  // By their shape and their bytes, which `parameters` keeps.
  std::map<std::pair<Shape, std::string_view>, ValueId> constants;
};

ProgramBuilder::ProgramBuilder() : state_(std::make_unique<State>()) {}
ProgramBuilder::~ProgramBuilder() = default;

Size ProgramBuilder::symbol(const std::string& name, int64_t most) {
  return public_size(state_->graph.symbol(name, most));
}

Size ProgramBuilder::sum(const std::vector<Size>& terms) {
  return public_size(state_->graph.sum(state_->dims(terms)));
}

Expr ProgramBuilder::input(const std::string& name, DType dtype, const std::vector<Size>& shape) {
  return {state_->graph.input(name, dtype, state_->dims(shape))};
}

void ProgramBuilder::output(Expr x, const std::string& name) {
  // A view takes the name, since the value may be an input or another output too.
  GraphBuilder& graph = state_->graph;
  graph.output(name.empty() ? x.id : graph.reshape(x.id, shape_of(graph, x.id)), name);
}

Expr ProgramBuilder::constant(const Tensor& values) {
  require(values.data != nullptr || values.count() == 0,
          "constant: expected data, found a null pointer");
  const Tensor source = to_host(values).contiguous();
  const int64_t count = source.count();
  const int64_t columns = count == 0 || source.shape.empty() ? 1 : source.shape.back();
  const Tensor copy = Tensor::zeros(DType::f32, {std::max<int64_t>(count / columns, 1), columns});
  for (int64_t i = 0; i < count; ++i)
    copy.as<float>()[i] = load_number(source.data, source.dtype, i);

  const std::pair key(source.shape, std::string_view(copy.as<char>(), copy.bytes()));
  if (const auto known = state_->constants.find(key); known != state_->constants.end()) {
    return {known->second};
  }
  const ConstantOp op{count == 0 ? Shape{} : source.shape};
  Expr result{state_->graph.node(op, {}, {state_->weight("constant", copy)})[0]};
  if (count == 0) result = expand(result, {source.shape.begin(), source.shape.end()});
  state_->constants.emplace(key, result.id);
  return result;
}

void ProgramBuilder::set_scope(const std::string& scope) {
  state_->scope = scope;
  state_->graph.set_scope(scope);
}

DType ProgramBuilder::dtype(Expr x) const { return state_->graph.type(x.id).dtype; }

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

Expr ProgramBuilder::convolve(Expr x, const LinearParameters& parameters, const Window& window) {
  std::vector<Slide> slides(window.size.size());
  for (const auto& [list, field] : {std::pair{&window.size, &Slide::size},
                                    {&window.stride, &Slide::stride},
                                    {&window.padding, &Slide::padding},
                                    {&window.dilation, &Slide::dilation}}) {
    require(list->empty() || list->size() == slides.size(),
            "window: expected {} entries like its size, found {}", slides.size(), to_string(*list));
    for (size_t i = 0; i < list->size(); ++i) slides[i].*field = (*list)[i];
  }
  const Expr y = linear({cut_patches(state_->graph, state_->floats(x), slides)}, parameters);
  return {move_axis(state_->graph, y.id, -1, 1)};
}

Expr ProgramBuilder::matmul(Expr a, Expr b) {
  const std::array operands{state_->floats(a), state_->floats(b)};
  return {nybble::matmul(state_->graph, operands[0], operands[1])};
}

Expr ProgramBuilder::attention(Expr queries, Expr keys, Expr values,
                               const AttentionParameters& parameters) {
  const AttentionInputs inputs{
      queries.id, keys.id, values.id, parameters.mask ? parameters.mask->id : kAbsent,
      parameters.bounds ? state_->typed(*parameters.bounds, DType::i32) : kAbsent};
  const auto size = static_cast<float>(shape(queries).empty() ? 1 : shape(queries).back().factor);
  return {attend(state_->graph, inputs, parameters.scale.value_or(1 / std::sqrt(size)),
                 parameters.causal)};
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
  const ValueId logits = state_->typed(router_logits, DType::f32);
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
  const Expr y{state_->graph.moe(input, logits, weights, op)};
  if (!parameters.shared_up && !parameters.shared_down && !parameters.shared_gate) return y;
  return add(y, Expr{state_->shared_expert(x, parameters)});
}

Expr ProgramBuilder::embedding(Expr ids, const Parameter& table, DType dtype) {
  require_rank(table, "table", 2, "[entries, width]");
  return {state_->graph.embedding(state_->typed(ids, DType::i32), state_->weight("table", table),
                                  dtype)};
}

Expr ProgramBuilder::rms_norm(Expr x, const Parameter& gain, float epsilon) {
  return {state_->graph.rms_norm(x.id, state_->weight("weight", gain), epsilon)};
}

Expr ProgramBuilder::layer_norm(Expr x, const Parameter& gain, const Parameter& bias,
                                float epsilon) {
  return {state_->graph.node(RmsNormOp{.epsilon = epsilon, .centred = true}, {x.id},
                             {state_->weight("weight", gain), state_->weight("bias", bias)})[0]};
}

Expr ProgramBuilder::activate(Expr x, Activation activation) {
  return {state_->graph.activate(x.id, activation)};
}

Expr ProgramBuilder::activate(Expr gate, Expr up, Activation activation) {
  return {state_->graph.activate(gate.id, activation, up.id)};
}

Expr ProgramBuilder::elementwise(Function function, const std::vector<Term>& operands) {
  require(std::ssize(operands) == operand_count(function),
          "elementwise: expected {} operands, found {}", operand_count(function), operands.size());
  std::array<float, 3> numbers{};
  std::vector<ValueId> inputs(operands.size(), kAbsent);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (const Expr* value = std::get_if<Expr>(&operands[i])) {
      inputs[i] = state_->floats(*value);
    } else {
      numbers[i] = std::get<float>(operands[i]);
    }
  }
  return {
      state_->graph.node(ElementwiseOp{function, numbers[0], numbers[1], numbers[2]}, inputs)[0]};
}

Expr ProgramBuilder::reduce(Expr x, Reduction reduction, int axis) {
  return {nybble::reduce(state_->graph, state_->floats(x), reduction, axis)};
}

Expr ProgramBuilder::quantize(Expr x, Format format, float amax) {
  return {state_->graph.quantize(x.id, {.format = format, .amax = amax})};
}

Expr ProgramBuilder::cast(Expr x, DType dtype) { return {state_->graph.cast(x.id, dtype)}; }

Expr ProgramBuilder::reshape(Expr x, const std::vector<Size>& shape) {
  return {state_->graph.reshape(x.id, state_->dims(shape))};
}

Expr ProgramBuilder::permute(Expr x, const std::vector<int>& axes) {
  return {nybble::permute(state_->graph, state_->floats(x), axes)};
}

Expr ProgramBuilder::expand(Expr x, const std::vector<Size>& shape) {
  return {nybble::expand(state_->graph, state_->floats(x), state_->dims(shape))};
}

Expr ProgramBuilder::slice(Expr x, int axis, const Size& first, const Size& count, int64_t step) {
  return {nybble::slice(state_->graph, state_->floats(x), axis, state_->dim(first),
                        state_->dim(count), step)};
}

Expr ProgramBuilder::concat(const std::vector<Expr>& parts, int axis) {
  std::vector<ValueId> ids(parts.size());
  std::ranges::transform(parts, ids.begin(), [&](Expr part) { return state_->floats(part); });
  return {concat_along(state_->graph, ids, axis)};
}

Expr ProgramBuilder::take(Expr x, Expr indices, int axis) {
  const ValueId table = state_->floats(x);
  return {nybble::take(state_->graph, table, state_->typed(indices, DType::i32), axis)};
}

Program ProgramBuilder::compile(const ProgramOptions& options) const {
  // Copies, so that building can go on.
  StoredProgram program{state_->graph.graph(), std::make_shared<ParameterSet>(state_->parameters)};
  return Program(std::make_shared<ProgramState>(std::move(program), options));
}

}  // namespace nybble
