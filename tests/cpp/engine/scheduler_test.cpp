#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <random>
#include <utility>

#include "core/numeric.h"
#include "engine/fake_device.h"

namespace nybble::engine {
namespace {

using test::FakeModel;

struct Transcript {
  TokenIds tokens;
  FinishReason finish = FinishReason::none;
  std::vector<float> prompt_logprobs;

  bool operator==(const Transcript&) const = default;
};

Transcript run_alone(const Request& request) {
  Transcript result;
  uint64_t state = 0;
  for (const int32_t& id : request.prompt) {
    if (request.prompt_logprobs && &id != request.prompt.data()) {
      result.prompt_logprobs.push_back(FakeModel::logprob(state, id));
    }
    state = FakeModel::advance(state, id);
  }
  if (state == FakeModel::kNotFinite) result.prompt_logprobs.clear();

  std::mt19937_64 random(request.seed);
  uint64_t sum_of_uses = 0;
  while (result.finish == FinishReason::none) {
    const float draw = static_cast<float>(random() >> 40) / 0x1p24F;
    const int32_t token = FakeModel::next_token(state, draw, sum_of_uses);
    state = FakeModel::advance(state, token);
    if (request.penalties.frequency != 0) sum_of_uses += token;
    result.tokens.push_back(token);
    if (std::ssize(result.tokens) == request.max_tokens) result.finish = FinishReason::length;
    if (std::ranges::count(request.stop_ids, token) != 0) result.finish = FinishReason::stop;
    if (token < 0) result.finish = FinishReason::error;
  }
  return result;
}

// A scheduler and a fake device, which checks each request that ends against a cold run.
class Rig {
 public:
  explicit Rig(const Capacity& capacity, bool run_ahead = true)
      : scheduler(capacity), device_(capacity), run_ahead_(run_ahead) {}

  struct Open {
    Transcript expected;
    Transcript received;
    bool masked = false;
  };

  RequestId submit(const Request& request) {
    const RequestId id = scheduler.add(Answer(request));
    open[id] = {.expected = run_alone(request), .masked = request.masked};
    return id;
  }

  // Returns what was launched.
  Step step() {
    Step step = scheduler.schedule();
    std::optional<std::pair<Step, test::FakeDevice::Result>> launched;
    if (!step.empty()) launched.emplace(step, device_.run(step));
    if (run_ahead_) std::swap(launched, in_flight_);
    if (launched) {
      const auto& [tokens, logprobs] = launched->second;
      for (const NewToken& token : scheduler.complete(launched->first, {tokens, logprobs})) {
        receive(token);
      }
    }
    return step;
  }

  void drain() {
    for (int steps = 0; steps < 10000 && !scheduler.empty(); ++steps) step();
    EXPECT_TRUE(open.empty());
    EXPECT_EQ(scheduler.stats().cache_usage, 0);
  }

  // How much of the prompt came from the cache.
  int64_t serve(const TokenIds& prompt, const std::string& salt = {}) {
    const RequestId id = submit({.prompt = prompt, .max_tokens = 3, .cache_salt = salt});
    drain();
    return cached_tokens.at(id);
  }

  Scheduler scheduler;
  std::map<RequestId, Open> open;
  std::map<RequestId, int64_t> cached_tokens;

 private:
  void receive(const NewToken& token) {
    Open& request = open.at(token.request);
    cached_tokens[token.request] = token.cached_tokens;
    request.received.tokens.push_back(token.token);
    request.received.finish = token.finish;
    for (const Logprobs& entry : token.prompt_logprobs) {
      request.received.prompt_logprobs.push_back(entry.logprob);
    }
    if (token.finish == FinishReason::none) return;
    EXPECT_EQ(request.received, request.expected);
    open.erase(token.request);
  }

  test::FakeDevice device_;
  bool run_ahead_;
  std::optional<std::pair<Step, test::FakeDevice::Result>> in_flight_;
};

// `count` more tokens, none of them poison.
TokenIds extended(TokenIds ids, int64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  for (int64_t i = 0; i < count; ++i) {
    ids.push_back(static_cast<int32_t>(1 + random() % (FakeModel::kVocabulary - 1)));
  }
  return ids;
}

// Random arrivals and cancellations on pools that are far too small for all of them.
class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : random_(seed), capacity_(random_capacity()), rig_(capacity_, seed % 4 != 0) {}

