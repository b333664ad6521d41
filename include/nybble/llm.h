#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/context.h"
#include "nybble/export.h"
#include "nybble/format.h"
#include "nybble/generation.h"
#include "nybble/kernels.h"
#include "nybble/options.h"
#include "nybble/ranks.h"
#include "nybble/report.h"

namespace nybble {

namespace engine {
class Engine;
}

struct ModelOptions {
  std::string device = "auto";  // As Context names them.
  int threads = 0;
  // Quantizes 16-bit and 32-bit weights while loading, except embeddings, routers and the head.
  std::optional<Format> quantize;
  bool only_experts = false;  // Limits `quantize` to the routed experts.
  ActivationMode activations = ActivationMode::automatic;
  std::string kv_cache_dtype = "auto";  // auto, bf16 or fp8
  bool random_weights = false;          // Needs only the configs.
  KernelOptions kernels;

  int tensor_parallel_size = 1;  // The ranks that the model is split over.
  bool expert_parallel = false;  // Ranks hold whole experts, rather than a slice of each.
  // Called once the split is known to work, and kept as long as the model. See nybble/ranks.h.
  std::function<RankConnection()> connect_ranks;
  // For benchmarks: runs rank 0's share in this process, without the others. Its tokens are noise.
  bool one_rank_alone = false;

  // For each of these, 0 lets nybble choose.
  int64_t max_context = 0;      // Prompt plus answer: the model's limit, or what memory allows.
  int64_t kv_cache_tokens = 0;  // Shared by all requests.
  int64_t max_sequences = 0;    // Requests that run at once; more wait their turn.
  int64_t max_step_tokens = 0;  // Longer prompts are read in chunks.
  // Without kv_cache_tokens, the cache on a GPU grows until the model takes this share of the
  // memory that was free.
  double memory_share = 0;
  bool prefix_caching = true;

  // Called on the loading thread as weights are packed. It may throw to stop the load.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> progress;
};

struct ModelInfo {
  std::string architecture;
  DeviceInfo device;
  int64_t vocabulary = 0;
  int64_t layers = 0;
  int64_t experts = 0;  // In each mixture of experts; 0 for a dense model.
  int64_t experts_per_token = 0;
  int64_t max_context = 0;
  int64_t kv_cache_tokens = 0;
  int64_t max_sequences = 0;
  // The fields that generation_config.json may give are set; stop_token_ids holds the model's own.
  SamplingParams defaults;
};

// A language model in a folder, loaded onto one device or split over ranks. Any thread may call it.
class NYBBLE_API LLM {
 public:
  explicit LLM(const std::string& folder, const ModelOptions& options = {});
  LLM(LLM&&) noexcept;
  LLM& operator=(LLM&&) noexcept;
  ~LLM();

  const ModelInfo& info() const;
  ModelReport explain(int64_t tokens = 1) const;

  // Advances all requests together and returns at most one token of each; perhaps none while a
  // prompt is being read. A request's last token carries its finish reason. After it has thrown,
  // the model must be loaded again. A StepLoop calls it on a thread of its own.
  std::vector<NewToken> step();

  // The calls below never wait for a step.

  // Queues a request, or throws if it could never run.
  RequestId submit(const TokenIds& prompt, const SamplingParams& params = {});
  // No later step returns a token of this request. Does nothing if it has finished.
  void cancel(RequestId request);
  // Lets a `masked` request choose its next token: call it after `submit` and after each token.
  // Other requests go on meanwhile. Does nothing if the request has finished.
  void allow_tokens(RequestId request, TokenMask mask);
  bool has_requests() const;
  EngineStats stats() const;

  // The calls below block, and are refused while submitted requests are open.

  // Runs the prompts as one batch.
  std::vector<Completion> generate(const std::vector<TokenIds>& prompts,
                                   const SamplingParams& params = {});
  // f32 [tokens, vocabulary], in host memory. The ids are read `chunk_tokens` at a time: 1 gives
  // the logits that decoding sees, and 0 is the fastest.
  Tensor logits(const TokenIds& ids, int64_t chunk_tokens = 0);
  // Times each op of one decode step of `sequences` requests, after `context` random tokens each.
  std::vector<OpTime> profile_decode(int64_t sequences, int64_t context);

 private:
  friend engine::Engine& engine_of(LLM& llm);
  struct State;
  std::unique_ptr<State> state_;
};

// How the model would run a step of `tokens` tokens. Reads no weight, and works from the configs
// alone if the folder has none. `target` is a card that need not be present ("h100", "sm_80"), or
// empty for options.device.
NYBBLE_API ModelReport explain_model(const std::string& folder, const ModelOptions& options = {},
                                     int64_t tokens = 1, std::string_view target = {});

}  // namespace nybble
