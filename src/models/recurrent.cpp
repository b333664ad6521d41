#include "models/recurrent.h"

#include <cfloat>
#include <vector>

#include "core/error.h"
#include "graph/ops/recurrent.h"
#include "models/config.h"

namespace nybble::models {
namespace {

// Where a config keeps the sizes of a RecurrentOp.
struct Fields {
  Json heads;
  Json groups;
  Json key_size;
  Json value_size;
  Json taps;
  Json activation;
};

RecurrentOp read_op(RecurrentOp::Rule rule, const Fields& fields, float epsilon) {
  const auto size = [](const Json& field, int64_t limit) {
    return static_cast<int32_t>(read_size(field, limit));
  };
  const RecurrentOp op{.rule = rule,
                       .heads = size(fields.heads, kMaxHeads),
                       .groups = size(fields.groups, kMaxHeads),
                       .key_size = size(fields.key_size, kMaxHeadSize),
                       .value_size = size(fields.value_size, kMaxHeadSize),
                       .norm_epsilon = epsilon};
  if (op.heads % op.groups != 0) fields.groups.refuse(text("a divisor of the {} heads", op.heads));
  if (read_size(fields.taps, kMaxWidth, kConvolutionTaps) != kConvolutionTaps) {
    fields.taps.refuse(text("{}", kConvolutionTaps));
  }
  if (read_activation(fields.activation) != Activation::silu) fields.activation.refuse("silu");
  return op;
}

// JSON has no infinity: it is written as Python's word, or as an object that holds that word.
void refuse_step_limits(const Json& field) {
  const std::vector<Json> limits = field.items();
  const auto is_infinite = [](const Json& limit) {
    return limit.is_object() ? limit.get<std::string>("__float__", "") == "Infinity"
                             : limit.is_null() || limit.as<double>() >= FLT_MAX;
  };
  if (limits.empty()) return;
  if (limits.size() != 2 || limits[0].as<double>() > 0 || !is_infinite(limits[1])) {
    field.refuse("[0, Infinity], since limits are not implemented");
  }
}

ValueId recur(Decoder& decoder, const std::string& module, const RecurrentOp& op, ValueId x,
              ValueId rates, bool filter_bias) {
  Modules& modules = decoder.modules();
  const auto vector = [&](const char* name, int64_t count, bool present = true) {
    return present ? modules.as_stored({.name = module + name, .columns = count}) : kAbsent;
  };
  const RaggedBatch& batch = decoder.batch();
  return decoder.graph().node(
      op, {x, rates, batch.row_sequences, batch.spans, batch.state_slots},
      {modules.as_stored({module + ".conv1d.weight", op.channels(), 1, kConvolutionTaps}),
       vector(".conv1d.bias", op.channels(), filter_bias), vector(".dt_bias", op.heads),
       vector(".A_log", op.heads), vector(".D", op.heads, !op.is_delta()),
       vector(".norm.weight", op.gain_size())})[0];
}

}  // namespace

ValueId mamba2(Decoder& decoder, const std::string& module, ValueId x) {
  const Json& config = decoder.config();
  const RecurrentOp op = read_op(RecurrentOp::Rule::mamba2,
                                 {.heads = config["mamba_num_heads"],
                                  .groups = first_of(config, {"mamba_n_groups", "n_groups"}),
                                  .key_size = config["ssm_state_size"],
                                  .value_size = config["mamba_head_dim"],
                                  .taps = first_of(config, {"mamba_d_conv", "conv_kernel"}),
                                  .activation = config["mamba_hidden_act"]},
                                 decoder.epsilon());
  refuse_step_limits(first_of(config, {"mamba_dt_limit", "time_step_limit"}));
  const Json filter_bias = first_of(config, {"mamba_conv_bias", "use_conv_bias"});
  const bool bias = config.get("use_bias", false);

  Modules& modules = decoder.modules();
  x = modules.linear(module + ".in_proj", x, op.values() + op.channels() + op.rates(), bias);
  x = recur(decoder, module, op, x, kAbsent, filter_bias.is_null() || filter_bias.as<bool>());
  return modules.linear(module + ".out_proj", x, decoder.width(), bias);
}

ValueId gated_delta_net(Decoder& decoder, const std::string& module, ValueId x) {
  const Json& config = decoder.config();
  const RecurrentOp op = read_op(RecurrentOp::Rule::gated_delta,
                                 {.heads = config["linear_num_value_heads"],
                                  .groups = config["linear_num_key_heads"],
                                  .key_size = config["linear_key_head_dim"],
                                  .value_size = config["linear_value_head_dim"],
                                  .taps = config["linear_conv_kernel_dim"],
                                  .activation = config["hidden_act"]},
                                 decoder.epsilon());
  Modules& modules = decoder.modules();
  GraphBuilder& graph = decoder.graph();
  // Two products, because quantized checkpoints leave the rates' small matrices as floats.
  const ValueId projected =
      graph.concat({modules.linear(module + ".in_proj_z", x, op.values(), false),
                    modules.linear(module + ".in_proj_qkv", x, op.channels(), false)});
  const ValueId rates = graph.concat({modules.logits(module + ".in_proj_b", x, op.heads),
                                      modules.logits(module + ".in_proj_a", x, op.heads)});
  x = recur(decoder, module, op, projected, rates, false);
  return modules.linear(module + ".out_proj", x, decoder.width(), false);
}

}  // namespace nybble::models
