#pragma once

#include <cstdint>

namespace nybble {

// Functions of single elements a, b and c. Truth is 1 or 0, and all but 0 counts as true.
// Stored by number in graphs: append only.
enum class Function : uint8_t {
  // Of a.
  abs,
  sqrt,
  rsqrt,
  exp,
  log,
  sin,
  cos,
  tanh,
  erf,
  sigmoid,
  floor,
  round,  // Ties go to the even number.
  // Of a and b.
  add,
  subtract,
  multiply,
  divide,
  power,
  maximum,  // NaN if either is, like `minimum`.
  minimum,
  equal,
  less,
  less_equal,
  // b if a is true, else c.
  where,
};

// Functions of a whole row. Stored by number in graphs: append only.
enum class Reduction : uint8_t {
  // These give one value.
  sum,
  mean,
  max,     // NaN if any is.
  argmax,  // The first of the largest, or the first NaN.
  // These give a row.
  softmax,
  cumulative_sum,
};

}  // namespace nybble
