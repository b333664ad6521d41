#include "graph/shapes.h"

#include <algorithm>
#include <iterator>
#include <map>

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

// Settles a symbol in a sum whose value is known, if the sum's other terms are.
bool solve(const SizeRule& rule, Sizes& sizes) {
  const auto is_open = [&](const Dim& term) {
    return std::ranges::any_of(term.symbols, [&](SymbolId id) { return sizes[id] == kUnknown; });
  };
  int64_t rest = sizes[rule.symbol];
  if (rest == kUnknown || std::ranges::count_if(rule.terms, is_open) != 1) return false;
  for (const Dim& term : rule.terms) {
    if (!is_open(term) && __builtin_sub_overflow(rest, evaluate({{term}}, sizes)[0], &rest))
      return false;
  }
  const Dim& open = *std::ranges::find_if(rule.terms, is_open);
  return open.factor > 0 && solve(open, std::max<int64_t>(rest, 0), sizes);
}

void apply_rules(const Graph& graph, Sizes& sizes) {
  for (const SizeRule& rule : graph.size_rules) {
    if (rule.terms.empty()) continue;
    int64_t& size = sizes[rule.symbol] = 0;
    for (const int64_t term : evaluate(rule.terms, sizes)) {
      require(!__builtin_add_overflow(size, term, &size), "a size overflows 64 bits");
    }
  }
}

const SizeRule* sum_rule(const Graph& graph, SymbolId symbol) {
  const auto rule = std::ranges::find(graph.size_rules, symbol, &SizeRule::symbol);
  return rule == graph.size_rules.end() || rule->terms.empty() ? nullptr : &*rule;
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

Dim operator*(const Dim& a, const Dim& b) {
  Dim result;
  require(!__builtin_mul_overflow(a.factor, b.factor, &result.factor), "a size overflows 64 bits");
  if (result.factor != 0) {
    std::ranges::merge(a.symbols, b.symbols, std::back_inserter(result.symbols));
  }
  return result;
}

std::optional<Dim> quotient(const Dim& whole, const Dim& part) {
  if (part.factor <= 0) return std::nullopt;
  if (whole.factor == 0) return Dim{0};
  if (whole.factor % part.factor != 0 || !std::ranges::includes(whole.symbols, part.symbols)) {
    return std::nullopt;
  }
  Dim result{whole.factor / part.factor};
  std::ranges::set_difference(whole.symbols, part.symbols, std::back_inserter(result.symbols));
  return result;
}

std::vector<Dim> simplify(const Graph& graph, std::span<const Dim> terms) {
  std::map<std::vector<SymbolId>, int64_t> factors;
  for (std::vector<Dim> left(terms.begin(), terms.end()); !left.empty();) {
    Dim term = std::move(left.back());
    left.pop_back();
    const auto is_sum = [&](SymbolId symbol) { return sum_rule(graph, symbol) != nullptr; };
    if (const auto sum = std::ranges::find_if(term.symbols, is_sum); sum != term.symbols.end()) {
      const SizeRule& rule = *sum_rule(graph, *sum);
      term.symbols.erase(sum);
      for (const Dim& part : rule.terms) left.push_back(term * part);
    } else {
      int64_t& factor = factors[term.symbols];
      require(!__builtin_add_overflow(factor, term.factor, &factor), "a size overflows 64 bits");
    }
  }
  std::vector<Dim> result;
  for (const auto& [symbols, factor] : factors) {
    if (factor != 0) result.push_back({factor, symbols});
  }
  return result;
}

std::optional<Dim> find_sum(const Graph& graph, std::span<const Dim> terms) {
  if (terms.size() == 1) return terms[0];
  const std::vector<Dim> sum = simplify(graph, terms);
  if (sum.size() <= 1) return sum.empty() ? Dim{0} : sum[0];
  const auto rule = std::ranges::find(graph.size_rules, sum, &SizeRule::terms);
  if (rule == graph.size_rules.end()) return std::nullopt;
  return Dim{.symbols = {rule->symbol}};
}

std::optional<std::vector<Dim>> broadcast(std::span<const Dim> a, std::span<const Dim> b) {
  if (a.size() < b.size()) std::swap(a, b);
  std::vector<Dim> result(a.begin(), a.end());
  for (size_t i = 0; i < b.size(); ++i) {
    Dim& size = result[a.size() - b.size() + i];
    if (size == Dim{1}) size = b[i];
    if (size != b[i] && b[i] != Dim{1}) return std::nullopt;
  }
  return result;
}

std::vector<int64_t> encode(std::span<const Dim> sizes) {
  std::vector<int64_t> numbers;
  for (const Dim& dim : sizes) {
    numbers.push_back(dim.factor);
    numbers.push_back(std::ssize(dim.symbols));
    numbers.insert(numbers.end(), dim.symbols.begin(), dim.symbols.end());
  }
  return numbers;
}

std::vector<Dim> decode(std::span<const int64_t> numbers) {
  std::vector<Dim> sizes;
  while (!numbers.empty()) {
    require(numbers.size() >= 2 && numbers[1] >= 0 && numbers[1] <= std::ssize(numbers) - 2,
            "the list of axes is cut off");
    const auto symbols = numbers.subspan(2, numbers[1]);
    sizes.push_back({numbers[0], {symbols.begin(), symbols.end()}});
    numbers = numbers.subspan(2 + symbols.size());
  }
  return sizes;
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
    for (const SizeRule& rule : graph.size_rules) progress |= solve(rule, sizes);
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
    require(sizes[symbol] != kUnknown || sum_rule(graph, static_cast<SymbolId>(symbol)) != nullptr,
            "the inputs' shapes do not determine the size '{}'", graph.symbols[symbol]);
  }
  apply_rules(graph, sizes);
  for (const SizeRule& rule : graph.size_rules) {
    const int64_t size = sizes[rule.symbol];
    require(size >= 0 && size <= rule.most, "the size '{}': expected at {} {}, found {}",
            graph.symbols[rule.symbol], size < 0 ? "least" : "most", size < 0 ? 0 : rule.most,
            size);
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

std::string to_string(const Dim& size, std::span<const std::string> symbols) {
  std::string words = size.factor != 1 || size.symbols.empty() ? std::to_string(size.factor) : "";
  for (const SymbolId symbol : size.symbols) words += (words.empty() ? "" : "*") + symbols[symbol];
  return words;
}

std::string to_string(std::span<const Dim> shape, std::span<const std::string> symbols) {
  std::string list;
  for (const Dim& size : shape) list += (list.empty() ? "" : ", ") + to_string(size, symbols);
  return "[" + list + "]";
}

}  // namespace nybble
