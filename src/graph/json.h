#pragma once

#include <string>
#include <string_view>

#include "graph/graph.h"

namespace nybble {

std::string to_json(const Graph& graph);

// Checks the graph as the builder would have.
Graph graph_from_json(std::string_view json);

}  // namespace nybble
