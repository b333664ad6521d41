#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <utility>

#include "graph/ops/attention.h"

namespace nybble::engine {
namespace {

constexpr int32_t kVocabulary = 500;

// A stand-in for a model, whose next token depends on the draw and on every token before it.
int32_t next_token(const TokenIds& context, float draw) {
  auto hash = static_cast<uint64_t>(draw * 0x1p24F);
  for (const int32_t id : context) hash = (hash ^ id) * 0x9E3779B97F4A7C15 + 1;
  const auto token = static_cast<int32_t>((hash >> 20) % kVocabulary);
  return token == 0 ? -1 : token;
}

// Runs steps as a device would: it caches ids in the pages, and reads its context from them.
class FakeDevice {
 public:
  explicit FakeDevice(const Capacity& capacity)
      : capacity_(capacity), cache_(capacity.pages * kPageTokens) {}

  TokenIds run(const Step& step) {
    check_limits(step);
    TokenIds sampled;
    for (const Span& span : step) {
      TokenIds context;
      for (int64_t position = 0; position < span.end_position(); ++position) {
        int32_t& cached =
            cache_.at(span.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
        if (position >= span.first_position) {
          const int32_t id = span.ids[position - span.first_position];
          cached = id < 0 ? earlier_.at(-id - 1) : id;
        }
        context.push_back(cached);
      }
      if (span.logit_rows == 1) sampled.push_back(next_token(context, span.settings.draw));
    }
    earlier_ = sampled;
    return sampled;
  }

 private:
  void check_limits(const Step& step) const {
    int64_t tokens = 0;
    std::set<int32_t> pages;
    for (const Span& span : step) {
      EXPECT_FALSE(span.ids.empty());
      tokens += std::ssize(span.ids);
      for (const int32_t page : span.pages) EXPECT_TRUE(pages.insert(page).second);
    }
    EXPECT_LE(tokens, capacity_.step_tokens);
    EXPECT_LE(std::ssize(step), capacity_.sequences);
  }

  Capacity capacity_;
  TokenIds cache_;
  TokenIds earlier_;
};

Completion run_alone(const Request& request) {
  std::mt19937_64 random(request.seed);
  TokenIds context = request.prompt;
  Completion completion;
  while (completion.finish == FinishReason::none) {
    const int32_t token = next_token(context, static_cast<float>(random() >> 40) / 0x1p24F);
    context.push_back(token);
    completion.tokens.push_back(token);
    if (std::ssize(completion.tokens) == request.max_tokens) {
      completion.finish = FinishReason::length;
    }
    if (token == request.stop_ids[0]) completion.finish = FinishReason::stop;
    if (token < 0) completion.finish = FinishReason::error;
  }
  return completion;
}

// Random arrivals and cancellations on a pool that is far too small for all of them.
class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : random_(seed), capacity_(random_capacity()), scheduler_(capacity_), device_(capacity_) {}

  void run(bool run_ahead) {
    constexpr int kArrivalSteps = 200;
    std::optional<std::pair<Step, TokenIds>> in_flight;
    for (int clock = 0; clock < kArrivalSteps || !scheduler_.empty(); ++clock) {
      if (clock < kArrivalSteps && between(0, 7) == 0) submit();
      if (!open_.empty() && between(0, 99) == 0) cancel();

      std::optional<std::pair<Step, TokenIds>> launched;
      if (Step step = scheduler_.schedule(); !step.empty()) {
        TokenIds sampled = device_.run(step);
        launched.emplace(std::move(step), std::move(sampled));
      }
      // Nobody starves if the oldest request is served in every step that it can be.
      const auto serves_oldest = [&](const auto& work) {
        return work && work->first.front().request <= open_.begin()->first;
      };
      ASSERT_TRUE(open_.empty() || serves_oldest(launched) || serves_oldest(in_flight));
      if (run_ahead) std::swap(launched, in_flight);
      if (launched) receive(scheduler_.complete(launched->first, launched->second));
    }
    EXPECT_TRUE(open_.empty());
    EXPECT_EQ(scheduler_.free_pages(), capacity_.pages);
  }

