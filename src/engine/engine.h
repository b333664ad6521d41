#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "engine/runner.h"
#include "engine/scheduler.h"

namespace nybble::engine {

// A loaded model that serves requests; see LLM for what the calls do. For one thread at a time.
class Engine {
 public:
  // With `run_ahead`, a step is launched before the tokens of the one before are read, and decode
  // batches are padded. That pays where the device works while the host does.
  Engine(Executor executor, std::shared_ptr<Backend> backend, const Capacity& capacity,
         RequestRules rules, bool run_ahead);

  RequestId submit(const TokenIds& prompt, const SamplingParams& params);
  std::vector<NewToken> step();
  void cancel(RequestId request) { scheduler_.remove(request); }
  bool has_requests() const { return !scheduler_.empty(); }

  std::vector<Completion> generate(const std::vector<TokenIds>& prompts,
                                   const SamplingParams& params);
  Tensor logits(const TokenIds& ids, int64_t chunk_tokens);
  std::vector<OpTime> profile_decode(int64_t sequences, int64_t context);

 private:
  struct Launched {
    Step step;
    int slot = 0;
  };

  std::vector<NewToken> advance();
  // For calls that use all pages and read all tokens themselves.
  void take_over(const char* call);

  Capacity capacity_;
  RequestRules rules_;
  bool run_ahead_;
  Runner runner_;
  Scheduler scheduler_;
  std::optional<Launched> in_flight_;
  std::string failure_;  // After a step has failed, the caches and the scheduler disagree for good.
};

}  // namespace nybble::engine
