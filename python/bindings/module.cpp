#include <omp.h>
#include <pthread.h>

#include <exception>
#include <string>

#include "bindings.h"
#include "nybble/context.h"
#include "nybble/error.h"
#include "nybble/log.h"

namespace nybble::python {
namespace {

void log_warning(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  try {
    nb::module_::import_("logging").attr("getLogger")("nybble").attr("warning")(
        lenient_str(message));
  } catch (nb::python_error& error) {
    // A worker thread may be the caller, so nothing may be thrown. Ctrl-C is kept for later.
    if (error.matches(PyExc_KeyboardInterrupt)) {
      PyErr_SetInterrupt();
    } else {
      error.discard_as_unraisable("nybble's log");
    }
  }
}

void translate_error(const std::exception_ptr& thrown, void* python_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(python_type), lenient_str(error.what()).ptr());
  }
}

}  // namespace

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::str lenient_str(const std::string& text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

}  // namespace nybble::python

NB_MODULE(_native, module) {
  using namespace nybble::python;

  // Objects that the user still holds when the interpreter exits are no leak worth a message.
  nb::set_leak_warnings(false);

  // A child of `multiprocessing` would wait for ever for its parent's threads, so they end first.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

  PyObject* error_type = PyErr_NewExceptionWithDoc(
      "nybble.Error", "What nybble raises: one line that names the cause.", nullptr, nullptr);
  module.attr("Error") = nb::handle(error_type);
  nb::register_exception_translator(translate_error, error_type);
  nybble::set_warning_handler(log_warning);

  module.attr("version") = NYBBLE_VERSION;
  module.attr("built_with_cuda") = NYBBLE_BUILT_WITH_CUDA != 0;
  module.def("has_gpu", &nybble::has_gpu, WithoutGil());

  bind_tensors(module);
  bind_layers(module);
  bind_program(module);
  bind_llm(module);
  bind_quantize(module);
  bind_bench(module);
}
