#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace nybble::engine {
namespace {

constexpr int64_t kFirstRegularSnapshot = 1024;

int64_t whole_blocks(int64_t tokens) { return tokens / kPageTokens * kPageTokens; }

// A snapshot takes a slot and ends a chunk, so there are few: where the prompt parts from one seen
// before; at its end, for a conversation that goes on; and at doubling lengths, so that the second
// prompt with a long prefix already finds half of it.
std::vector<int64_t> snapshot_places(int64_t seen_tokens, int64_t shareable_tokens) {
  std::vector<int64_t> places{seen_tokens, shareable_tokens};
  for (int64_t place = kFirstRegularSnapshot; place < shareable_tokens; place *= 2) {
    places.push_back(place);
  }
  std::ranges::sort(places);
  return places;
}

std::optional<int64_t> first_after(const std::vector<int64_t>& places, int64_t position) {
  const auto next = std::ranges::upper_bound(places, position);
  return next == places.end() ? std::nullopt : std::optional(*next);
}

}  // namespace

RequestId Scheduler::add(Answer answer) {
  waiting_.emplace(next_id_, Sequence{.answer = std::move(answer)});
  return next_id_++;
}

void Scheduler::remove(RequestId request) {
  if (auto entry = running_.extract(request)) cache_.release(entry.mapped().holding);
  waiting_.erase(request);
}

void Scheduler::allow(RequestId request, TokenMask mask) {
  if (Sequence* sequence = find(request)) sequence->answer.allow(std::move(mask));
}

Step Scheduler::schedule() {
  Draft draft;
  if (continue_running(draft)) admit_waiting(draft);
  totals_.computed_tokens += draft.tokens;
  return std::move(draft.step);
}

std::vector<NewToken> Scheduler::complete(const Step& step, const StepResult& result) {
  std::vector<NewToken> tokens;
  int64_t row = 0;
  for (const Span& span : step) {
    const int64_t first_row = std::exchange(row, row + span.logit_rows);
    Sequence* sequence = find(span.request);
    if (sequence == nullptr) continue;

    Answer& answer = sequence->answer;
    std::optional<NewToken> token = answer.receive(span, result, first_row);
    const bool failed = token && token->finish == FinishReason::error;
    if (sequence->admission == span.admission && !failed) {
      cache_.confirm(sequence->holding, span, answer.salt(), answer.tokens());
    }
    if (!token) continue;
    token->cached_tokens = sequence->cached_tokens.value_or(0);
    token->queued_seconds = sequence->queued_seconds;
    if (token->finish != FinishReason::none) remove(span.request);
    tokens.push_back(std::move(*token));
  }
  return tokens;
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = std::ssize(running_);
  stats.waiting = std::ssize(waiting_);
  stats.cache_usage = cache_.usage();
  return stats;
}

Scheduler::Sequence* Scheduler::find(RequestId request) {
  for (Queue* queue : {&running_, &waiting_}) {
    if (const auto entry = queue->find(request); entry != queue->end()) return &entry->second;
  }
  return nullptr;
}

// Returns whether all had room.
bool Scheduler::continue_running(Draft& draft) {
  bool has_room = true;
  int64_t served = 0;
  for (auto entry = running_.begin(); entry != running_.end(); ++entry) {
    ++served;
    while (true) {
      const int64_t later = std::ssize(running_) - served;
      const Cache::Shortage shortage = add_span(draft, entry, later, 0);
      has_room = has_room && shortage == Cache::Shortage::none;
      // A missing slot comes back by itself, when the queued step has read its snapshots.
      if (shortage != Cache::Shortage::pages || later == 0) break;
      preempt_youngest();
    }
  }
  return has_room;
}

