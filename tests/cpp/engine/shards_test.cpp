// The shards of a graph, one at a time on one device, against the whole.

#include <gtest/gtest.h>

#include <algorithm>
#include <barrier>
#include <mutex>
#include <thread>
#include <vector>

#include "api/devices.h"
#include "engine/model_folder.h"
#include "engine/planned_model.h"
#include "graph/sharding/cuts.h"
#include "graph/sharding/shard.h"
#include "runtime/communicator.h"
#include "support/interpreter.h"
#include "support/on_each_device.h"
#include "support/refusals.h"
#include "support/test_weights.h"

namespace nybble::test {
namespace {

constexpr double kMoeTolerance = 8e-3;
constexpr double kLogitsTolerance = 2e-2;

// Threads that stand in for ranks. Only one runs at a time, until its next collective.
struct Meeting {
  explicit Meeting(int ranks) : parts(ranks), barrier(ranks) {}

  std::vector<Tensor> parts;
  std::barrier<> barrier;
  std::mutex turn;
};

class InTurn final : public Communicator {
 public:
  InTurn(Meeting& meeting, int rank, Backend& backend)
      : meeting_(meeting), rank_(rank), backend_(backend) {}

  void sum(const void* x, void* total, int64_t count, DType dtype, Stream stream) override {
    const Tensor sums = Tensor::zeros(DType::f32, {count});
    for (const Tensor& part : exchange(x, Tensor::empty(dtype, {count}), stream)) {
      const Tensor term = part.to(DType::f32);
      for (int64_t i = 0; i < count; ++i) floats(sums)[i] += floats(term)[i];
    }
    write(total, sums.to(dtype), stream);
  }

  void gather(void* parts, int64_t part_bytes, Stream stream) override {
    auto* to = static_cast<std::byte*>(parts);
    for (const Tensor& part :
         exchange(to + rank_ * part_bytes, Tensor::empty(DType::u8, {part_bytes}), stream)) {
      write(std::exchange(to, to + part_bytes), part, stream);
    }
  }

 private:
  std::vector<Tensor> exchange(const void* own, const Tensor& copy, Stream stream) {
    backend_.copy(copy.data, own, copy.bytes(), stream);
    backend_.synchronize(stream);
    meeting_.parts[rank_] = copy;
    meeting_.turn.unlock();
    meeting_.barrier.arrive_and_wait();
    std::vector<Tensor> parts = meeting_.parts;
    meeting_.barrier.arrive_and_wait();
    meeting_.turn.lock();
    return parts;
  }

  void write(void* to, const Tensor& from, Stream stream) {
    backend_.copy(to, from.data, from.bytes(), stream);
    backend_.synchronize(stream);
  }

  Meeting& meeting_;
  int rank_;
  Backend& backend_;
};

class ShardsTest : public OnEachDevice {
 protected:
  static Context context() { return Context(GetParam(), 1); }

  // A shard that runs alone gives its own term of the sum.
  static Tensor sum_of_shards(const Graph& graph, const std::shared_ptr<TestWeights>& weights,
                              const std::vector<Tensor>& inputs, Shard shard) {
    const std::shared_ptr<Backend> backend = context().backend();
    const Tensor x = context().upload(inputs[0]);
    const Tensor logits = context().upload(inputs[1]);
    const Tensor y = context().empty(DType::f32, x.shape);
    Tensor total = Tensor::zeros(DType::f32, x.shape);
    for (shard.rank = 0; shard.rank < shard.ranks; ++shard.rank) {
      Graph share = graph;
      shard_graph(share, shard);
      Executor executor(
          CompiledGraph(share, backend->device(), kernels_for(backend->device().kind)), backend,
          weights);
      executor.run({x.shape[0]}, {{x.data, logits.data}, {y.data}}, nullptr);
      const Tensor term = to_host(y);
      for (int64_t i = 0; i < total.count(); ++i) floats(total)[i] += floats(term)[i];
    }
    return total;
  }

