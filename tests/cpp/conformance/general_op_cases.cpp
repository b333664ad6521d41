#include <cmath>

#include "conformance/case.h"
#include "core/error.h"
#include "graph/arrange.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"

namespace nybble::test {
namespace {

void add_strided(Cases& cases) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const int64_t width : {7, 40, 1100}) {
      GraphBuilder b;
      const auto add = [&](const char* name, const auto& arrange) {
        arrange(b.input("x", dtype, {b.symbol("rows"), {3}, {4}, {width}}));
        add_case(cases,
                 {.name = text("{}, {}, width {}", name, to_string(dtype), width),
                  .steps = steps_at({0, 1, 5})},
                 b);
      };
      add("rows moved", [&](ValueId x) { permute(b, x, {2, 0, 1, 3}); });
      add("transposed", [&](ValueId x) { permute(b, x, {3, 1, 0, 2}); });
      add("some rows", [&](ValueId x) { slice(b, x, 2, {1}, {2}); });
      add("every other column", [&](ValueId x) { slice(b, x, 3, {1}, {width / 2}, 2); });
      add("some columns", [&](ValueId x) { slice(b, x, 3, {2}, {width * 4 / 5}); });
      add("repeated", [&](ValueId x) { expand(b, x, {{2}, b.symbol("rows"), {3}, {4}, {width}}); });
      add("patches", [&](ValueId x) {
        cut_patches(b, x, {{.size = 2, .stride = 2}, {.size = 4, .stride = 2}});
      });
    }
  }
}

void add_elementwise(Cases& cases, DType dtype) {
  for (int number = 0; number <= static_cast<int>(Function::where); ++number) {
    using enum Function;
    const auto function = static_cast<Function>(number);
    // Halves make for ties and for zeros.
    const auto edit = [=](std::span<const Tensor> inputs) {
      const bool positive = function == sqrt || function == rsqrt || function == log ||
                            function == power || function == divide;
      const bool saturates = function == tanh || function == sigmoid || function == erf;
      for (const Tensor& input : inputs) {
        for (float& x : floats(input)) {
          x = positive ? std::abs(x) + 0.1F : saturates ? x * x * x * 4 : std::round(4 * x) / 2;
        }
      }
    };
    for (const int form : {0, 1, 2}) {
      GraphBuilder b;
      const Dim rows = b.symbol("rows");
      const Dim width{form == 0 ? 1030 : 37};
      const std::vector<std::vector<Dim>> shapes{
          {rows, {3}, width}, {rows, {1}, width}, {{3}, {1}}};
      std::vector<ValueId> inputs(operand_count(function), kAbsent);
      for (int i = 0; i < std::ssize(inputs); ++i) {
        if (form == 2 && i + 1 < std::ssize(inputs)) continue;
        inputs[i] = b.input("x", (form + i) % 2 == 0 ? dtype : DType::f32, shapes[form * i % 3]);
      }
      const DType result = b.type(b.node(ElementwiseOp{function, 1.5F, -1, 3}, inputs)[0]).dtype;
      add_case(cases,
               {.name = text("function {}, form {}", number, form),
                .tolerance = rounding_tolerance(result),
                .steps = steps_at({0, 1, 9}, edit)},
               b);
    }
  }
}

void add_reduce(Cases& cases, DType dtype) {
  for (int number = 0; number <= static_cast<int>(Reduction::cumulative_sum); ++number) {
    const auto reduction = static_cast<Reduction>(number);
    const auto edit = [](std::span<const Tensor> inputs) {
      for (float& x : floats(inputs[0])) x = std::round(2 * x) + 1;
    };
    for (const DType type : {dtype, DType::f32}) {
      GraphBuilder b;
      const Dim rows = b.symbol("rows");
      b.node(ReduceOp{reduction}, {b.input("x", type, {rows, b.symbol("columns")})});
      const bool exact = reduction == Reduction::max || reduction == Reduction::argmax;
      Case test{.name = text("reduction {}, {}", number, to_string(type)),
                .tolerance = exact ? kExact : rounding_tolerance(DType::f32)};
      for (const Sizes& sizes : {Sizes{0, 4}, {1, 1}, {70, 7}, {9, 577}, {2, 5000}}) {
        test.steps.push_back({sizes, edit});
      }
      if (reduction != Reduction::mean) test.steps.push_back({{3, 0}});
      add_case(cases, std::move(test), b);
    }
  }
}

void add_matmul(Cases& cases, DType dtype) {
  GraphBuilder b;
  std::vector<Dim> size;
  for (const char* name : {"batch", "rows", "columns", "depth"}) size.push_back(b.symbol(name));
  const ValueId left = b.input("a", dtype, {size[0], {2}, size[1], size[3]});
  b.node(MatmulOp{}, {left, b.input("b", dtype, {size[0], {2}, size[2], size[3]})});
  Case& test = add_case(cases, {.name = "any sizes", .tolerance = rounding_tolerance(dtype)}, b);
  for (const Sizes& sizes : {Sizes{1, 1, 1, 1},
                             {0, 3, 3, 3},
                             {2, 3, 5, 0},
                             {3, 31, 17, 9},
                             {1, 130, 77, 64},
                             {2, 7, 200, 577}}) {
    test.steps.push_back({sizes});
  }
}

}  // namespace

void add_general_op_cases(Cases& cases, DType dtype) {
  add_strided(cases);
  add_elementwise(cases, dtype);
  add_reduce(cases, dtype);
  add_matmul(cases, dtype);
}

}  // namespace nybble::test
