#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "graph/arrange.h"
#include "graph/passes/passes.h"
#include "graph/validate.h"
#include "support/interpreter.h"
#include "support/refusals.h"

namespace nybble::test {
namespace {

ValueId rearrange(GraphBuilder& b, ValueId x, std::mt19937& random) {
  std::vector<Dim> shape = shape_of(b, x);
  const auto pick = [&](int64_t count) { return static_cast<int>(random() % count); };
  const int axis = pick(std::ssize(shape));
  const Dim size = shape[axis];
  switch (pick(6)) {
    case 0:
      return move_axis(b, x, axis, pick(std::ssize(shape)));
    case 1:
      if (axis == 0) return x;
      shape[axis - 1] = shape[axis - 1] * size;
      shape.erase(shape.begin() + axis);
      return b.reshape(x, shape);
    case 2: {
      const Dim part{std::gcd<int64_t>(size.factor, 2 + pick(3))};
      shape[axis] = *quotient(size, part);
      shape.insert(shape.begin() + axis + pick(2), part);
      return b.reshape(x, shape);
    }
    case 3:
      shape.insert(shape.begin(), {2});
      return expand(b, x, shape);
    default:
      if (!size.symbols.empty()) {
        const Dim last = b.sum({size, {-1}});
        return pick(2) == 0 ? slice(b, x, axis, last, {1}) : slice(b, x, axis, {pick(2)}, last);
      }
      const int64_t first = pick(size.factor);
      const int64_t step = 1 + pick(2);
      return slice(b, x, axis, {first}, {1 + pick((size.factor - 1 - first) / step + 1)}, step);
  }
}

TEST(Views, MergedCopiesMoveTheSameElements) {
  const Tensor x = Tensor::empty(DType::f32, {9, 6, 10, 4});
  std::iota(x.as<float>(), x.as<float>() + x.count(), 1.0F);
  int64_t copies_before = 0;
  int64_t copies_after = 0;
  for (int seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    GraphBuilder b;
    const Dim rows = seed % 2 == 0 ? b.symbol("rows") : Dim{9};
    ValueId y = b.input("x", DType::f32,
                        {rows, {6}, seed % 4 == 0 ? b.symbol("more") * Dim{2} : Dim{10}, {4}});
    for (int step = 0; step < 7; ++step) y = rearrange(b, y, random);
    b.output(y);
    const Graph graph = b.finish();
    Graph merged = graph;
    merge_copies(merged);
    validate(merged);

    const Sizes sizes = sizes_for_inputs(graph, {{x.shape}});
    ASSERT_EQ(relative_error(Interpreter(merged, nullptr).run(sizes, {x})[0],
                             Interpreter(graph, nullptr).run(sizes, {x})[0]),
              0)
        << seed;
    copies_before += std::ranges::count_if(graph.nodes, &Node::is<StridedOp>);
    copies_after += std::ranges::count_if(merged.nodes, &Node::is<StridedOp>);
  }
  EXPECT_LT(2 * copies_after, copies_before);
}

TEST(Views, SumsOfSizesAreOneSymbolHoweverTheyAreReached) {
  GraphBuilder b;
  const Dim s = b.symbol("s");
  const Dim longer = b.sum({s, {1}});
  EXPECT_EQ(b.sum({{2}, s, {-1}}), longer);
  EXPECT_EQ(b.sum({longer, {-1}}), s);
  EXPECT_EQ(b.sum({longer, longer, {-2}}), s * Dim{2});
}

TEST(Views, AnInputWhoseSizeIsASumDeterminesItsSymbol) {
  GraphBuilder b;
  b.input("x", DType::f32, {b.sum({b.symbol("s") * Dim{2}, {1}})});
  EXPECT_EQ(sizes_for_inputs(b.graph(), {{Shape{7}}}), (Sizes{3, 7}));
  EXPECT_REFUSED(sizes_for_inputs(b.graph(), {{Shape{8}}}), "x", "[(2*s+1)]", "[8]");
}

}  // namespace
}  // namespace nybble::test
