#pragma once

#include <cstdint>
#include <vector>

#include "nybble/report.h"
#include "runtime/executor.h"

namespace nybble::engine {

// Times each op of one run, and counts the experts that its first `rows` rows choose.
std::vector<OpTime> profile_run(Executor& executor, Backend& backend, const Sizes& sizes,
                                const Addresses& addresses, int64_t rows, Stream stream);

}  // namespace nybble::engine