void Scheduler::admit_waiting(Draft& draft) {
  int64_t seats = capacity_.sequences - std::ssize(running_);
  for (auto next = waiting_.begin();
       next != waiting_.end() && seats > 0 && draft.tokens < capacity_.step_tokens &&
       draft.logit_rows < capacity_.logit_rows;
       --seats) {
    const auto entry = next++;
    Sequence& sequence = entry->second;
    // Its last token may be on the way, from before it was preempted.
    if (sequence.answer.tokens().back() < 0) continue;
    if (!prepare(sequence)) continue;

    const int64_t cached_tokens = sequence.holding.confirmed_tokens;
    const int64_t length = sequence.answer.length();
    sequence.admission = ++admissions_;
    // A newcomer leaves each of the others a page to grow into, or it would soon be preempted.
    if (add_span(draft, entry, 0, std::ssize(running_)) != Cache::Shortage::none) {
      cache_.release(sequence.holding);
      return;
    }
    if (!sequence.cached_tokens) {
      sequence.cached_tokens = cached_tokens;
      sequence.queued_seconds =
          std::chrono::duration<double>(Clock::now() - sequence.arrival).count();
      if (capacity_.prefix_caching) {
        totals_.prefix_queried_tokens += length;
        totals_.prefix_hit_tokens += cached_tokens;
      }
    }
    running_.insert(waiting_.extract(entry));
  }
}

// Gives a newcomer what the cache has of its tokens. Returns false, and gives nothing, if a running
// request is about to add more of them, as happens among the `n` answers to a prompt.
bool Scheduler::prepare(Sequence& sequence) {
  if (!capacity_.prefix_caching) return true;
  const Answer& answer = sequence.answer;
  const std::span skippable(answer.tokens().data(), whole_blocks(answer.skippable_tokens()));
  int64_t seen_tokens = cache_.resume(sequence.holding, answer.salt(), skippable);
  const int64_t resumed = sequence.holding.confirmed_tokens;

  for (const auto& [id, other] : running_) {
    const int64_t confirmed = other.holding.confirmed_tokens;
    if (confirmed >= other.shareable_tokens || other.answer.salt() != answer.salt()) continue;
    const std::span shareable(other.answer.tokens().data(), other.shareable_tokens);
    const int64_t common =
        whole_blocks(std::ranges::mismatch(skippable, shareable).in1 - skippable.begin());
    const int64_t known = std::max(resumed, confirmed);
    const int64_t gain = capacity_.slots == 0
                             ? whole_blocks(known) + kPageTokens
                             : first_after(other.snapshots, known).value_or(common + 1);
    if (gain <= common) {
      cache_.release(sequence.holding);
      return false;
    }
    seen_tokens = std::max(seen_tokens, common);
  }
  sequence.shareable_tokens = whole_blocks(answer.length() - 1);
  if (capacity_.slots > 0) {
    sequence.snapshots = snapshot_places(seen_tokens, sequence.shareable_tokens);
  }
  return true;
}

// Adds as much of the sequence as leaves a token for each later one; perhaps nothing.
Cache::Shortage Scheduler::add_span(Draft& draft, Queue::iterator entry, int64_t later_sequences,
                                    int64_t spare_pages) {
  Sequence& sequence = entry->second;
  Answer& answer = sequence.answer;
  const int64_t first = sequence.holding.scheduled_tokens;
  int64_t room = capacity_.step_tokens - draft.tokens;
  if (answer.scores_prompt()) room = std::min(room, capacity_.logit_rows - draft.logit_rows);
  const bool edits_fit = draft.logit_edits + answer.most_edits() <= capacity_.logit_edits;
  const std::optional<int64_t> snapshot = first_after(sequence.snapshots, first);
  const int64_t end =
      std::min({first + room - later_sequences, answer.ready_tokens(),
                answer.length() - (edits_fit ? 0 : 1), snapshot.value_or(answer.length())});
  if (end <= first) return Cache::Shortage::none;

  Span span{.request = entry->first,
            .admission = sequence.admission,
            .first_position = first,
            .ids = TokenIds(answer.tokens().begin() + first, answer.tokens().begin() + end),
            .leaves_snapshot = end == snapshot};
  const Cache::Shortage shortage =
      cache_.place(sequence.holding, span, answer.length(), spare_pages);
  if (shortage != Cache::Shortage::none) return shortage;

  answer.ask(span, draft.logit_rows);
  draft.tokens += end - first;
  draft.logit_rows += span.logit_rows;
  if (span.adjustment) draft.logit_edits += std::ssize(span.adjustment->edits);
  draft.step.push_back(std::move(span));
  return Cache::Shortage::none;
}

void Scheduler::preempt_youngest() {
  auto entry = running_.extract(std::prev(running_.end()));
  cache_.release(entry.mapped().holding);
  entry.mapped().admission = 0;
  waiting_.insert(std::move(entry));
  ++totals_.preemptions;
}

}  // namespace nybble::engine
