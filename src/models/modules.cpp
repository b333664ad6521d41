#include "models/modules.h"

#include <utility>
#include <vector>

#include "core/error.h"
#include "core/log.h"
#include "graph/weights.h"

namespace nybble::models {
namespace {

MatrixRef matrix_of(const std::string& module, int64_t rows, int64_t columns) {
  return {.name = module + ".weight", .rows = rows, .columns = columns};
}

}  // namespace

Modules::Modules(Checkpoint checkpoint, const BuildOptions& options, GraphBuilder& graph)
    : checkpoint_(std::move(checkpoint)),
      options_(options),
      graph_(graph),
      source_(std::make_shared<MemorySource>(checkpoint_.weights())) {}

ValueId Modules::embedding(const std::string& module, ValueId ids, int64_t vocabulary,
                           int64_t width) {
  return graph_.embedding(ids, as_stored(matrix_of(module, vocabulary, width)), DType::f32);
}

ValueId Modules::rms_norm(const std::string& module, ValueId x, float epsilon) {
  return graph_.rms_norm(x, as_stored(matrix_of(module, 1, columns(x))), epsilon);
}

ValueId Modules::linear(const std::string& module, ValueId x, int64_t outputs, bool bias) {
  const MatrixRef matrix = matrix_of(module, outputs, columns(x));
  LinearWeights weights{.up = graph_.weight(quantizable(matrix))};
  if (bias) weights.up_bias = as_stored({.name = module + ".bias", .columns = outputs});
  return graph_.linear(input_for(matrix, x), weights);
}

ValueId Modules::logits(const std::string& module, ValueId x, int64_t outputs) {
  const MatrixRef matrix = matrix_of(module, outputs, columns(x));
  const LinearWeights weights{.up = as_stored(matrix)};
  return graph_.linear(input_for(matrix, x), weights, {.f32_output = true});
}

ValueId Modules::tied_logits(const std::string& module, const std::string& embedding, ValueId x,
                             int64_t outputs) {
  const MatrixRef head = matrix_of(module, outputs, columns(x));
  const bool own = checkpoint_.has(head.name) && is_quantized(source_->encoding(head));
  return logits(own ? module : embedding, x, outputs);
}

ValueId Modules::experts(const std::string& module, ValueId x, ValueId router_logits, int64_t width,
                         const MoeOp& op) {
  const int64_t count = columns(router_logits);
  const int64_t hidden = columns(x);
  const auto stack = [&](const char* projection, int64_t rows, int64_t row_length) {
    std::vector<Weight> parts;
    parts.reserve(count);
    for (int64_t expert = 0; expert < count; ++expert) {
      const std::string name = text("{}.{}.{}", module, expert, projection);
      parts.push_back(expert_weight(matrix_of(name, rows, row_length)));
    }
    return graph_.weight(stack_weights(text("{}.{}", module, projection), parts));
  };

  MoeWeights weights;
  if (const std::string stacked = module + ".gate_up_proj"; checkpoint_.has(stacked)) {
    const Weight gate_up = expert_weight({stacked, count, 2 * width, hidden});
    weights.gate = graph_.weight(select_rows(gate_up, 0, width));
    weights.up = graph_.weight(select_rows(gate_up, width, width));
    weights.down = graph_.weight(expert_weight({module + ".down_proj", count, hidden, width}));
  } else {
    weights.gate = stack("gate_proj", width, hidden);
    weights.up = stack("up_proj", width, hidden);
    weights.down = stack("down_proj", hidden, width);
  }
  return graph_.moe(x, router_logits, weights, op);
}

WeightId Modules::constant(const std::string& name, const Tensor& values) {
  return graph_.weight(source_->add(name, values));
}

void Modules::check_quantize_option() const {
  if (!options_.quantize || found_floats_) return;
  const std::string_view format = to_string(*options_.quantize);
  require(found_requested_format_,
          "quantize: cannot make {} weights, since this checkpoint is already quantized", format);
  if (checkpoint_.is_quantized()) {
    warn(text("quantize: nothing to do, since this checkpoint is already in {}", format));
  }
}

int64_t Modules::columns(ValueId x) const { return graph_.type(x).shape.back().factor; }

WeightId Modules::as_stored(const MatrixRef& matrix) {
  return graph_.weight(stored_weight(*source_, matrix));
}

Weight Modules::quantizable(const MatrixRef& matrix) {
  Weight weight = stored_weight(*source_, matrix, options_.quantize);
  found_floats_ |= !is_quantized(source_->encoding(matrix));
  found_requested_format_ |= weight.format == options_.quantize;
  return weight;
}

// The experts of a layer share one input, so none can have it scaled or rounded in its own way.
Weight Modules::expert_weight(const MatrixRef& matrix) {
  Weight weight = quantizable(matrix);
  require(!checkpoint_.pre_quant_scale(matrix),
          "{}: a pre_quant_scale on an expert is not implemented", matrix.name);
  require(!options_.quantize_inputs || !checkpoint_.input_quantization(matrix),
          "activations: 'checkpoint' is not implemented for experts such as {}; use auto or full",
          matrix.name);
  return weight;
}

ValueId Modules::input_for(const MatrixRef& matrix, ValueId x) {
  if (const auto scale = checkpoint_.pre_quant_scale(matrix)) {
    x = graph_.binary_constant(BinaryOp::Kind::multiply, x, as_stored(*scale));
  }
  if (!options_.quantize_inputs) return x;
  const auto declared = checkpoint_.input_quantization(matrix);
  if (!declared) return x;
  if (!declared->substitution.empty()) warn(declared->substitution);
  return graph_.quantize(x, {.format = declared->format, .amax = declared->amax});
}

}  // namespace nybble::models
