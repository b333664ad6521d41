#pragma once

// The whole public interface.

// IWYU pragma: begin_exports
#include "nybble/context.h"
#include "nybble/error.h"
#include "nybble/format.h"
#include "nybble/generation.h"
#include "nybble/kernels.h"
#include "nybble/layers.h"
#include "nybble/llm.h"
#include "nybble/log.h"
#include "nybble/options.h"
#include "nybble/parameter.h"
#include "nybble/program.h"
#include "nybble/ranks.h"
#include "nybble/report.h"
#include "nybble/step_loop.h"
#include "nybble/tensor.h"
// IWYU pragma: end_exports