  static void expect_experts_match(const Encoding& encoding, int64_t width, bool gated,
                                   const std::vector<Shard>& splits) {
    constexpr int64_t kExperts = 8;
    constexpr int64_t kHidden = 32;
    const auto weights = std::make_shared<TestWeights>();
    GraphBuilder b;
    const auto matrices = [&](const char* name, int64_t rows, int64_t columns) {
      return b.weight(weights->add({name, kExperts, rows, columns}, encoding));
    };
    const auto bias = [&](const char* name, int64_t count) {
      return b.weight(weights->add_vectors(name, kExperts, count));
    };
    const ValueId x = b.input("x", DType::f32, {b.symbol("tokens"), {kHidden}});
    const ValueId logits = b.input("logits", DType::f32, {b.symbol("tokens"), {kExperts}});
    b.output(b.moe(x, logits,
                   {.up = matrices("up", width, kHidden),
                    .gate = gated ? matrices("gate", width, kHidden) : kAbsent,
                    .up_bias = bias("up_bias", width),
                    .down = matrices("down", kHidden, width),
                    .down_bias = bias("down_bias", kHidden)},
                   {.activation = gated ? Activation::silu : Activation::relu2, .top_k = 3}));
    const Graph graph = b.finish();
    const int64_t tokens = gated ? 20 : 4;  // A GPU has a kernel for each.
    const std::vector inputs{random_tensor({tokens, kHidden}, 1).to(DType::bf16).to(DType::f32),
                             random_tensor({tokens, kExperts}, 2)};
    const Tensor expected = Interpreter(graph, weights).run({tokens}, inputs)[0];
    for (const Shard& split : splits) {
      EXPECT_LE(relative_error(sum_of_shards(graph, weights, inputs, split), expected),
                kMoeTolerance)
          << to_string(encoding) << ", width " << width << ", gated " << gated << ", "
          << split.ranks << " ranks, whole experts " << split.expert_parallel;
    }
  }

  static Tensor logits_of(const std::string& folder, ModelOptions options, int ranks) {
    options.activations = ActivationMode::full;
    options.tensor_parallel_size = ranks;
    options.max_context = options.kv_cache_tokens = 64;
    options.max_sequences = 1;
    options.max_step_tokens = 64;
    const Checkpoint checkpoint = Checkpoint::random(folder, options.quantize);
    const std::shared_ptr<Backend> backend = context().backend();
    const Device& device = backend->device();
    TokenIds ids(42);
    std::ranges::generate(ids, [id = 0]() mutable { return id = (id + 37) % 199; });

    Meeting meeting(ranks);
    std::vector<Tensor> logits(ranks);
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] {
        const std::scoped_lock lock(meeting.turn);
        const engine::PlannedModel planned =
            engine::plan_model(engine::build_share(checkpoint, options,
                                                   ranks > 1 ? std::optional(rank) : std::nullopt),
                               checkpoint, options, device, kernels_for(device.kind));
        const auto others = std::make_shared<InTurn>(meeting, rank, *backend);
        // A long step and a short one. Steps of one token are recorded, which InTurn cannot be.
        logits[rank] = planned.engine_with(planned.load_runner(backend, {}, false, others), false)
                           .logits(ids, 40);
      });
    }
    threads.clear();
    for (const Tensor& own : logits) EXPECT_EQ(relative_error(own, logits[0]), 0);
    return logits[0];
  }

  // The median, since rounding may send a token to another expert.
  static double usual_error(const Tensor& found, const Tensor& expected) {
    std::vector<double> errors;
    const int64_t width = expected.shape[1];
    for (int64_t first = 0; first < expected.count(); first += width) {
      errors.push_back(
          relative_error(Tensor::borrow(DType::f32, {width}, found.as<float>() + first),
                         Tensor::borrow(DType::f32, {width}, expected.as<float>() + first)));
    }
    std::ranges::sort(errors);
    return errors[errors.size() / 2];
  }
};

TEST_P(ShardsTest, ExpertsThatEndInsideAScaleBlockMatch) {
  std::vector<Encoding> encodings{{Element::int4, ScaleType::f32, 128, true}};
  for (const Format format : {Format::bf16, Format::nvfp4, Format::mxfp4, Format::mxfp8,
                              Format::fp8, Format::fp8_block, Format::int8, Format::int4}) {
    encodings.push_back(encoding_of(format));
  }
  for (const Encoding& encoding : encodings) {
    for (const bool gated : {true, false}) {
      expect_experts_match(encoding, 1856, gated,
                           {{0, 2}, {0, 4}, {0, 8}, {0, gated ? 3 : 8, true}});
      expect_experts_match(encoding, 1536, gated, {{0, 8}});
    }
  }
}

