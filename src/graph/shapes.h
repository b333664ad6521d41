#pragma once

// Arithmetic on symbolic sizes.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace nybble {

// A value for each of a graph's symbols, by SymbolId.
using Sizes = std::vector<int64_t>;

Dim product(std::span<const Dim> shape);
Dim operator*(const Dim& a, const Dim& b);  // Either may be negative.
// What `part` must be multiplied by to give `whole`, if there is such a size.
std::optional<Dim> quotient(const Dim& whole, const Dim& part);

// A sum in the one form that all equal sums have: only symbols that the inputs set, and one term
// for each product of them.
std::vector<Dim> simplify(const Graph& graph, std::span<const Dim> terms);
// A sum as one size, unless that needs a symbol that the graph lacks.
std::optional<Dim> find_sum(const Graph& graph, std::span<const Dim> terms);

// The shape that both broadcast to, as in NumPy, if there is one.
std::optional<std::vector<Dim>> broadcast(std::span<const Dim> a, std::span<const Dim> b);

// Sizes as an attribute: for each, its factor, the number of its symbols, then those.
std::vector<int64_t> encode(std::span<const Dim> sizes);
std::vector<Dim> decode(std::span<const int64_t> numbers);

Shape evaluate(std::span<const Dim> shape, const Sizes& sizes);

// The sizes at which the graph's inputs have these shapes. Throws, naming the input, if none do.
Sizes sizes_for_inputs(const Graph& graph, std::span<const Shape> input_shapes);

// "[tokens, 4*heads, 64]"
std::string to_string(const Dim& size, std::span<const std::string> symbols);
std::string to_string(std::span<const Dim> shape, std::span<const std::string> symbols);

}  // namespace nybble
