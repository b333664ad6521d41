#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>
#include <string>

#include "models/config.h"

namespace nybble::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Every scaling divides the slow frequencies by `factor` and leaves the fast ones alone. They
// differ in how far along that way each frequency goes: its `share`, which is clamped to [0, 1].
void slow_down(float& frequency, double factor, double share) {
  frequency = static_cast<float>(frequency * std::lerp(1, 1 / factor, std::clamp(share, 0.0, 1.0)));
}

// The share is linear in the turns that a pair makes over the original context.
void scale_llama3(std::span<float> frequencies, const Json& scaling, double factor,
                  double original_context) {
  const double slow_turns = read_positive(scaling["low_freq_factor"]);
  const double fast_turns = read_positive(scaling["high_freq_factor"]);
  if (fast_turns < slow_turns) scaling["high_freq_factor"].refuse("at least low_freq_factor");
  for (float& frequency : frequencies) {
    const double turns = frequency * original_context / kTurn;
    slow_down(frequency, factor, (fast_turns - turns) / std::max(fast_turns - slow_turns, 1e-9));
  }
}

// The share is linear in the pair's index.
void scale_yarn(std::span<float> frequencies, const Json& scaling, double factor,
                double original_context, double theta) {
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_with_turns = [&](double turns) {
    return pairs * std::log(original_context / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_with_turns(read_positive(scaling["beta_fast"], 32));
  double last = pair_with_turns(read_positive(scaling["beta_slow"], 1));
  if (scaling.get("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double width = last == first ? 1e-3 : last - first;
  for (size_t i = 0; i < frequencies.size(); ++i) {
    slow_down(frequencies[i], factor, (static_cast<double>(i) - first) / width);
  }
}

double yarn_growth(double factor, double slope) {
  return 1 + 0.1 * slope * std::log(std::max(factor, 1.0));
}

double yarn_gain(const Json& scaling, double factor) {
  const auto gain = [&](double slope) { return yarn_growth(factor, slope); };
  const double slope = scaling.get("mscale", 0.0);
  const double divisor_slope = scaling.get("mscale_all_dim", 0.0);
  const bool both = slope != 0 && divisor_slope != 0;
  return read_positive(scaling["attention_factor"],
                       both ? gain(slope) / gain(divisor_slope) : gain(1));
}

Json scaling_of(const Json& config) {
  return config[config["rope_scaling"].is_empty() ? "rope_parameters" : "rope_scaling"];
}

Json rope_field(const Json& config, const char* name) {
  const Json scaling = scaling_of(config);
  return (scaling.has(name) ? scaling : config)[name];
}

}  // namespace

int64_t rotated_size(const Json& config, int64_t head_size, bool partial) {
  const Json field = rope_field(config, "partial_rotary_factor");
  const double share = read_positive(field, 1);
  if (share == 1) return head_size;
  if (!partial) field.refuse("1");
  const auto size = static_cast<int64_t>(std::min(share, 1.0) * static_cast<double>(head_size));
  if (share > 1 || size == 0 || size % 2 != 0) field.refuse("an even part of the head size");
  return size;
}

RopeTable read_rope_table(const Json& config, int64_t rotated) {
  const Json scaling = scaling_of(config);
  const auto field = [&](const char* name) { return rope_field(config, name); };
  for (const auto& [name, value] : scaling.members()) {
    // The sections share the frequencies among an image's axes. Text has one position on them all.
    if (name != "mrope_section" && (value.is_object() || value.is_array())) {
      value.refuse("one setting for all layers and axes");
    }
  }
  const double theta = read_positive(field("rope_theta"), 10000);
  if (theta <= 1) field("rope_theta").refuse("a number above 1");

  RopeTable table{.frequencies = Tensor::empty(DType::f32, {rotated / 2}),
                  .context = read_size(config["max_position_embeddings"], kMaxContext)};
  const std::span frequencies(table.frequencies.as<float>(), rotated / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double exponent = static_cast<double>(i) / static_cast<double>(frequencies.size());
    frequencies[i] = static_cast<float>(std::pow(theta, -exponent));
  }

  const Json type_field = scaling[scaling.has("rope_type") ? "rope_type" : "type"];
  const std::string type = type_field.is_null() ? "default" : type_field.as<std::string>();
  const auto context = static_cast<double>(table.context);
  const double original = read_positive(field("original_max_position_embeddings"), context);
  if (type == "linear") {
    const double factor = read_positive(scaling["factor"]);
    for (float& frequency : frequencies) slow_down(frequency, factor, 1);
  } else if (type == "llama3") {
    scale_llama3(frequencies, scaling, read_positive(scaling["factor"]), original);
  } else if (type == "yarn") {
    const double factor = read_positive(scaling["factor"], context / original);
    scale_yarn(frequencies, scaling, factor, original, theta);
    table.gain = static_cast<float>(yarn_gain(scaling, factor));
    table.score_gain =
        static_cast<float>(std::pow(yarn_growth(factor, scaling.get("mscale_all_dim", 0.0)), 2));
    // Qwen's users add YaRN to the config and leave max_position_embeddings as it was.
    table.context =
        static_cast<int64_t>(std::clamp<double>(original * factor, context, kMaxContext));
  } else if (type != "default") {
    type_field.refuse("one of default, linear, llama3, yarn");
  }
  return table;
}

}  // namespace nybble::models
