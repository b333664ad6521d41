#pragma once

#include <string>

#include "conformance/case.h"

namespace nybble::test {

// Says what is wrong with a kernel's output, if anything. Beside the case's bound on the whole,
// each element must lie within 20 times that of its own size plus its row's, so that a few wrong
// values cannot hide among many right ones.
std::string compare(const Case& test, const Tensor& actual, const Tensor& expected);

// For a chain of products with FP8 activations between them. Tensor cores sum FP8 products with
// about 14 bits, which tips some near ties of the next rounding to their other, equally good side.
// So the output may lie a quarter further from the `unquantized` result than the reference does.
std::string compare_distances(const Tensor& actual, const Tensor& expected,
                              const Tensor& unquantized);

}  // namespace nybble::test
