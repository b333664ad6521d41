#include "quantize/output.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/dialect.h"
#include "formats/quantize.h"
#include "formats/shapes.h"

namespace nybble::quantizer {
namespace {

constexpr int64_t kPieceElements = 1 << 20;

}  // namespace

OutputTensors::OutputTensors(const OutputFolder& folder, const TensorMap& source, const Plan& plan,
                             const DialectWriter& dialect, int64_t shard_bytes)
    : source_(source), plan_(plan), dialect_(dialect), shards_(folder, lay_out(), shard_bytes) {}

std::vector<TensorSpec> OutputTensors::lay_out() {
  std::vector<TensorSpec> tensors;
  const auto add = [&](const FusedGroup& group) {
    for (const Part& part : group) {
      if (part.index != 0) continue;
      Target& target = targets_[part.target.name] = {dialect_.lay_out(part.target)};
      in_order_.push_back(&target);
      std::ranges::copy(target.layout.tensors(), std::back_inserter(tensors));
    }
  };
  for (const Job& job : plan_.jobs) {
    std::ranges::for_each(job.ups, add);
    std::ranges::for_each(job.downs, add);
  }
  for (const Bias& bias : plan_.biases) tensors.push_back(bias.target);
  for (const auto& [name, reason] : plan_.kept) {
    tensors.push_back({name, source_.at(name).dtype, source_.at(name).shape});
  }
  for (const auto& [node, module] : plan_.attention_modules) {
    for (const char which : {'k', 'v'}) tensors.push_back(dialect_.kv_scale(module, which));
  }
  return tensors;
}

void OutputTensors::copy_kept(const WeightReader& reader,
                              const std::function<void()>& between_pieces) const {
  for (const auto& [name, reason] : plan_.kept) {
    const StoredTensor& tensor = source_.at(name);
    const int64_t total = element_count(tensor.shape);
    for (int64_t first = 0; first < total; first += kPieceElements) {
      const int64_t count = std::min(kPieceElements, total - first);
      const Tensor piece = tensor.elements(first, count);
      if (const auto dtype = tensor.float_dtype())
        finite_amax(to_rows(view_of(piece, 0, *dtype, {count}), 0, 1), name);
      shards_.write(name, first * tensor.element_bytes(), piece);
      between_pieces();
    }
  }
  for (const Bias& bias : plan_.biases) {
    const Rows rows = reader.read(bias.source, 0, bias.source.rows);
    finite_amax(rows, bias.source.name);
    shards_.write(bias.target.name, 0, rows.codes);
  }
}

void OutputTensors::write(const Part& part, const EncodedMatrix& encoded) {
  Target& target = targets_.at(part.target.name);
  target.layout.write(shards_, part.index, encoded.rows);
  const std::scoped_lock lock(mutex_);
  target.squared_error += encoded.squared_error;
  target.squared_norm += encoded.squared_norm;
}

void OutputTensors::write_input_scales(const std::vector<FusedGroup>& groups, float amax) const {
  for (const FusedGroup& group : groups) {
    for (const Part& part : group) {
      targets_.at(part.target.name).layout.write_input_scale(shards_, positive_or_one(amax));
    }
  }
}

void OutputTensors::write_kv_scale(size_t attention_node, char which, float amax) const {
  write_scalar(shards_, dialect_.kv_scale(plan_.attention_modules.at(attention_node), which),
               positive_or_one(amax / kE4M3Max));
}

void OutputTensors::finish(QuantizeReport& report) const {
  shards_.sync();
  for (const auto& [name, tensor] : source_) report.source_bytes += tensor.bytes;
  for (const Target* target : in_order_) {
    int64_t bytes = 0;
    for (const TensorSpec& tensor : target->layout.tensors()) bytes += tensor.bytes();
    const double ratio =
        target->squared_norm == 0 ? 0 : target->squared_error / target->squared_norm;
    report.quantized.push_back({module_of(target->layout.matrix.name), bytes, std::sqrt(ratio)});
  }
  for (const auto& [name, reason] : plan_.kept) {
    report.kept.push_back({name, source_.at(name).dtype, source_.at(name).bytes, reason});
  }
  for (const Bias& bias : plan_.biases) {
    report.kept.push_back(
        {bias.target.name, bias.target.dtype, bias.target.bytes(), kVectorsReason});
  }
}

}  // namespace nybble::quantizer
