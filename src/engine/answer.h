#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <unordered_map>
#include <vector>

#include "engine/request.h"
#include "engine/step.h"

namespace nybble::engine {

// A request's tokens so far, and all that decides its next one. It outlives preemption.
class Answer {
 public:
  explicit Answer(Request request);

  // The prompt, then the answer, whose newest id may stand for one to come.
  const TokenIds& tokens() const { return tokens_; }
  int64_t length() const { return std::ssize(tokens_); }
  const std::string& salt() const { return request_.cache_salt; }

  // How many of the tokens can be computed now: the last needs its mask, and room for another.
  int64_t ready_tokens() const;
  // How many may come from the prefix cache, which has no logits.
  int64_t skippable_tokens() const;
  bool scores_prompt() const { return request_.prompt_logprobs && length() == prompt_length_; }
  int64_t most_edits() const { return std::ssize(edits_); }

  void allow(TokenMask mask);  // It spans the vocabulary.
  // Says what to do with the span's logits, the first of which will be row `first_row` of its step.
  void ask(Span& span, int64_t first_row);
  // Takes the results. Returns a token if the span gave one, or failed.
  std::optional<NewToken> receive(const Span& span, const StepResult& result, int64_t first_row);

 private:
  LogitEdit& edit_of(int32_t token);
  std::optional<Adjustment> next_adjustment();
  FinishReason append(int64_t position, int32_t token);

  Request request_;  // Without its prompt.
  TokenIds tokens_;
  int64_t prompt_length_;
  std::mt19937_64 random_;
  std::vector<LogitEdit> edits_;
  std::unordered_map<int32_t, size_t> edit_indices_;  // By token.
  std::shared_ptr<const TokenMask> next_mask_;
  std::vector<Logprobs> prompt_logprobs_;
};

}  // namespace nybble::engine