TEST_P(ShardsTest, ExpertsTooNarrowToSliceMatch) {
  expect_experts_match(encoding_of(Format::mxfp4), 96, true, {{0, 4}});
}

TEST_P(ShardsTest, EachKindOfLayerGivesTheLogitsOfOneRank) {
  const std::vector<Fields> models{
      {},
      {{"architectures", R"(["GptOssForCausalLM"])"}, {"sliding_window", "20"}},
      {{"architectures", R"(["DeepseekV3ForCausalLM"])"},
       {"q_lora_rank", "96"},
       {"kv_lora_rank", "512"},
       {"qk_rope_head_dim", "64"},
       {"qk_nope_head_dim", "32"},
       {"v_head_dim", "64"},
       {"first_k_dense_replace", "1"},
       {"n_shared_experts", "1"}},
      {{"architectures", R"(["NemotronHForCausalLM"])"},
       {"hybrid_override_pattern", R"("ME")"},
       {"layer_norm_epsilon", "1e-5"},
       {"mamba_num_heads", "8"},
       {"mamba_head_dim", "64"},
       {"n_groups", "4"},
       {"ssm_state_size", "128"},
       {"moe_shared_expert_intermediate_size", "160"}},
      {{"architectures", R"(["Qwen3_5MoeForCausalLM"])"},
       {"full_attention_interval", "2"},
       {"partial_rotary_factor", "0.25"},
       {"linear_num_key_heads", "2"},
       {"linear_num_value_heads", "4"},
       {"linear_key_head_dim", "128"},
       {"linear_value_head_dim", "128"},
       {"shared_expert_intermediate_size", "64"}}};
  for (const Fields& fields : models) {
    const ModelFolder folder(fields);
    const Tensor expected = logits_of(folder.path(), {.quantize = Format::nvfp4}, 1);
    for (const int ranks : {3, 4}) {
      const ModelOptions options{.quantize = Format::nvfp4, .expert_parallel = ranks == 3};
      EXPECT_LE(usual_error(logits_of(folder.path(), options, ranks), expected), kLogitsTolerance)
          << testing::PrintToString(fields) << " on " << ranks;
    }
  }
}

NYBBLE_TEST_ON_EACH_DEVICE(ShardsTest);

void expect_first_share_longest(const Cut& cut, int ranks, int64_t count) {
  ASSERT_EQ(std::ssize(cut.bounds), ranks + 1);
  EXPECT_EQ(cut.bounds.front(), 0);
  EXPECT_EQ(cut.bounds.back(), count);
  for (int rank = 0; rank < ranks; ++rank) {
    EXPECT_GT(cut.share(rank).count, 0);
    EXPECT_LE(cut.share(rank).count, cut.share(0).count);
  }
}

// The caches of all ranks are sized for rank 0.
TEST(Cuts, LeaveNoShareEmptyOrLongerThanTheFirst) {
  for (int ranks = 1; ranks <= 16; ++ranks) {
    for (int64_t groups = 1; groups <= 9; ++groups) {
      for (int64_t each = ceil_div(ranks, groups); each <= 16; ++each) {
        expect_first_share_longest(cut_heads(groups * each, groups, ranks), ranks, groups * each);
      }
    }
    for (int64_t width = 1; width < 3000; width += 37) {
      const std::optional<Cut> cut = cut_width(width, 32, ranks);
      ASSERT_EQ(cut.has_value(), ceil_div(width, 32) >= ranks);
      if (!cut) continue;
      expect_first_share_longest(*cut, ranks, width);
      EXPECT_EQ(cut->common_divisor(32), 32);
    }
  }
}

TEST(Shards, TooManyRanksAreRefusedWithTheSizesThatWork) {
  const ModelFolder folder(Fields{{"num_attention_heads", "12"}});
  const auto explain = [&](int ranks, bool experts) {
    explain_model(folder.path(), {.tensor_parallel_size = ranks, .expert_parallel = experts}, 1,
                  "cpu");
  };
  EXPECT_REFUSED(explain(16, false), "1 to 12", "12 attention heads", "1, 2, 3, 4, 6, 12");
  EXPECT_REFUSED(explain(12, true), "1 to 8", "8 experts", "over 1, 2, 4");
}

}  // namespace
}  // namespace nybble::test
