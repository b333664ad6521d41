#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <utility>

#include "checkpoint/stored_source.h"
#include "core/error.h"
#include "formats/random_source.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

// A calibrated maximum below this means that calibration never reached the layer.
constexpr float kSmallestAmax = 1e-20F;

void check_folder(const std::string& folder) {
  std::error_code error;
  require(fs::exists(folder, error), "{}: no such folder", folder);
  require(fs::is_directory(folder, error), "{}: expected a model's folder, found a {}", folder,
          folder.ends_with(".gguf") ? "GGUF file, which is not supported" : "file");
}

Json read_object(const fs::path& path) {
  Json json = Json::read(path);
  if (!json.is_object()) json.refuse("a JSON object");
  return json;
}

Json read_optional(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error) ? read_object(path) : Json();
}

bool is_head(const std::string& module) { return module.ends_with("head"); }

// Without tensors to look at, the name must tell what no producer quantizes.
bool is_linear_layer(const MatrixRef& matrix) {
  const std::string module = module_of(matrix.name);
  return matrix.rows > 1 && !module.ends_with("bias") && !is_embedding(module) &&
         !module.ends_with("gate") && !module.ends_with("router") &&
         !module.ends_with("router.layer") && !module.ends_with("conv1d");
}

// What the configs declare for each matrix, standing in for the tensors of random weights.
class DeclaredSchemes {
 public:
  DeclaredSchemes(std::shared_ptr<const Dialect> dialect, std::optional<Format> linear_format,
                  Format float_format)
      : dialect_(std::move(dialect)), linear_format_(linear_format), float_format_(float_format) {}

  const Scheme& of(const MatrixRef& matrix) {
    return schemes_.get(matrix, [&] { return choose(matrix); });
  }

 private:
  Scheme choose(const MatrixRef& matrix) const {
    if (!is_linear_layer(matrix)) return {.format = float_format_};
    const std::string module = module_of(matrix.name);
    if (dialect_ == nullptr || !dialect_->quantizes_weights) {
      return {.format = is_head(module) ? float_format_ : linear_format_.value_or(float_format_)};
    }
    const std::vector<Scheme> schemes = dialect_->schemes(module);
    // Block FP8 configs leave the head out without saying so.
    if (schemes.empty() || (is_head(module) && schemes[0].format == Format::fp8_block)) {
      return {.format = float_format_};
    }
    return schemes[0];
  }

  std::shared_ptr<const Dialect> dialect_;
  std::optional<Format> linear_format_;
  Format float_format_;
  MatrixCache<Scheme> schemes_;
};

// The largest magnitude that a stored input scale stands for, or 0 if it is unusable. Of a stack's
// scales the largest is taken, so that nothing clips.
float calibrated_amax(const StoredTensor& tensor, Format format, bool divides) {
  const float largest_code = largest_scaled_code(format);
  float amax = 0;
  for (const float scale : tensor.floats()) {
    const float value = divides ? largest_code / scale : largest_code * scale;
    if (!std::isfinite(value) || value < kSmallestAmax) return 0;
    amax = std::max(amax, value);
  }
  return amax;
}

}  // namespace

struct Checkpoint::State {
  Json config;
  Json generation_config;
  std::shared_ptr<const Dialect> dialect;
  std::shared_ptr<const WeightSource> weights;
  // One of these is set.
  std::shared_ptr<const StoredSource> stored;
  std::shared_ptr<DeclaredSchemes> declared;

  explicit State(const fs::path& folder)
      : config(read_object(folder / "config.json")),
        generation_config(read_optional(folder / "generation_config.json")),
        dialect(read_dialect(config, read_optional(folder / "hf_quant_config.json"))) {}

  const StoredTensor* find(const std::string& name) const {
    return stored == nullptr ? nullptr : find_tensor(stored->tensors(), name);
  }

  std::optional<float> kv_scale(const std::string& attention, char which) const {
    const StoredTensor* tensor = find(text("{}.{}_proj.{}_scale", attention, which, which));
    if (tensor == nullptr) tensor = find(text("{}.{}_scale", attention, which));
    if (tensor == nullptr) return {};
    require(element_count(tensor->shape) == 1, "{}: expected one scale for all heads, found {}",
            tensor->name, tensor->describe());
    const float scale = tensor->floats()[0];
    require(std::isfinite(scale) && scale > 0, "{}: expected a finite, positive scale, found {}",
            tensor->name, scale);
    return scale;
  }
};

