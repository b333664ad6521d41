#pragma once

// Arithmetic on symbolic sizes.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace nybble {

// A value for each of a graph's symbols, by SymbolId.
using Sizes = std::vector<int64_t>;

Dim product(std::span<const Dim> shape);
Shape evaluate(std::span<const Dim> shape, const Sizes& sizes);

// The sizes at which the graph's inputs have these shapes. Throws, naming the input, if none do.
Sizes sizes_for_inputs(const Graph& graph, std::span<const Shape> input_shapes);

// "[tokens, 4*heads, 64]"
std::string to_string(std::span<const Dim> shape, std::span<const std::string> symbols);

}  // namespace nybble
