#include "models/modules.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/log.h"
#include "graph/weights.h"
#include "models/centred_gains.h"

namespace nybble::models {
namespace {

MatrixRef matrix_of(const std::string& module, int64_t rows, int64_t columns) {
  return {.name = module + ".weight", .rows = rows, .columns = columns};
}

std::vector<float> middle_row(const WeightSource& source, const MatrixRef& matrix) {
  std::vector<float> values(matrix.columns);
  decode_row(source.read(matrix, matrix.rows / 2, 1), 0, values.data());
  return values;
}

}  // namespace

Modules::Modules(Checkpoint checkpoint, const BuildOptions& options, GraphBuilder& graph)
    : checkpoint_(std::move(checkpoint)),
      options_(options),
      graph_(graph),
      source_(std::make_shared<MemorySource>(with_centred_gains(checkpoint_.weights()))) {}

ValueId Modules::embedding(const std::string& module, ValueId ids, int64_t vocabulary,
                           int64_t width) {
  return graph_.embedding(ids, as_stored(matrix_of(module, vocabulary, width)), DType::f32);
}

ValueId Modules::rms_norm(const std::string& module, ValueId x, float epsilon) {
  const MatrixRef stored = matrix_of(module, 1, columns(x));
  Weight gain = stored_weight(*source_, centred_norms_ ? plus_one(stored) : stored);
  gain.name = stored.name;
  return graph_.rms_norm(x, graph_.weight(std::move(gain)), epsilon);
}

ValueId Modules::linear(const std::string& module, ValueId x, int64_t outputs, bool bias) {
  const MatrixRef matrix = matrix_of(module, outputs, columns(x));
  const LinearWeights weights{.up = graph_.weight(quantizable(matrix)),
                              .up_bias = bias_of(module, outputs, bias)};
  return graph_.linear(input_for(matrix, x), weights);
}

ValueId Modules::linear(const std::string& module, ValueId x, const HeadRows& rows, bool bias) {
  const auto select = [&](const Weight& whole) {
    return graph_.weight(
        flatten_stack(select_head_rows(whole, rows.heads, rows.first, rows.count)));
  };
  const MatrixRef matrix = matrix_of(module, rows.heads * rows.stored, columns(x));
  LinearWeights weights{.up = select(quantizable(matrix))};
  if (bias)
    weights.up_bias = select(stored_weight(*source_, {module + ".bias", 1, matrix.rows, 1}));
  return graph_.linear(input_for(matrix, x), weights);
}

Weight Modules::stored(const std::string& module, int64_t rows, int64_t columns) const {
  const MatrixRef matrix = matrix_of(module, rows, columns);
  require(!checkpoint_.pre_quant_scale(matrix), "{}: a pre_quant_scale is not implemented here",
          matrix.name);
  return stored_weight(*source_, matrix);
}

ValueId Modules::attention(const std::string& module, ValueId qkv, const RaggedBatch& batch,
                           AttentionOp op, bool sinks) {
  choose_cache(module, op);
  const MatrixRef sink_scores{.name = module + ".sinks", .columns = op.heads};
  return graph_.attention(qkv, batch, op, sinks ? as_stored(sink_scores) : kAbsent);
}

void Modules::choose_cache(const std::string& module, AttentionOp& op) {
  const std::optional<Format> declared = checkpoint_.kv_cache_format();
  const bool asked = options_.kv_cache == KvCache::fp8;
  if (!asked && (options_.kv_cache == KvCache::bf16 || declared != Format::fp8)) return;
  // Scales for a cache of another format would clip or waste most of FP8's range.
  KvScales scales;
  if (declared.value_or(Format::fp8) == Format::fp8) scales = checkpoint_.kv_scales(module);
  if (op.keys_are_values) scales.value = scales.key;
  if (!scales.key || !scales.value) {
    if (missing_kv_scale_.empty()) {
      missing_kv_scale_ = text("{} of {}", scales.key ? "v_scale" : "k_scale", module);
    }
    if (!asked) return;
  }
  op.fp8_cache = true;
  op.key_scale = scales.key.value_or(1);
  op.value_scale = scales.value.value_or(1);
}

ValueId Modules::logits(const std::string& module, ValueId x, int64_t outputs, bool bias) {
  const MatrixRef matrix = matrix_of(module, outputs, columns(x));
  const LinearWeights weights{.up = as_stored(matrix), .up_bias = bias_of(module, outputs, bias)};
  return graph_.linear(input_for(matrix, x), weights, {.f32_output = true});
}

ValueId Modules::tied_logits(const std::string& module, const std::string& embedding, ValueId x,
                             int64_t outputs) {
  const MatrixRef head = matrix_of(module, outputs, columns(x));
  const MatrixRef table = matrix_of(embedding, outputs, head.columns);
  // Training a head changes all of its rows, so one row tells it from a mere copy.
  const bool own =
      checkpoint_.has(head.name) && (is_quantized(source_->encoding(head)) ||
                                     middle_row(*source_, head) != middle_row(*source_, table));
  return logits(own ? module : embedding, x, outputs);
}

ValueId Modules::experts(const std::string& block, ValueId x, ValueId router_logits,
                         const ExpertOptions& options, const MoeOp& op) {
  const int64_t count = columns(router_logits);
  const bool stacked = options.usually_stacked
                           ? !checkpoint_.has(block + ".experts.0.down_proj.weight")
                           : checkpoint_.has(text("{}.{}", block, options.gate_up_stack));
  ExpertRoundings roundings;
  MoeWeights weights = stacked ? stacked_experts(block, count, columns(x), options, roundings)
                               : separate_experts(block, count, columns(x), options, roundings);
  if (options.choice_bias) {
    weights.choice_bias =
        as_stored({.name = block + ".gate.e_score_correction_bias", .columns = count});
  }
  if (op.weigh_inputs) roundings.input.note_later_factor();
  if (const auto input = roundings.input.settle()) x = graph_.quantize(x, *input);
  MoeOp rounded = op;
  if (const auto inner = roundings.inner.settle()) {
    rounded.inner_format = inner->format;
    rounded.inner_amax = inner->amax;
  }
  return graph_.moe(x, router_logits, weights, rounded);
}

MoeWeights Modules::separate_experts(const std::string& block, int64_t count, int64_t hidden,
                                     const ExpertOptions& options, ExpertRoundings& roundings) {
  const auto stack = [&](const char* projection, int64_t outputs, int64_t inputs,
                         SharedRounding& rounding, WeightId& matrices, WeightId& biases) {
    std::vector<Weight> matrix_parts;
    std::vector<Weight> bias_parts;
    for (int64_t expert = 0; expert < count; ++expert) {
      const std::string module = text("{}.experts.{}.{}", block, expert, projection);
      matrix_parts.push_back(expert_weight(matrix_of(module, outputs, inputs), rounding));
      if (!options.bias) continue;
      bias_parts.push_back(stored_weight(*source_, {.name = module + ".bias", .columns = outputs}));
    }
    const std::string name = text("{}.experts.{}", block, projection);
    matrices = graph_.weight(stack_weights(name, matrix_parts));
    if (options.bias) biases = graph_.weight(stack_weights(name + ".bias", bias_parts));
  };
  MoeWeights weights;
  if (options.gated) {
    stack("gate_proj", options.width, hidden, roundings.input, weights.gate, weights.gate_bias);
  }
  stack("up_proj", options.width, hidden, roundings.input, weights.up, weights.up_bias);
  stack("down_proj", hidden, options.width, roundings.inner, weights.down, weights.down_bias);
  return weights;
}

MoeWeights Modules::stacked_experts(const std::string& block, int64_t count, int64_t hidden,
                                    const ExpertOptions& options, ExpertRoundings& roundings) {
  const int64_t width = options.width;
  const std::string gate_up = text("{}.{}", block, options.gate_up_stack);
  const std::string down = text("{}.{}", block, options.down_stack);
  const auto split = [&](const Weight& both, WeightId& gate, WeightId& up) {
    const int64_t step = options.interleaved ? 2 : 1;
    if (options.gated) gate = graph_.weight(select_rows(both, 0, width, step));
    up =
        graph_.weight(options.gated ? select_rows(both, step == 2 ? 1 : width, width, step) : both);
  };
  const int64_t rows = options.gated ? 2 * width : width;
  MoeWeights weights;
  split(expert_weight({gate_up, count, rows, hidden, options.transposed}, roundings.input),
        weights.gate, weights.up);
  weights.down = graph_.weight(
      expert_weight({down, count, hidden, width, options.transposed}, roundings.inner));
  if (options.bias) {
    // As one column, so that they split as the matrix does.
    split(stored_weight(*source_, {gate_up + "_bias", count, rows, 1}), weights.gate_bias,
          weights.up_bias);
    weights.down_bias = as_stored({down + "_bias", count, 1, hidden});
  }
  return weights;
}

WeightId Modules::constant(const std::string& name, const Tensor& values) {
  return graph_.weight(source_->add(name, values));
}

WeightId Modules::filled(int64_t count, double value) {
  const auto [known, is_new] = filled_.try_emplace(text("{} x {}", count, value));
  if (is_new) {
    const Tensor values = Tensor::empty(DType::f32, {count});
    std::fill_n(values.as<float>(), count, static_cast<float>(value));
    known->second = constant(known->first, values);
  }
  return known->second;
}

void Modules::check_quantize_option() const {
  require(options_.quantize || !options_.only_experts, "only: expected a format to quantize to");
  require(found_quantizable_, "only: this model has no experts");
  if (!options_.quantize || found_floats_) return;
  const std::string_view format = to_string(*options_.quantize);
  require(found_requested_format_,
          "quantize: cannot make {} weights, since this checkpoint is already quantized", format);
  if (checkpoint_.is_quantized()) {
    warn(text("quantize: nothing to do, since this checkpoint is already in {}", format));
  }
}

void Modules::report_kv_cache() const {
  const std::optional<Format> declared = checkpoint_.kv_cache_format();
  if (!missing_kv_scale_.empty() && !checkpoint_.is_random()) {
    warn(text("the checkpoint has no FP8 {}; {}", missing_kv_scale_,
              options_.kv_cache == KvCache::fp8 ? "each missing scale of the KV cache is 1"
                                                : "such layers keep their KV cache in bf16"));
  } else if (options_.kv_cache == KvCache::automatic && declared && declared != Format::fp8) {
    warn(text("the checkpoint declares a KV cache in {}; nybble keeps it in bf16",
              to_string(*declared)));
  }
}

int64_t Modules::columns(ValueId x) const { return graph_.type(x).shape.back().factor; }

WeightId Modules::as_stored(const MatrixRef& matrix) {
  return graph_.weight(stored_weight(*source_, matrix));
}

WeightId Modules::bias_of(const std::string& module, int64_t outputs, bool present) {
  return present ? as_stored({.name = module + ".bias", .columns = outputs}) : kAbsent;
}

Weight Modules::quantizable(const MatrixRef& matrix, bool is_expert) {
  if (options_.only_experts && !is_expert) return stored_weight(*source_, matrix);
  found_quantizable_ = true;
  Weight weight = stored_weight(*source_, matrix, options_.quantize);
  found_floats_ |= !is_quantized(source_->encoding(matrix));
  found_requested_format_ |= weight.format == options_.quantize;
  return weight;
}

// The experts of a layer share one input, so none can have it scaled or rounded in its own way.
Weight Modules::expert_weight(const MatrixRef& matrix, SharedRounding& rounding) {
  Weight weight = quantizable(matrix, /*is_expert=*/true);
  require(!checkpoint_.pre_quant_scale(matrix),
          "{}: a pre_quant_scale on an expert is not implemented", matrix.name);
  if (options_.quantize_inputs) rounding.add(matrix.name, checkpoint_.input_quantization(matrix));
  return weight;
}

ValueId Modules::input_for(const MatrixRef& matrix, ValueId x) {
  if (const auto scale = checkpoint_.pre_quant_scale(matrix)) {
    x = graph_.binary_constant(BinaryOp::Kind::multiply, x, as_stored(*scale));
  }
  if (!options_.quantize_inputs) return x;
  SharedRounding rounding;
  rounding.add(matrix.name, checkpoint_.input_quantization(matrix));
  const auto op = rounding.settle();
  return op ? graph_.quantize(x, *op) : x;
}

}  // namespace nybble::models