  EngineStats run() {
    constexpr int kArrivalSteps = 200;
    int idle_steps = 0;
    for (int clock = 0; clock < kArrivalSteps || !rig_.scheduler.empty(); ++clock) {
      if (clock < kArrivalSteps && one_in(8)) submit();
      if (!rig_.open.empty() && one_in(100)) cancel();
      const bool gives_masks = one_in(2);
      for (const auto& [id, request] : rig_.open) {
        if (request.masked && gives_masks) rig_.scheduler.allow(id, {});
      }
      // Each span is progress that only an older request can undo, so nobody starves unless the
      // scheduler falls idle or goes round in circles.
      idle_steps =
          rig_.step().empty() && !rig_.open.empty() ? idle_steps + (gives_masks ? 1 : 0) : 0;
      if (idle_steps > 2 || clock > 100 * kArrivalSteps) {
        ADD_FAILURE() << "stuck at step " << clock;
        break;
      }
    }
    rig_.drain();
    return rig_.scheduler.stats();
  }

 private:
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }

  Capacity random_capacity() {
    Capacity capacity{.pages = between(1, 14), .sequences = between(1, 8)};
    capacity.context = std::min<int64_t>(capacity.pages, 6) * kPageTokens;
    capacity.step_tokens = between(capacity.sequences, 150);
    capacity.logit_rows = between(capacity.sequences, capacity.step_tokens);
    capacity.logit_edits = FakeModel::kVocabulary;
    capacity.prefix_caching = !one_in(5);
    if (one_in(2)) capacity.slots = capacity.sequences + between(1, 4);
    if (one_in(2)) {
      capacity.window = between(1, 150);
      capacity.window_pages =
          ceil_div(capacity.window + capacity.step_tokens, kPageTokens) + between(1, 5);
    }
    return capacity;
  }

  // Prompts start with one of a few prefixes.
  void submit() {
    const int64_t length = between(1, capacity_.context - 1);
    const int64_t shared = one_in(3) ? length : between(0, length);
    Request request{
        .prompt = extended(extended({}, shared, between(0, 1)), length - shared, random_()),
        .max_tokens = between(1, std::min<int64_t>(capacity_.context - length, 100)),
        .seed = random_(),
        .stop_ids = extended({}, 1, random_()),
        .masked = one_in(8),
        .cache_salt = one_in(8) ? "salt" : ""};
    if (one_in(20)) request.prompt[between(0, length - 1)] = FakeModel::kPoison;
    if (one_in(3)) request.penalties = {.repetition = 2, .frequency = 1};
    if (one_in(8)) request.prompt_logprobs = 0;
    rig_.submit(request);
  }

  void cancel() {
    const auto victim = std::next(rig_.open.begin(), between(0, std::ssize(rig_.open) - 1));
    rig_.scheduler.remove(victim->first);
    rig_.open.erase(victim);
  }

  std::mt19937_64 random_;
  Capacity capacity_;
  Rig rig_;
};

