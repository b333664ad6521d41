#include "graph/shapes.h"

#include <algorithm>

#include "core/error.h"

namespace nybble {
namespace {

constexpr int64_t kUnknown = -1;

// Settles the symbol of `dim`, if just one is unknown and `size` determines it.
bool solve(const Dim& dim, int64_t size, Sizes& sizes) {
  Shape known{dim.factor};
  std::vector<SymbolId> unknown;
  for (const SymbolId symbol : dim.symbols) {
    if (sizes[symbol] == kUnknown) {
      unknown.push_back(symbol);
    } else {
      known.push_back(sizes[symbol]);
    }
  }
  if (unknown.size() != 1 || element_count(known) == 0) return false;
  sizes[unknown[0]] = size / element_count(known);
  return true;
}

}  // namespace

Dim product(std::span<const Dim> shape) {
  Dim result;
  Shape factors;
  for (const Dim& dim : shape) {
    factors.push_back(dim.factor);
    result.symbols.insert(result.symbols.end(), dim.symbols.begin(), dim.symbols.end());
  }
  result.factor = element_count(factors);
  std::ranges::sort(result.symbols);
  return result;
}

Shape evaluate(std::span<const Dim> shape, const Sizes& sizes) {
  Shape result;
  result.reserve(shape.size());
  for (const Dim& dim : shape) {
    int64_t size = dim.factor;
    for (const SymbolId symbol : dim.symbols) {
      require(!__builtin_mul_overflow(size, sizes[symbol], &size), "a size overflows 64 bits");
    }
    result.push_back(size);
  }
  return result;
}

Sizes sizes_for_inputs(const Graph& graph, std::span<const Shape> input_shapes) {
  require(input_shapes.size() == graph.inputs.size(), "expected {} inputs, found {}",
          graph.inputs.size(), input_shapes.size());
  Sizes sizes(graph.symbols.size(), kUnknown);
  for (bool progress = true; progress;) {
    progress = false;
    for (size_t i = 0; i < input_shapes.size(); ++i) {
      const std::vector<Dim>& shape = graph.values[graph.inputs[i]].type.shape;
      if (shape.size() != input_shapes[i].size()) {
        fail("{}: expected shape {}, found {}", graph.values[graph.inputs[i]].name,
             to_string(shape, graph.symbols), to_string(input_shapes[i]));
      }
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (!shape[axis].symbols.empty())
          progress |= solve(shape[axis], input_shapes[i][axis], sizes);
      }
    }
  }
  for (size_t symbol = 0; symbol < sizes.size(); ++symbol) {
    require(sizes[symbol] != kUnknown, "the inputs' shapes do not determine the size '{}'",
            graph.symbols[symbol]);
  }
  for (size_t i = 0; i < input_shapes.size(); ++i) {
    const Value& input = graph.values[graph.inputs[i]];
    if (const Shape expected = evaluate(input.type.shape, sizes); expected != input_shapes[i]) {
      fail("{}: expected shape {}, here {}, found {}", input.name,
           to_string(input.type.shape, graph.symbols), to_string(expected),
           to_string(input_shapes[i]));
    }
  }
  return sizes;
}

std::string to_string(std::span<const Dim> shape, std::span<const std::string> symbols) {
  std::string list;
  for (const Dim& dim : shape) {
    std::string size = dim.factor != 1 || dim.symbols.empty() ? std::to_string(dim.factor) : "";
    for (const SymbolId symbol : dim.symbols) size += (size.empty() ? "" : "*") + symbols[symbol];
    list += (list.empty() ? "" : ", ") + size;
  }
  return "[" + list + "]";
}

}  // namespace nybble
