#pragma once

#include <string>

#include "conformance/case.h"

namespace nybble::test {

// Says what is wrong with a kernel's output, if anything. Beside the case's bound on the whole,
// each element must lie within 20 times that of its own size plus its row's, so that a few wrong
// values cannot hide among many right ones.
std::string compare(const Case& test, const Tensor& actual, const Tensor& expected);

}  // namespace nybble::test
