#pragma once

#include <cstdint>

#include "engine/planned_model.h"
#include "nybble/report.h"
#include "runtime/compiled_graph.h"

namespace nybble {

ProgramReport report_program(const CompiledGraph& compiled, const Sizes& sizes);
ModelReport report_model(const engine::PlannedModel& planned, int64_t tokens);

// The codes and group scales of a row, without padding.
int64_t stored_row_bytes(const Encoding& encoding, int64_t columns);

}  // namespace nybble
