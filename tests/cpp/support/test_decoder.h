#pragma once

#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "support/test_weights.h"

namespace nybble::test {

// A small language model in the plain form that models write, over one sequence of one page. Its
// one size is the number of tokens; its head is tied to its embedding.
class TestDecoder {
 public:
  struct Options {
    int layers = 2;
    Format value_format = Format::nvfp4;
    bool query_bias = false;
    bool other_biases = false;
    bool head_norms = true;
    bool rotate_keys = true;
  };

  explicit TestDecoder(const Options& options) : options_(options) {
    const Dim tokens = b_.symbol("tokens");
    const ValueId ids = b_.input("ids", DType::i32, {tokens});
    batch_ = {.positions = b_.input("positions", DType::i32, {tokens}),
              .row_sequences = b_.input("row_sequences", DType::i32, {tokens}),
              .spans = b_.input("spans", DType::i32, {{1}, {2}}),
              .page_table = b_.input("page_table", DType::i32, {{1}, {1}})};
    const WeightId table =
        b_.weight(weights->add_matrix("table", kVocabulary, kHidden, Format::bf16));
    ValueId x = b_.embedding(ids, table);
    for (int layer = 0; layer < options.layers; ++layer) {
      prefix_ = std::to_string(layer) + ".";
      x = b_.add(x, linear(attention(norm(x, "first", kHidden)), "o", kHidden));
      const ValueId h = norm(x, "second", kHidden);
      const ValueId gate = linear(h, "gate", 96);
      x = b_.add(x,
                 linear(b_.activate(gate, Activation::silu, linear(h, "up", 96)), "down", kHidden));
    }
    b_.output(b_.linear(norm(x, "last", kHidden), {table}, {.f32_output = true}), "logits");
    graph = b_.finish();
  }

  static std::vector<Tensor> inputs(int32_t first_position, int32_t tokens) {
    std::vector<Tensor> all;
    for (const Shape& shape : {Shape{tokens}, {tokens}, {tokens}, {1, 2}, {1, 1}}) {
      all.push_back(Tensor::zeros(DType::i32, shape));
    }
    std::iota(ints(all[0]).begin(), ints(all[0]).end(), first_position + 3);
    std::iota(ints(all[1]).begin(), ints(all[1]).end(), first_position);
    ints(all[3])[1] = tokens;
    return all;
  }

  std::shared_ptr<TestWeights> weights = std::make_shared<TestWeights>();
  Graph graph;

  static constexpr int64_t kVocabulary = 100;
  static constexpr int64_t kHidden = 64;
  static constexpr int32_t kHeadSize = 32;

 private:
  ValueId norm(ValueId x, const std::string& name, int64_t width) {
    return b_.rms_norm(x, b_.weight(weights->add_vectors(prefix_ + name, 1, width, 1)), 1e-5F);
  }

  ValueId linear(ValueId x, const std::string& name, int64_t outputs) {
    const int64_t inputs = b_.type(x).shape.back().factor;
    const Format format = name == "v" ? options_.value_format : Format::nvfp4;
    const bool bias = name == "q" ? options_.query_bias : options_.other_biases;
    return b_.linear(
        x, {.up = b_.weight(weights->add_matrix(prefix_ + name, outputs, inputs, format)),
            .up_bias = bias ? b_.weight(weights->add_vectors(prefix_ + name + ".b", 1, outputs))
                            : kAbsent});
  }

  ValueId heads(ValueId x, const std::string& name, int64_t count, bool rotate) {
    const Dim tokens = b_.symbol("tokens");
    x = b_.reshape(linear(x, name, count * kHeadSize), {tokens, {-1}, {kHeadSize}});
    if (options_.head_norms) x = norm(x, name + ".gain", kHeadSize);
    if (rotate) {
      x = b_.rope(x, batch_.positions, b_.weight(weights->add_frequencies("frequencies", 12)),
                  {.pairs = true, .gain = 1.1F});
    }
    return b_.reshape(x, {tokens, {-1}});
  }

  ValueId attention(ValueId x) {
    const ValueId qkv = b_.concat({heads(x, "q", 3, true), heads(x, "k", 1, options_.rotate_keys),
                                   linear(x, "v", kHeadSize)});
    return b_.attention(qkv, batch_,
                        {.heads = 3, .kv_heads = 1, .head_size = kHeadSize, .scale = 0.15F});
  }

  Options options_;
  GraphBuilder b_;
  RaggedBatch batch_;
  std::string prefix_;
};

}  // namespace nybble::test
