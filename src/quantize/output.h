#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "quantize/encode.h"
#include "quantize/plan.h"

namespace nybble::quantizer {

// The tensors of the new checkpoint, as they are filled in.
class OutputTensors {
 public:
  // All arguments must outlive this.
  OutputTensors(const OutputFolder& folder, const TensorMap& source, const Plan& plan,
                const DialectWriter& dialect, int64_t shard_bytes);

  // The tensors that stay as they are.
  void copy_kept(const WeightReader& reader, const std::function<void()>& between_pieces) const;
  // Callable from several threads.
  void write(const Part& part, const EncodedMatrix& encoded);
  void write_input_scales(const std::vector<FusedGroup>& groups, float amax) const;
  void write_kv_scale(size_t attention_node, char which, float amax) const;

  // Waits for the disk, and lists the tensors.
  void finish(QuantizeReport& report) const;

 private:
  struct Target {
    MatrixLayout layout;
    double squared_error = 0;
    double squared_norm = 0;
  };

  std::vector<TensorSpec> lay_out();

  const TensorMap& source_;
  const Plan& plan_;
  const DialectWriter& dialect_;
  std::map<std::string, Target> targets_;
  std::vector<const Target*> in_order_;
  std::mutex mutex_;
  ShardWriter shards_;
};

}  // namespace nybble::quantizer
