#include "bench/inputs.h"

#include <algorithm>
#include <array>
#include <random>
#include <vector>

namespace nybble::bench {
namespace {

constexpr float kLargestValue = 1.732F;

// Lifts top_k logits above all others. A coin says whether each is a hot expert's, while there are
// experts of both kinds left.
void skew(std::span<float> logits, int top_k, std::mt19937& generator) {
  std::array<std::vector<int64_t>, 2> left;
  for (int64_t expert = 0; expert < std::ssize(logits); ++expert) {
    left.at(expert % kHotExpertStride == 0 ? 0 : 1).push_back(expert);
  }
  for (int64_t rank = 0; rank < std::min<int64_t>(top_k, std::ssize(logits)); ++rank) {
    const size_t coin = generator() % 2;
    std::vector<int64_t>& kind = left.at(left.at(coin).empty() ? 1 - coin : coin);
    std::swap(kind[generator() % kind.size()], kind.back());
    logits[kind.back()] += 3 * kLargestValue;
    kind.pop_back();
  }
}

}  // namespace

Tensor random_floats(int64_t rows, int64_t columns, uint32_t seed) {
  Tensor x = Tensor::empty(DType::f32, {rows, columns});
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> uniform(-kLargestValue, kLargestValue);
  std::generate_n(x.as<float>(), x.count(), [&] { return uniform(generator); });
  return x;
}

Tensor router_logits(int64_t tokens, int64_t experts, int top_k, bool skewed, uint32_t seed) {
  Tensor logits = random_floats(tokens, experts, seed);
  std::mt19937 generator(~seed);
  for (int64_t row = 0; skewed && row < tokens; ++row) skew(row_of(logits, row), top_k, generator);
  return logits;
}

}  // namespace nybble::bench