 private:
  struct Open {
    Completion expected;
    TokenIds received;
  };

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  Capacity random_capacity() {
    const int64_t pages = between(1, 10);
    const int64_t sequences = between(1, 8);
    return {.context = std::min<int64_t>(pages, 4) * kPageTokens,
            .pages = pages,
            .sequences = sequences,
            .step_tokens = between(sequences, 100)};
  }

  void submit() {
    const auto random_id = [&] { return static_cast<int32_t>(between(1, kVocabulary - 1)); };
    Request request{.prompt = TokenIds(between(1, capacity_.context - 1)),
                    .seed = random_(),
                    .stop_ids = {random_id()}};
    std::ranges::generate(request.prompt, random_id);
    request.max_tokens = between(1, capacity_.context - std::ssize(request.prompt));
    open_[scheduler_.add(request)].expected = run_alone(request);
  }

  void cancel() {
    const auto victim = std::next(open_.begin(), between(0, std::ssize(open_) - 1));
    scheduler_.remove(victim->first);
    open_.erase(victim);
  }

  void receive(const std::vector<NewToken>& tokens) {
    for (const NewToken& token : tokens) {
      Open& request = open_.at(token.request);
      request.received.push_back(token.token);
      if (token.finish == FinishReason::none) continue;
      EXPECT_EQ(request.received, request.expected.tokens);
      EXPECT_EQ(token.finish, request.expected.finish);
      open_.erase(token.request);
    }
  }

  std::mt19937_64 random_;
  Capacity capacity_;
  Scheduler scheduler_;
  FakeDevice device_;
  std::map<RequestId, Open> open_;
};

TEST(Scheduler, EveryRequestEndsAsIfAloneAndAllPagesComeBack) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation(seed).run(seed % 2 == 0);
  }
}

TEST(Scheduler, DecodingGoesOnWhileALongPromptIsReadInChunks) {
  Scheduler scheduler({.context = 1024, .pages = 32, .sequences = 4, .step_tokens = 100});
  scheduler.add({.prompt = {1, 2}, .max_tokens = 50});
  scheduler.complete(scheduler.schedule(), TokenIds{7});
  scheduler.add({.prompt = TokenIds(250, 3), .max_tokens = 1});
  for (const int64_t end : {99, 198, 250}) {
    const Step step = scheduler.schedule();
    ASSERT_EQ(step.size(), 2);
    EXPECT_EQ(step[0].ids, TokenIds{7});
    EXPECT_EQ(step[1].end_position(), end);
    EXPECT_EQ(step[1].logit_rows, end == 250 ? 1 : 0);
    scheduler.complete(step, TokenIds{7, 8});
  }
}

TEST(Scheduler, TheYoungestGivesUpItsPagesAndStartsAgain) {
  Scheduler scheduler({.context = 256, .pages = 4, .sequences = 2, .step_tokens = 256});
  scheduler.add({.prompt = TokenIds(64, 1), .max_tokens = 66});
  const RequestId youngest = scheduler.add({.prompt = TokenIds(64, 2), .max_tokens = 66});
  for (int i = 0; i < 65; ++i) {
    ASSERT_EQ(scheduler.complete(scheduler.schedule(), TokenIds{5, 6}).size(), 2);
  }
  ASSERT_EQ(scheduler.complete(scheduler.schedule(), TokenIds{5}).size(), 1);

  const Step again = scheduler.schedule();
  ASSERT_EQ(again.size(), 1);
  EXPECT_EQ(again[0].request, youngest);
  EXPECT_EQ(again[0].first_position, 0);
  EXPECT_EQ(again[0].ids.size(), 129);
}

}  // namespace
}  // namespace nybble::engine
