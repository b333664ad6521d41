#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "formats/memory_source.h"
#include "models/model.h"
#include "models/shared_rounding.h"

namespace nybble::models {

// The experts of a block. They are stored one by one, as experts.N.up_proj and so on, or as two
// stacks; either loads.
struct ExpertOptions {
  int64_t width = 0;
  bool gated = true;
  bool bias = false;
  bool choice_bias = false;      // gate.e_score_correction_bias
  bool usually_stacked = false;  // Which form is expected if the checkpoint has neither.
  bool transposed = false;       // Unquantized stacks are [experts, inputs, outputs].
  bool interleaved = false;      // A stack's even rows are the gate, rather than its first half.
  const char* gate_up_stack = "experts.gate_up_proj";
  const char* down_stack = "experts.down_proj";
};

// Of a matrix with `stored` rows for each of `heads` heads, `count` rows of each from `first` on.
struct HeadRows {
  int64_t heads = 1;
  int64_t stored = 0;
  int64_t first = 0;
  int64_t count = 0;
};

// Puts a checkpoint's modules into a graph, by name ("model.layers.0.mlp.up_proj"). All that
// depends on how they are stored or quantized is settled here, so no model file sees it.
class Modules {
 public:
  Modules(Checkpoint checkpoint, const BuildOptions& options, GraphBuilder& graph);

  ValueId embedding(const std::string& module, ValueId ids, int64_t vocabulary, int64_t width);
  ValueId rms_norm(const std::string& module, ValueId x, float epsilon);
  // From now on, the weights of `rms_norm` are gains less 1.
  void centre_norms_on_zero() { centred_norms_ = true; }
  ValueId linear(const std::string& module, ValueId x, int64_t outputs, bool bias);
  ValueId linear(const std::string& module, ValueId x, const HeadRows& rows, bool bias);
  // A linear layer's matrix, for other ops. The `quantize` option passes it by.
  Weight stored(const std::string& module, int64_t rows, int64_t columns) const;
  // Fills in the op's cache format.
  ValueId attention(const std::string& module, ValueId qkv, const RaggedBatch& batch,
                    AttentionOp op, bool sinks = false);
  // A router or an output head: the result is f32, and the `quantize` option passes it by.
  ValueId logits(const std::string& module, ValueId x, int64_t outputs, bool bias = false);
  // An output head that shares the table of `embedding`, unless a different one is stored.
  ValueId tied_logits(const std::string& module, const std::string& embedding, ValueId x,
                      int64_t outputs);
  ValueId experts(const std::string& block, ValueId x, ValueId router_logits,
                  const ExpertOptions& options, const MoeOp& op);

  // A small parameter, which the `quantize` option passes by.
  WeightId as_stored(const MatrixRef& matrix);
  // An array that the model computes from its config.
  WeightId constant(const std::string& name, const Tensor& values);
  WeightId filled(int64_t count, double value);

  // Once all modules are in: tells the user if the `quantize` option found nothing to do.
  void check_quantize_option() const;
  // Then too: tells the user where the KV cache differs from what the checkpoint describes.
  void report_kv_cache() const;
  std::shared_ptr<const WeightSource> source() const { return source_; }

 private:
  struct ExpertRoundings {
    SharedRounding input;
    SharedRounding inner;
  };

  int64_t columns(ValueId x) const;
  void choose_cache(const std::string& module, AttentionOp& op);
  Weight quantizable(const MatrixRef& matrix, bool is_expert = false);
  WeightId bias_of(const std::string& module, int64_t outputs, bool present);
  MoeWeights separate_experts(const std::string& block, int64_t count, int64_t hidden,
                              const ExpertOptions& options, ExpertRoundings& roundings);
  MoeWeights stacked_experts(const std::string& block, int64_t count, int64_t hidden,
                             const ExpertOptions& options, ExpertRoundings& roundings);
  Weight expert_weight(const MatrixRef& matrix, SharedRounding& rounding);
  ValueId input_for(const MatrixRef& matrix, ValueId x);

  Checkpoint checkpoint_;
  BuildOptions options_;
  GraphBuilder& graph_;
  std::shared_ptr<MemorySource> source_;
  std::map<std::string, WeightId> filled_;
  bool centred_norms_ = false;
  std::string missing_kv_scale_;  // The first.
  bool found_quantizable_ = false;
  bool found_floats_ = false;  // Among the weights that `quantize` applies to.
  bool found_requested_format_ = false;
};

}  // namespace nybble::models
