#include "engine/answer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace nybble::engine {
namespace {

// The same on every standard library, unlike their distributions, and never rounded up to 1.
float draw_uniform(std::mt19937_64& random) {
  return static_cast<float>(random() >> 40) * 0x1p-24F;
}

}  // namespace

Answer::Answer(Request request)
    : request_(std::move(request)),
      tokens_(std::move(request_.prompt)),
      prompt_length_(length()),
      random_(request_.seed) {
  for (const auto& [token, bias] : request_.logit_bias) edit_of(token).bias = bias;
  if (request_.min_tokens > 0) {
    for (const int32_t token : request_.stop_ids) edit_of(token);
  }
  if (request_.penalties.repetition != 1) {
    for (const int32_t token : tokens_) edit_of(token).uses = 0;
  }
}

int64_t Answer::ready_tokens() const {
  const bool is_last = length() == prompt_length_ + request_.max_tokens;
  return length() - (is_last || (request_.masked && !next_mask_) ? 1 : 0);
}

int64_t Answer::skippable_tokens() const {
  return scores_prompt() ? std::ssize(prompt_logprobs_) : length() - 1;
}

void Answer::allow(TokenMask mask) {
  if (const auto& allowed = request_.allowed) {
    std::ranges::transform(mask, *allowed, mask.begin(), std::bit_and{});
  }
  next_mask_ = std::make_shared<const TokenMask>(std::move(mask));
}

void Answer::ask(Span& span, int64_t first_row) {
  // A chunk of a prompt has logits too: they show whether what it cached is finite.
  span.logit_rows = 1;
  if (scores_prompt()) {
    span.logit_rows = std::ssize(span.ids);
    span.scored_ids.assign(tokens_.begin() + span.first_position + 1,
                           tokens_.begin() + std::min(span.end_position() + 1, length()));
    span.prompt_logprobs = *request_.prompt_logprobs;
  }
  if (span.end_position() < length()) return;

  span.answers = true;
  span.settings = request_.settings;
  span.settings.draw = draw_uniform(random_);
  span.adjustment = next_adjustment();
  span.logprobs = request_.logprobs;
  tokens_.push_back(static_cast<int32_t>(-(first_row + span.logit_rows)));
}

std::optional<NewToken> Answer::receive(const Span& span, const StepResult& result,
                                        int64_t first_row) {
  const std::span sampled = result.tokens.subspan(first_row, span.logit_rows);
  if (std::ranges::min(sampled) < 0) {
    return NewToken{.request = span.request, .finish = FinishReason::error};
  }
  // After a preemption, some rows may have been scored already.
  for (int64_t row = std::ssize(prompt_logprobs_) - span.first_position;
       !span.scored_ids.empty() && row < std::ssize(span.scored_ids); ++row) {
    prompt_logprobs_.push_back(result.logprobs[first_row + row]);
  }
  if (!span.answers) return std::nullopt;

  NewToken token{.request = span.request,
                 .token = sampled.back(),
                 .finish = append(span.end_position(), sampled.back()),
                 .prompt_logprobs = std::exchange(prompt_logprobs_, {})};
  if (span.logprobs) token.logprobs = result.logprobs[first_row + span.logit_rows - 1];
  return token;
}

LogitEdit& Answer::edit_of(int32_t token) {
  const auto [entry, is_new] = edit_indices_.try_emplace(token, edits_.size());
  if (is_new) edits_.push_back({.token = token});
  return edits_[entry->second];
}

std::optional<Adjustment> Answer::next_adjustment() {
  Adjustment adjustment{.penalties = request_.penalties,
                        .edits = edits_,
                        .mask = next_mask_ ? std::move(next_mask_) : request_.allowed};
  if (request_.penalties != Penalties{} && tokens_.back() < 0) adjustment.newest = tokens_.back();
  if (length() - prompt_length_ < request_.min_tokens) {
    for (const int32_t id : request_.stop_ids) {
      adjustment.edits[edit_indices_.at(id)].bias = -INFINITY;
    }
  }
  if (adjustment.edits.empty() && !adjustment.newest && !adjustment.mask) return std::nullopt;
  return adjustment;
}

FinishReason Answer::append(int64_t position, int32_t token) {
  tokens_[position] = token;
  if (request_.penalties != Penalties{}) edit_of(token).use();
  if (std::ranges::binary_search(request_.stop_ids, token)) return FinishReason::stop;
  return position + 1 == prompt_length_ + request_.max_tokens ? FinishReason::length
                                                              : FinishReason::none;
}

}  // namespace nybble::engine