TEST(Scheduler, EveryRequestEndsAsIfAloneAndAllUnitsComeBack) {
  int64_t preemptions = 0;
  int64_t reused_tokens = 0;
  for (uint64_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const EngineStats stats = Simulation(seed).run();
    preemptions += stats.preemptions;
    reused_tokens += stats.prefix_hit_tokens;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(reused_tokens, 10000);
}

constexpr Capacity kRoomy{.context = 4096,
                          .pages = 256,
                          .sequences = 8,
                          .step_tokens = 100,
                          .logit_rows = 8,
                          .prefix_caching = true};

Capacity with_slots(Capacity capacity) {
  capacity.slots = capacity.sequences + 1;
  return capacity;
}

Capacity with_window(Capacity capacity, int64_t window, int64_t pages) {
  capacity.window = window;
  capacity.window_pages = pages;
  return capacity;
}

TEST(Scheduler, DecodingGoesOnWhileALongPromptIsReadInChunks) {
  Rig rig(kRoomy);
  rig.submit({.prompt = {1, 2}, .max_tokens = 50});
  rig.step();
  rig.submit({.prompt = TokenIds(250, 3), .max_tokens = 1});
  for (const int64_t end : {99, 198, 250}) {
    const Step step = rig.step();
    ASSERT_EQ(step.size(), 2);
    EXPECT_TRUE(step[0].answers);
    EXPECT_EQ(step[1].end_position(), end);
    EXPECT_EQ(step[1].answers, end == 250);
  }
}

TEST(Scheduler, ARequestThatWaitsForItsMaskHoldsNobodyUp) {
  Rig rig(kRoomy);
  const RequestId masked = rig.submit({.prompt = {1, 2, 3}, .max_tokens = 1, .masked = true});
  rig.submit({.prompt = {4}, .max_tokens = 5});
  for (int i = 0; i < 10; ++i) rig.step();
  EXPECT_EQ(rig.open.size(), 1);
  EXPECT_TRUE(rig.open.at(masked).received.tokens.empty());
  rig.scheduler.allow(masked, {});
  rig.drain();
}

TEST(Scheduler, ARequestEvictedInMidPromptResumesFromWhatIsLeft) {
  for (Capacity capacity : {kRoomy, with_window(kRoomy, 64, 12), with_slots(kRoomy)}) {
    capacity.pages = 12;
    capacity.step_tokens = 8;
    Rig rig(capacity);
    rig.submit({.prompt = extended({}, 60, 1), .max_tokens = 75, .seed = 2});
    const RequestId evicted = rig.submit({.prompt = extended({}, 630, 2), .max_tokens = 5});
    while (rig.scheduler.stats().preemptions == 0 && !rig.scheduler.empty()) rig.step();
    ASSERT_TRUE(rig.open.at(evicted).received.tokens.empty());
    const int64_t computed = rig.scheduler.stats().computed_tokens;
    rig.drain();
    if (capacity.slots == 0) {
      EXPECT_LT(rig.scheduler.stats().computed_tokens - computed, 300);
    }
  }
}

TEST(PrefixCache, AHitNeedsTheSameIdsAndSalt) {
  Rig rig(kRoomy);
  TokenIds prompt = extended({}, 256, 1);
  EXPECT_EQ(rig.serve(prompt), 0);
  EXPECT_EQ(rig.serve(prompt), 192);  // The last token's logits are needed.
  EXPECT_EQ(rig.serve(prompt, "salt"), 0);
  EXPECT_EQ(rig.serve(prompt, "salt"), 192);
  prompt[127] = prompt[127] % 100 + 1;
  EXPECT_EQ(rig.serve(prompt), 64);
  EXPECT_EQ(rig.scheduler.stats().prefix_queried_tokens, 5 * 256);
  EXPECT_EQ(rig.scheduler.stats().prefix_hit_tokens, 2 * 192 + 64);
}

TEST(PrefixCache, AStepThatIsNotFiniteLeavesNothing) {
  Rig rig(kRoomy);
  TokenIds prompt = extended({}, 90, 1);
  prompt.push_back(FakeModel::kPoison);
  rig.serve(prompt);
  prompt.pop_back();
  EXPECT_EQ(rig.serve(prompt), 0);
}

TEST(PrefixCache, RequestsThatArriveTogetherReadTheirPromptOnce) {
  for (const Capacity& capacity : {kRoomy, with_slots(kRoomy)}) {
    Rig rig(capacity);
    for (uint64_t seed = 0; seed < 8; ++seed) {
      rig.submit({.prompt = extended({}, 645, 1), .max_tokens = 1, .seed = seed});
    }
    rig.drain();
    EXPECT_EQ(rig.scheduler.stats().computed_tokens, 640 + 8 * 5);
  }
}

TEST(PrefixCache, SnapshotsLandWhereThePromptsPart) {
  for (const int64_t shared : {1500, 1600}) {
    Rig rig(with_slots(kRoomy));
    for (uint64_t turn = 0; turn < 64; ++turn) {
      const std::array<int64_t, 3> expected{0, 1024, shared / kPageTokens * kPageTokens};
      EXPECT_EQ(rig.serve(extended(extended({}, shared, 99), 2200 - shared, turn)),
                expected.at(std::min<uint64_t>(turn, 2)));
    }
  }
}

TEST(PrefixCache, AWindowNeedsFewPagesAndItsEndCanBeEdited) {
  Rig rig(with_window(kRoomy, 1024, 22));
  EXPECT_EQ(rig.serve(extended(extended({}, 2970, 1), 30, 2)), 0);
  EXPECT_EQ(rig.serve(extended(extended({}, 2970, 1), 30, 3)), 2944);
}

}  // namespace
}  // namespace nybble::engine
