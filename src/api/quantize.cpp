#include "nybble/quantize.h"

#include "api/devices.h"
#include "core/error.h"
#include "nybble/llm.h"
#include "quantize/quality.h"
#include "quantize/quantizer.h"

namespace nybble {

QuantizeReport quantize_model(const std::string& folder, const std::string& output,
                              const QuantizeOptions& options) {
  quantizer::Machine machine{.threads = describe_device("cpu", options.threads).processors};
  if (!options.calibration.empty()) {
    machine.backend = Context(options.device, options.threads).backend();
    machine.kernels = kernels_for(machine.backend->device().kind);
  }
  return quantizer::write_quantized(folder, output, options, machine);
}

Quality evaluate_model(LLM& model, LLM* base, const std::vector<TokenIds>& sequences,
                       const Progress& progress) {
  if (base != nullptr) {
    require(base->info().vocabulary == model.info().vocabulary,
            "against: expected a model with this one's vocabulary of {} tokens, found {}",
            model.info().vocabulary, base->info().vocabulary);
  }
  quantizer::QualityMeter meter(describe_device("cpu", 0).processors);
  for (int64_t done = 0; const TokenIds& ids : sequences) {
    if (progress) progress(done++, std::ssize(sequences));
    const Tensor logits = model.logits(ids);
    meter.add(ids, logits, base == nullptr ? logits : base->logits(ids));
  }
  return meter.result();
}

}  // namespace nybble
