#pragma once

#include <string_view>

#include "graph/graph.h"

namespace nybble {

constexpr size_t kMaxRank = 32;

// Each throws an error that names what is wrong.
void validate(const Weight& weight);
void validate(const Graph& graph, std::string_view name, const ValueType& type);
// For a graph that did not come from the builder.
void validate(const Graph& graph);

}  // namespace nybble
