#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/numeric.h"
#include "graph/ops/attention.h"

namespace nybble::engine {
namespace {

// The same on every standard library, unlike their distributions, and never rounded up to 1.
float draw_uniform(std::mt19937_64& random) {
  return static_cast<float>(random() >> 40) * 0x1p-24F;
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity) : capacity_(capacity), free_pages_(capacity.pages) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

RequestId Scheduler::add(Request request) {
  const int64_t max_length = std::ssize(request.prompt) + request.max_tokens;
  sequences_.emplace(next_id_, Sequence{.tokens = std::move(request.prompt),
                                        .max_length = max_length,
                                        .settings = request.settings,
                                        .random = std::mt19937_64(request.seed),
                                        .stop_ids = std::move(request.stop_ids)});
  return next_id_++;
}

void Scheduler::remove(RequestId request) {
  if (auto entry = sequences_.extract(request)) release_pages(entry.mapped());
}

Step Scheduler::schedule() {
  Step step;
  int64_t budget = capacity_.step_tokens;
  int32_t samples = 0;
  for (auto entry = sequences_.begin();
       entry != sequences_.end() && budget > 0 && std::ssize(step) < capacity_.sequences; ++entry) {
    Sequence& sequence = entry->second;
    const int64_t length = std::ssize(sequence.tokens);
    if (length == sequence.max_length) continue;  // Its last token is on the way.
    if (!reserve_pages(entry, std::ssize(step))) break;

    const int64_t count = std::min(length - sequence.cached, budget);
    const auto first = sequence.tokens.begin() + sequence.cached;
    Span& span = step.emplace_back(Span{.request = entry->first,
                                        .first_position = sequence.cached,
                                        .ids = TokenIds(first, first + count),
                                        .pages = sequence.pages,
                                        .settings = sequence.settings});
    budget -= count;
    sequence.cached += count;
    if (sequence.cached == length) {
      span.logit_rows = 1;
      span.settings.draw = draw_uniform(sequence.random);
      sequence.tokens.push_back(-++samples);
    }
  }
  return step;
}

std::vector<NewToken> Scheduler::complete(const Step& step, std::span<const int32_t> sampled) {
  std::vector<NewToken> tokens;
  size_t row = 0;
  for (const Span& span : step) {
    if (span.logit_rows == 0) continue;
    const int32_t token = sampled[row++];
    const auto entry = sequences_.find(span.request);
    if (entry == sequences_.end()) continue;

    Sequence& sequence = entry->second;
    sequence.tokens[span.end_position()] = token;
    FinishReason finish = FinishReason::none;
    if (token < 0) {
      finish = FinishReason::error;
    } else if (std::ranges::count(sequence.stop_ids, token) != 0) {
      finish = FinishReason::stop;
    } else if (span.end_position() + 1 == sequence.max_length) {
      finish = FinishReason::length;
    }
    tokens.push_back({.request = span.request, .token = token, .finish = finish});
    if (finish != FinishReason::none) remove(span.request);
  }
  return tokens;
}

// Gets pages for all of the sequence's tokens so far, or takes none.
bool Scheduler::reserve_pages(Queue::iterator entry, int64_t older_sequences) {
  Sequence& sequence = entry->second;
  const int64_t needed =
      ceil_div(std::ssize(sequence.tokens), kPageTokens) - std::ssize(sequence.pages);
  if (sequence.pages.empty()) {
    // A newcomer leaves each older sequence a page to grow into, or it would soon be evicted.
    if (needed + older_sequences > free_pages()) return false;
  } else if (needed > free_pages()) {
    const auto first_waiting = std::find_if(
        entry, sequences_.end(), [](const auto& other) { return other.second.pages.empty(); });
    const auto youngest = std::prev(first_waiting);
    if (youngest == entry) return false;
    release_pages(youngest->second);  // Enough, since a running sequence grows a page at a time.
  }
  sequence.pages.insert(sequence.pages.end(), free_pages_.rbegin(), free_pages_.rbegin() + needed);
  free_pages_.resize(free_pages() - needed);
  return true;
}

void Scheduler::release_pages(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
  sequence.pages.clear();
  sequence.cached = 0;
}

}  // namespace nybble::engine
