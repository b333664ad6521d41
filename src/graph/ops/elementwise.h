#pragma once

#include <cmath>
#include <cstdint>

#include "core/numeric.h"
#include "nybble/functions.h"

namespace nybble {

// A function of up to three operands, which broadcast against each other as in NumPy. An operand
// that is absent as an input is the number of that name. Kernels see each input in f32 or in the
// compute type, and compute in f32. The result is bf16 if an input is, unless it is a truth value
// or a whole number; otherwise it is f32.
struct ElementwiseOp {
  static constexpr const char* kName = "elementwise";
  enum Input : uint8_t { kA, kB, kC };

  Function function = Function::add;
  float a = 0;
  float b = 0;
  float c = 0;

  constexpr float number(int operand) const { return operand == kA ? a : operand == kB ? b : c; }

  void visit(auto&& field) {
    field("function", function);
    field("a", a);
    field("b", b);
    field("c", c);
  }
};

constexpr int operand_count(Function function) {
  return function < Function::add ? 1 : function < Function::where ? 2 : 3;
}

NYBBLE_HOST_DEVICE float apply(Function function, float a, float b, float c) {
  switch (function) {
    case Function::abs:
      return fabsf(a);
    case Function::sqrt:
      return sqrtf(a);
    case Function::rsqrt:
      return 1 / sqrtf(a);
    case Function::exp:
      return expf(a);
    case Function::log:
      return logf(a);
    case Function::sin:
      return sinf(a);
    case Function::cos:
      return cosf(a);
    case Function::tanh:
      return tanhf(a);
    case Function::erf:
      return erff(a);
    case Function::sigmoid:
      return 1 / (1 + expf(-a));
    case Function::floor:
      return floorf(a);
    case Function::round:
      return rintf(a);
    case Function::add:
      return a + b;
    case Function::subtract:
      return a - b;
    case Function::multiply:
      return a * b;
    case Function::divide:
      return a / b;
    case Function::power:
      return b == 2 ? a * a : powf(a, b);
    case Function::maximum:
      return a >= b ? a : a < b ? b : NAN;
    case Function::minimum:
      return a <= b ? a : a > b ? b : NAN;
    case Function::equal:
      return a == b ? 1 : 0;
    case Function::less:
      return a < b ? 1 : 0;
    case Function::less_equal:
      return a <= b ? 1 : 0;
    default:
      return a != 0 ? b : c;
  }
}

}  // namespace nybble
