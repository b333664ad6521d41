#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <vector>

#include "engine/step.h"
#include "graph/ops/attention.h"

namespace nybble::test {

// A stand-in for a model. Its state at a position is a hash of every token so far; its next token
// depends on that, on the draw, and on how often the answer has used each token.
struct FakeModel {
  static constexpr int32_t kVocabulary = 500;
  static constexpr int32_t kPoison = 0;  // From this token on, nothing is finite.
  static constexpr uint64_t kNotFinite = ~uint64_t{0};

  static uint64_t advance(uint64_t state, int32_t id) {
    return state == kNotFinite || id <= kPoison ? kNotFinite : (state ^ id) * kOdd + 1;
  }
  static int32_t next_token(uint64_t state, float draw, uint64_t sum_of_uses) {
    const uint64_t hash = (state + sum_of_uses + static_cast<uint64_t>(draw * 0x1p24F)) * kOdd;
    return state == kNotFinite ? -1 : static_cast<int32_t>((hash >> 20) % kVocabulary);
  }
  static float logprob(uint64_t state, int32_t next) {
    return -static_cast<float>((state >> 44) + next);
  }

 private:
  static constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
};

// Runs steps as a device would. Every pool caches the model's states, and a span must find in them
// just what a cold run would have left.
class FakeDevice {
 public:
  explicit FakeDevice(const engine::Capacity& capacity)
      : capacity_(capacity),
        pages_(capacity.pages * kPageTokens),
        window_pages_(capacity.window_pages * kPageTokens),
        slots_(capacity.slots) {}

  struct Result {
    TokenIds tokens;
    std::vector<Logprobs> logprobs;
  };

  Result run(const engine::Step& step) {
    check_limits(step);
    Result result;
    for (const engine::Span& span : step) run(span, result);
    earlier_ = result.tokens;
    return result;
  }

 private:
  struct Entry {
    int32_t id = 0;
    uint64_t state = 0;
  };

  static Entry& at(std::vector<Entry>& pool, const std::vector<int32_t>& pages, int64_t position) {
    return pool.at(pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
  }

  int32_t resolve(int32_t id) const { return id < 0 ? earlier_.at(-id - 1) : id; }

  uint64_t read_state(const engine::Span& span) {
    uint64_t state = 0;
    bool agree = true;
    for (int64_t position = 0; position < span.first_position; ++position) {
      const Entry& entry = at(pages_, span.pages, position);
      state = FakeModel::advance(state, entry.id);
      agree = agree && entry.state == state &&
              (position <= span.first_position - capacity_.window ||
               at(window_pages_, span.window_pages, position).state == state);
    }
    EXPECT_TRUE(agree);
    if (capacity_.slots > 0) {
      EXPECT_EQ(span.read_slot < 0 ? 0 : slots_.at(span.read_slot), state);
    }
    return state;
  }

  uint64_t sum_of_uses(const engine::Span& span) const {
    if (!span.adjustment) return 0;
    uint64_t sum = span.adjustment->newest ? resolve(*span.adjustment->newest) : 0;
    for (const LogitEdit& edit : span.adjustment->edits) {
      sum += int64_t{edit.token} * std::max(edit.uses, 0);
    }
    return sum;
  }

  void run(const engine::Span& span, Result& result) {
    uint64_t state = read_state(span);
    for (int64_t row = 0; row < std::ssize(span.ids); ++row) {
      const int32_t id = resolve(span.ids[row]);
      state = FakeModel::advance(state, id);
      at(pages_, span.pages, span.first_position + row) = {id, state};
      if (capacity_.window > 0) {
        at(window_pages_, span.window_pages, span.first_position + row) = {id, state};
      }
      if (row < std::ssize(span.ids) - span.logit_rows) continue;
      result.tokens.push_back(FakeModel::next_token(state, span.settings.draw, sum_of_uses(span)));
      const int32_t next = row < std::ssize(span.scored_ids) ? span.scored_ids[row] : 0;
      result.logprobs.push_back({.logprob = FakeModel::logprob(state, next)});
    }
    if (capacity_.slots > 0) slots_.at(span.write_slot) = state;
  }

  void check_limits(const engine::Step& step) const {
    int64_t tokens = 0;
    int64_t logit_rows = 0;
    int64_t edits = 0;
    std::multiset<int32_t> slots;
    for (const engine::Span& span : step) {
      EXPECT_FALSE(span.ids.empty());
      tokens += std::ssize(span.ids);
      logit_rows += span.logit_rows;
      if (span.adjustment) edits += std::ssize(span.adjustment->edits);
      slots.insert(span.write_slot);
      if (span.read_slot != span.write_slot) slots.insert(span.read_slot);
    }
    for (const engine::Span& span : step) {
      if (capacity_.slots > 0) {
        EXPECT_EQ(slots.count(span.write_slot), 1);
      }
    }
    EXPECT_LE(tokens, capacity_.step_tokens);
    EXPECT_LE(logit_rows, capacity_.logit_rows);
    EXPECT_LE(edits, capacity_.logit_edits);
    EXPECT_LE(std::ssize(step), capacity_.sequences);
  }

  engine::Capacity capacity_;
  std::vector<Entry> pages_;
  std::vector<Entry> window_pages_;
  std::vector<uint64_t> slots_;
  TokenIds earlier_;
};

}  // namespace nybble::test
