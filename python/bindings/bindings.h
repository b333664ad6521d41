#pragma once

// Calls that do work release the GIL. Names (formats, modes, devices) cross as strings, and reports
// as dictionaries, ready for JSON.

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <vector>

#include "nybble/llm.h"
#include "nybble/report.h"

namespace nybble::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_tensors(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_program(nb::module_& module);
void bind_llm(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_bench(nb::module_& module);

// A cudaStream_t travels as an integer.
inline void* as_stream(uintptr_t stream) { return reinterpret_cast<void*>(stream); }

// Throws Python's KeyboardInterrupt if Ctrl-C was pressed. Takes the GIL itself.
void check_signals();

// `options`, calling `progress(done_bytes, total_bytes)` and heeding Ctrl-C. `progress` is
// borrowed, so it must outlive the load.
ModelOptions with_progress(ModelOptions options, nb::handle progress);

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release release;
  return work();
}

// A string that may quote a damaged file, and so need not be UTF-8.
nb::str lenient_str(const std::string& text);

nb::dict to_dict(const DeviceInfo& device);
nb::dict to_dict(const ModelInfo& info);
nb::dict to_dict(const ProgramReport& report);
nb::dict to_dict(const ModelReport& report);
nb::dict to_dict(const OpTime& time);

}  // namespace nybble::python