Checkpoint::Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::open(const std::string& folder) {
  check_folder(folder);
  // The weights come first: a folder of GGUF files has no config, but that is not its fault.
  TensorMap tensors = read_shards(folder);
  auto state = std::make_shared<State>(folder);
  state->stored = std::make_shared<StoredSource>(std::move(tensors), state->dialect);
  state->weights = state->stored;
  return Checkpoint(std::move(state));
}

Checkpoint Checkpoint::random(const std::string& folder, std::optional<Format> format,
                              uint64_t seed) {
  check_folder(folder);
  auto state = std::make_shared<State>(folder);
  const Json& config = state->config;
  const auto dtype = config.get("dtype", config.get<std::string>("torch_dtype", ""));
  state->declared = std::make_shared<DeclaredSchemes>(
      state->dialect, format, dtype == "float16" ? Format::fp16 : Format::bf16);
  state->weights = std::make_shared<RandomSource>(
      [declared = state->declared](const MatrixRef& matrix) {
        const Scheme& scheme = declared->of(matrix);
        return RandomSource::Storage{scheme.format, scheme.encoding()};
      },
      seed);
  return Checkpoint(std::move(state));
}

const Json& Checkpoint::config() const { return state_->config; }
const Json& Checkpoint::generation_config() const { return state_->generation_config; }
bool Checkpoint::is_random() const { return state_->stored == nullptr; }
std::shared_ptr<const WeightSource> Checkpoint::weights() const { return state_->weights; }

bool Checkpoint::is_quantized() const {
  return state_->dialect != nullptr && state_->dialect->quantizes_weights;
}

bool Checkpoint::has(const std::string& name) const {
  return !is_random() && state_->stored->find_values(name) != nullptr;
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  if (is_random()) return names;
  for (const auto& [name, tensor] : state_->stored->tensors()) names.push_back(name);
  return names;
}

std::vector<std::string> Checkpoint::unused(const std::string& prefix) const {
  std::vector<std::string> unused;
  for (std::string& name : names()) {
    if (name.ends_with(".weight_packed")) name.resize(name.rfind('_'));
    const bool is_parameter = name.ends_with(".weight") || name.ends_with(".bias");
    if (is_parameter && name.starts_with(prefix) && !state_->stored->was_located(name)) {
      unused.push_back(std::move(name));
    }
  }
  return unused;
}

std::optional<InputQuantization> Checkpoint::input_quantization(const MatrixRef& matrix) const {
  const StoredMatrix* stored = is_random() ? nullptr : &state_->stored->locate(matrix);
  const Scheme& scheme = stored == nullptr ? state_->declared->of(matrix) : stored->scheme;
  if (!scheme.input) return {};
  InputQuantization input{.format = *scheme.input, .substitution = scheme.input_substitution};
  if (stored == nullptr || !scheme.static_input) return input;

  const StoredTensor* scale = state_->find(stored->input_scale);
  if (scale != nullptr) {
    input.amax = calibrated_amax(*scale, input.format, stored->input_scale_divides);
  }
  if (input.amax == 0) {
    input.substitution = text("{} is {}; scaling each token by its own largest value instead",
                              stored->input_scale, scale == nullptr ? "missing" : "unusable");
  }
  return input;
}

std::optional<MatrixRef> Checkpoint::pre_quant_scale(const MatrixRef& matrix) const {
  std::string name = sibling_of(matrix.name, "pre_quant_scale");
  if (state_->find(name) == nullptr) return {};
  return MatrixRef{.name = std::move(name), .columns = matrix.columns};
}

std::optional<Format> Checkpoint::kv_cache_format() const {
  return state_->dialect == nullptr ? std::nullopt : state_->dialect->kv_cache_format;
}

KvScales Checkpoint::kv_scales(const std::string& attention_module) const {
  return {state_->kv_scale(attention_module, 'k'), state_->kv_scale(attention_module, 'v')};
}

}  // namespace nybble
