#include "models/model.h"

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/log.h"
#include "models/families.h"

namespace nybble::models {
namespace {

struct Family {
  std::string_view architecture;
  std::string_view model_type;
  ValueId (*build)(Decoder& decoder);
  Names names;
};

constexpr Names kLlamaMultimodal{.trunk = "language_model.model", .head = "language_model.lm_head"};
constexpr Names kQwenMultimodal{.trunk = "model.language_model"};

constexpr std::array kFamilies{
    Family{"DeepseekV2ForCausalLM", "deepseek_v2", deepseek_v2},
    Family{"DeepseekV3ForCausalLM", "deepseek_v3", deepseek_v3},
    Family{"GptOssForCausalLM", "gpt_oss", gpt_oss},
    Family{"GraniteMoeForCausalLM", "granitemoe", granite_moe},
    Family{"LlamaForCausalLM", "llama", llama},
    Family{"Llama4ForCausalLM", "llama4_text", llama4},
    Family{"Llama4ForConditionalGeneration", "llama4", llama4, kLlamaMultimodal},
    Family{"NemotronHForCausalLM",
           "nemotron_h",
           nemotron_h,
           {.trunk = "backbone", .embedding = "embeddings", .final_norm = "norm_f"}},
    Family{"Qwen2ForCausalLM", "qwen2", qwen2},
    Family{"Qwen3ForCausalLM", "qwen3", qwen3},
    Family{"Qwen3_5ForCausalLM", "qwen3_5_text", qwen3_5},
    Family{"Qwen3_5ForConditionalGeneration", "qwen3_5", qwen3_5, kQwenMultimodal},
    Family{"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", qwen3_5_moe},
    Family{"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", qwen3_5_moe, kQwenMultimodal},
    Family{"Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe},
    Family{"Qwen3VLForConditionalGeneration", "qwen3_vl", qwen3, kQwenMultimodal},
    Family{"Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", qwen3_vl_moe, kQwenMultimodal},
};

// A config that was saved without a model has only a model_type.
const Family& find_family(const Json& config) {
  const bool by_type = config["architectures"].is_empty() && config.has("model_type");
  const Json field = config[by_type ? "model_type" : "architectures"];
  const auto names = field.as_list<std::string>();
  std::string known;
  for (const Family& family : kFamilies) {
    const std::string_view name = by_type ? family.model_type : family.architecture;
    if (!names.empty() && names.front() == name) return family;
    known.append(known.empty() ? "one of " : ", ").append(name);
  }
  field.refuse(known);
}

// A config that forgets a layer or a bias would otherwise give a wrong model without a word.
void report_unused(const Checkpoint& checkpoint, const Names& names, const Decoder& decoder) {
  const std::string layers = text("{}.layers.", names.trunk);
  std::vector<std::string> unused = checkpoint.unused(layers);
  // A layer that drafts further tokens is stored after the last.
  if (decoder.config().get<int64_t>("num_nextn_predict_layers", 0) > 0) {
    const std::string drafter = text("{}{}.", layers, decoder.describe().layers);
    std::erase_if(unused, [&](const std::string& name) { return name.starts_with(drafter); });
  }
  if (unused.empty()) return;
  warn(text("config.json has no place for {} of the checkpoint's tensors, such as {}",
            unused.size(), unused.front()));
}

}  // namespace

Model build_model(const Checkpoint& checkpoint, const BuildOptions& options,
                  const StepInputs& inputs, GraphBuilder& graph) {
  const Family& family = find_family(checkpoint.config());
  Modules modules(checkpoint, options, graph);
  // transformers can save a text model under the names of its multimodal parent.
  const bool has_parents_names = checkpoint.has("model.language_model.embed_tokens.weight");
  Decoder decoder(checkpoint.config(), has_parents_names ? kQwenMultimodal : family.names, inputs,
                  modules, graph);
  const ValueId logits = family.build(decoder);
  report_unused(checkpoint, family.names, decoder);
  modules.check_quantize_option();
  modules.report_kv_cache();
  if (checkpoint.config().has("text_config")) {
    warn(text("{} is multimodal; only its text model is loaded", family.architecture));
  }
  Model model = decoder.describe();
  model.architecture = family.architecture;
  model.weights = modules.source();
  model.logits = logits;
  return model;
}

}  // namespace nybble::models
