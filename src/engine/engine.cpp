#include "engine/engine.h"

#include <algorithm>
#include <exception>
#include <map>
#include <random>
#include <utility>

#include "core/error.h"
#include "core/numeric.h"
#include "graph/ops/attention.h"

namespace nybble::engine {
namespace {

// Places up to `count` more of the tokens of a sequence that has the pools to itself.
Span next_span(Cache& cache, Holding& holding, const TokenIds& ids, int64_t count) {
  const int64_t first = holding.scheduled_tokens;
  const int64_t end = std::min(first + count, std::ssize(ids));
  Span span{.first_position = first, .ids = TokenIds(ids.begin() + first, ids.begin() + end)};
  require(cache.place(holding, span, end) == Cache::Shortage::none,
          "the KV cache is too small for these tokens");
  cache.confirm(holding, span, {}, ids);
  return span;
}

}  // namespace

Engine::Engine(std::unique_ptr<StepRunner> runner, const Capacity& capacity, RequestRules rules,
               bool run_ahead)
    : capacity_(capacity),
      rules_(std::move(rules)),
      run_ahead_(run_ahead),
      runner_(std::move(runner)),
      scheduler_(capacity_) {}

template <class Change>
auto Engine::change(const Change& change) {
  const std::scoped_lock lock(mutex_);
  may_progress_ = true;
  changed_.notify_one();
  return change();
}

RequestId Engine::submit(const TokenIds& prompt, const SamplingParams& params) {
  check_alive();
  Answer answer(rules_.make_request(prompt, params));
  return change([&] { return scheduler_.add(std::move(answer)); });
}

void Engine::cancel(RequestId request) {
  change([&] { scheduler_.remove(request); });
}

void Engine::allow_tokens(RequestId request, TokenMask mask) {
  mask.resize(mask_words(rules_.vocabulary));
  change([&] { scheduler_.allow(request, std::move(mask)); });
}

void Engine::inject_failure(const std::string& message) {
  change([&] { failure_ = message; });
}

bool Engine::has_requests() const {
  const std::scoped_lock lock(mutex_);
  return !scheduler_.empty();
}

EngineStats Engine::stats() const {
  const std::scoped_lock lock(mutex_);
  return scheduler_.stats();
}

bool Engine::wait_for_work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  return changed_.wait(lock, stop, [&] { return may_progress_; }) && !stop.stop_requested();
}

void Engine::check_alive() const {
  const std::scoped_lock lock(mutex_);
  require(failure_.empty(), "the model must be loaded again, since a step failed: {}", failure_);
}

std::vector<NewToken> Engine::step() {
  const std::scoped_lock device_lock(device_mutex_);
  check_alive();
  try {
    return advance();
  } catch (const std::exception& error) {
    change([&] { failure_ = error.what(); });
    throw;
  }
}

std::vector<NewToken> Engine::advance() {
  std::unique_lock lock(mutex_);
  Step step = scheduler_.schedule();
  may_progress_ = !step.empty() || in_flight_ || !failure_.empty();
  lock.unlock();

  std::optional<Launched> launched;
  if (!step.empty()) {
    const int turn = runner_->launch(step);
    launched = Launched{std::move(step), turn};
  }
  if (run_ahead_) std::swap(launched, in_flight_);
  if (!launched) return {};
  const StepResult result = runner_->result(launched->turn);
  lock.lock();
  return scheduler_.complete(launched->step, result);
}

std::vector<Completion> Engine::generate(const std::vector<TokenIds>& prompts,
                                         const SamplingParams& params) {
  const std::scoped_lock device_lock(device_mutex_);
  require_idle("generate");
  require(!params.masked, "generate: masked requests need submit and allow_tokens");
  // All are checked before any is queued, so a bad prompt leaves nothing behind.
  std::vector<Answer> requests;
  requests.reserve(prompts.size());
  for (const TokenIds& prompt : prompts) requests.emplace_back(rules_.make_request(prompt, params));

  std::vector<Completion> completions(prompts.size());
  std::map<RequestId, Completion*> by_request;
  for (size_t i = 0; i < requests.size(); ++i) {
    by_request[change([&] { return scheduler_.add(std::move(requests[i])); })] = &completions[i];
  }
  while (has_requests()) {
    for (NewToken& token : step()) {
      Completion& completion = *by_request.at(token.request);
      completion.finish = token.finish;
      completion.cached_tokens = token.cached_tokens;
      if (completion.tokens.empty()) completion.prompt_logprobs = std::move(token.prompt_logprobs);
      if (token.logprobs) completion.logprobs.push_back(std::move(*token.logprobs));
      if (token.finish != FinishReason::error) completion.tokens.push_back(token.token);
    }
  }
  return completions;
}

Tensor Engine::logits(const TokenIds& ids, int64_t chunk_tokens) {
  const std::scoped_lock device_lock(device_mutex_);
  Cache cache = take_over("logits");
  rules_.check_ids(ids);
  require(chunk_tokens >= 0, "chunk_tokens: expected 0 or more, found {}", chunk_tokens);
  const int64_t chunk =
      chunk_tokens == 0 ? capacity_.logit_rows : std::min(chunk_tokens, capacity_.logit_rows);
  Tensor logits = Tensor::empty(DType::f32, {std::ssize(ids), rules_.vocabulary});
  Holding holding;
  for (int64_t first = 0; first < std::ssize(ids); first += chunk) {
    Span span = next_span(cache, holding, ids, chunk);
    span.logit_rows = std::ssize(span.ids);
    runner_->launch({span});
    runner_->read_logits(span.logit_rows, logits.as<float>() + first * rules_.vocabulary);
  }
  return logits;
}

std::vector<OpTime> Engine::profile_decode(int64_t sequences, int64_t context) {
  const std::scoped_lock device_lock(device_mutex_);
  Cache cache = take_over("profile_decode");
  require(context >= 0 && context < capacity_.context, "context: expected 0 to {}, found {}",
          capacity_.context - 1, context);
  const int64_t pages_each = ceil_div(context + 1, kPageTokens);
  const int64_t most = std::min(capacity_.sequences, capacity_.pages / pages_each);
  require(sequences >= 1 && sequences <= most,
          "sequences: expected 1 to {} at this context, found {}", most, sequences);

  std::mt19937 random(0);
  Step decode;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const auto random_id = [&] { return static_cast<int32_t>(random() % rules_.vocabulary); };
    TokenIds ids(context);
    std::ranges::generate(ids, random_id);
    Holding holding;
    while (holding.scheduled_tokens < context) {
      runner_->launch({next_span(cache, holding, ids, capacity_.step_tokens)});
    }
    ids.push_back(random_id());
    decode.push_back(next_span(cache, holding, ids, 1));
    decode.back().logit_rows = 1;
  }
  runner_->launch(decode);  // To warm up.
  return runner_->profile(decode);
}

void Engine::require_idle(const char* call) {
  require(!has_requests(), "{}: finish or cancel the submitted requests first", call);
  in_flight_.reset();
}

Cache Engine::take_over(const char* call) {
  require_idle(call);
  change([&] { scheduler_.forget_prefixes(); });
  Capacity plain = capacity_;
  plain.prefix_caching = false;
  return Cache(plain);
}

}  // namespace nybble::engine
