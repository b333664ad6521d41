#pragma once

// One warp routes one token. A "pair" is a token with one of its experts: pair token * top_k +
// rank.

#include <cstdint>

#include "backends/cuda/matmul/plan.h"
#include "backends/cuda/ptx.cuh"

namespace nybble::cuda {

struct Router {
  const float* logits = nullptr;  // [tokens, experts]
  float* pair_weights = nullptr;
  int experts = 0;
  int top_k = 0;
  Routing routing = Routing::softmax_of_chosen;
};

// Orders logits as unsigned numbers. NaN is 1, which leaves 0 for "no expert".
NYBBLE_DEVICE uint32_t ordered_key(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);  // The sum turns -0 into 0.
  return isnan(logit) ? 1 : bits ^ (static_cast<int>(bits) >> 31 | 0x80000000);
}

NYBBLE_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

// Each lane holds a run of experts, so that the lowest lane of a tie has the lowest expert.
template <int kLaneExperts>
NYBBLE_DEVICE void choose_among(const Router& router, const float* logits, int lane, int* chosen) {
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = lane * kLaneExperts + i;
    // Past L1, which may hold an earlier layer's logits if this kernel started early.
    const float logit = __ldcg(logits + min(expert, router.experts - 1));
    keys[i] = expert < router.experts ? ordered_key(logit) : 0;
  }
#pragma unroll 1
  for (int rank = 0; rank < router.top_k; ++rank) {
    uint32_t best = 0;
    int place = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    const uint32_t holders = __ballot_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best));
#pragma unroll
    for (int i = kLaneExperts - 1; i >= 0; --i) place = keys[i] == best ? i : place;
    if ((holders & ((2U << lane) - 1)) != 1U << lane) place = -1;
    if (place >= 0) chosen[rank] = lane * kLaneExperts + place;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = i == place ? 0 : keys[i];
  }
}

// Writes the token's top_k experts, best first, to shared memory.
template <int kExpertLimit>
NYBBLE_DEVICE void choose_experts(const Router& router, int token, int lane, int* chosen) {
  const float* logits = router.logits + int64_t{token} * router.experts;
  if (router.experts <= 128) {
    choose_among<4>(router, logits, lane, chosen);
  } else if (router.experts <= 256) {
    choose_among<8>(router, logits, lane, chosen);
  } else if (kExpertLimit <= 512 || router.experts <= 512) {
    choose_among<16>(router, logits, lane, chosen);
  } else {
    choose_among<kExpertLimit / kWarpThreads>(router, logits, lane, chosen);
  }
  __syncwarp();
}

// Writes the weights of the token's pairs.
NYBBLE_DEVICE void weigh_experts(const Router& router, int token, int lane, const int* chosen) {
  const float* logits = router.logits + int64_t{token} * router.experts;
  const float largest = __ldcg(logits + chosen[0]);
  const auto share = [&](int expert) {
    const float logit = __ldcg(logits + expert);
    return isnan(logit) ? 0 : __expf(logit - largest);
  };
  const float own = lane < router.top_k ? share(chosen[lane]) : 0;
  float total = own;
  if (router.routing == Routing::softmax_of_all) {
    total = 0;
    for (int expert = lane; expert < router.experts; expert += kWarpThreads) total += share(expert);
  }
  total = warp_sum(total);
  if (lane < router.top_k) router.pair_weights[token * router.top_k + lane] = own / total;
}

}  // namespace nybble::cuda
