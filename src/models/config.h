#pragma once

// Checked fields of config.json.

#include <cstdint>
#include <initializer_list>
#include <optional>

#include "checkpoint/json.h"
#include "graph/ops/moe.h"
#include "nybble/options.h"

namespace nybble::models {

// Far above any published model, and low enough that no config can exhaust time or memory.
constexpr int64_t kMaxLayers = 512;
constexpr int64_t kMaxExperts = 2048;
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxHeadSize = 1024;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxVocabulary = 1 << 24;
constexpr int64_t kMaxContext = 1 << 24;  // Rotary angles take the position as an f32.

// An integer from 1 to `limit`. Without a fallback the field is required.
int64_t read_size(const Json& field, int64_t limit, std::optional<int64_t> fallback = {});
// A count of positions.
int32_t read_span(const Json& field, std::optional<int64_t> fallback = {});
// True or false, or a number that is true unless it is 0.
bool read_flag(const Json& field, bool fallback);
// A finite number above 0.
double read_positive(const Json& field, std::optional<double> fallback = {});
Activation read_activation(const Json& field);
// Of a field's several names, the first that is set, or else the first.
Json first_of(const Json& config, std::initializer_list<const char*> names);
// DeepSeek-V3's rule, which others have adopted: sigmoid scores, groups and a scale.
MoeOp read_sigmoid_routing(const Json& config);

// Refuses the fields with which other libraries change a decoder's arithmetic, and nybble does not.
void refuse_unimplemented_fields(const Json& config);

}  // namespace nybble::models
