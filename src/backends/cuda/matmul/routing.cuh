#pragma once

// One warp routes one token, as MoeOp defines it.

#include <cstdint>

#include "backends/cuda/matmul/plan.h"
#include "backends/cuda/warp.cuh"

namespace nybble::cuda {

struct Router {
  MoeOp op;
  int experts = 0;
  int held_experts = 0;
  const float* logits = nullptr;  // [tokens, experts]
  const float* choice_bias = nullptr;
  float* pair_shares = nullptr;

  NYBBLE_DEVICE bool holds(int expert) const {
    return static_cast<uint32_t>(expert - op.first_expert) < static_cast<uint32_t>(held_experts);
  }
};

// The bits of the share of a pair whose expert is on another rank: a NaN that no arithmetic gives.
// No product writes that pair's row.
constexpr uint32_t kShareElsewhere = 0xFFFFFFFF;

// Orders floats as unsigned numbers above 0, which stands for no expert.
NYBBLE_DEVICE uint32_t ordered_key(float x) {
  const uint32_t bits = __float_as_uint(fmaxf(x, -INFINITY) + 0.0F);  // No NaN, and no -0.
  return bits ^ (static_cast<int>(bits) >> 31 | 0x80000000);
}

NYBBLE_DEVICE float key_value(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<int>(~key) >> 31 | 0x80000000));
}

class TokenRouter {
 public:
  NYBBLE_DEVICE TokenRouter(const Router& router, int token)
      : router_(router), logits_(router.logits + int64_t{token} * router.experts) {}

  // Writes the top_k experts, best first, to shared memory.
  template <int kExpertLimit>
  NYBBLE_DEVICE void choose(int* chosen) const {
    if (router_.experts <= 128) {
      choose_among<4>(chosen);
    } else if (router_.experts <= 256) {
      choose_among<8>(chosen);
    } else if (kExpertLimit <= 512 || router_.experts <= 512) {
      choose_among<16>(chosen);
    } else {
      choose_among<kExpertLimit / kWarpThreads>(chosen);
    }
    __syncwarp();
  }

  // Gives lane r the share of the expert of rank r.
  NYBBLE_DEVICE float share(const int* chosen) const {
    const float own = share_among_all(chosen);
    const bool elsewhere = lane_index() < router_.op.top_k && !router_.holds(chosen[lane_index()]);
    return elsewhere ? __uint_as_float(kShareElsewhere) : own;
  }

 private:
  NYBBLE_DEVICE float share_among_all(const int* chosen) const {
    const MoeOp& op = router_.op;
    const float own = lane_index() < op.top_k ? logit(chosen[lane_index()]) : -INFINITY;
    Scorer scorer = scorer_of_all(op.routing == Routing::softmax_of_all);
    if (op.routing == Routing::softmax_of_chosen) {
      scorer.largest = key_value(__reduce_max_sync(kAllLanes, ordered_key(own)));
    }
    const float score = scorer(own);
    if (op.routing == Routing::softmax_of_all || op.routing == Routing::sigmoid) {
      return score * op.scale;
    }
    return score / (reduce_lanes(score, kWarpThreads, Sum{}) + 1e-20F) * op.scale;
  }

  struct Scorer {
    bool sigmoid = false;
    float largest = 0;
    float total = 1;

    NYBBLE_DEVICE float operator()(float logit) const {
      const float power = __expf(sigmoid ? -logit : logit - largest);
      return __fdividef(sigmoid ? 1 : power, sigmoid ? 1 + power : total);
    }
  };

  // Past L1, which may hold an earlier layer's logits if this kernel started early.
  NYBBLE_DEVICE static float load_logit(const float* at) { return fmaxf(__ldcg(at), -INFINITY); }
  NYBBLE_DEVICE float logit(int expert) const { return load_logit(logits_ + expert); }

  NYBBLE_DEVICE Scorer scorer_of_all(bool needed) const {
    Scorer scorer{.sigmoid = router_.op.routing >= Routing::sigmoid};
    if (scorer.sigmoid || !needed) return scorer;
    float largest = -INFINITY;
    float total = 0;
#pragma unroll 1
    for (int e = lane_index(); e < router_.experts; e += kWarpThreads)
      largest = fmaxf(largest, logit(e));
    scorer.largest = key_value(__reduce_max_sync(kAllLanes, ordered_key(largest)));
#pragma unroll 1
    for (int e = lane_index(); e < router_.experts; e += kWarpThreads) total += scorer(logit(e));
    scorer.total = reduce_lanes(total, kWarpThreads, Sum{});
    return scorer;
  }

  // True in the lowest of the lanes with the largest key.
  NYBBLE_DEVICE static bool wins(uint32_t key) {
    const uint32_t holders = __ballot_sync(kAllLanes, key == __reduce_max_sync(kAllLanes, key));
    return (holders & ((2U << lane_index()) - 1)) == 1U << lane_index();
  }

  // Clears the keys outside the best groups. Lane g ranks group g.
  template <int kLaneExperts>
  NYBBLE_DEVICE void keep_best_groups(uint32_t (&keys)[kLaneExperts]) const {
    const MoeOp& op = router_.op;
    const uint32_t size = router_.experts / op.groups;
    const auto inside = [&](int i, int group) {
      return lane_index() * kLaneExperts + i - group * size < size;
    };
    uint32_t own_rank = 0;
#pragma unroll 1
    for (int group = 0; group < op.groups; ++group) {
      uint32_t best = 0;
      uint32_t next = 0;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const uint32_t key = inside(i, group) ? keys[i] : 0;
        next = max(next, min(best, key));
        best = max(best, key);
      }
      float sum = key_value(__reduce_max_sync(kAllLanes, best));
      if (op.keys_per_group == 2) {
        sum += key_value(__reduce_max_sync(kAllLanes, wins(best) ? next : best));
      }
      if (lane_index() == group) own_rank = ordered_key(sum);
    }
#pragma unroll 1
    for (int i = 0; i < op.top_groups; ++i) own_rank = wins(own_rank) ? 0 : own_rank;
#pragma unroll 1
    for (uint32_t dropped = __ballot_sync(kAllLanes, own_rank != 0); dropped != 0;
         dropped &= dropped - 1) {
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) keys[i] = inside(i, __ffs(dropped) - 1) ? 0 : keys[i];
    }
  }

  // Each lane holds a run of experts, so that the lowest lane of a tie has the lowest expert.
  template <int kLaneExperts>
  NYBBLE_DEVICE void choose_among(int* chosen) const {
    const int first = lane_index() * kLaneExperts;
    const float* own_logits = logits_ + first;
    float values[kLaneExperts];
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      values[i] = first + i < router_.experts ? load_logit(own_logits + i) : 0;
    }
    if (router_.choice_bias != nullptr || router_.op.groups > 1) {
      const Scorer scorer = scorer_of_all(true);
      const float* biases = router_.choice_bias + first;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const bool biased = router_.choice_bias != nullptr && first + i < router_.experts;
        values[i] = scorer(values[i]) + (biased ? biases[i] : 0);
      }
    }
    uint32_t keys[kLaneExperts];
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      keys[i] = first + i < router_.experts ? ordered_key(values[i]) : 0;
    }
    if (router_.op.groups > 1) keep_best_groups(keys);

#pragma unroll 1
    for (int rank = 0; rank < router_.op.top_k; ++rank) {
      uint32_t best = 0;
      int place = 0;
#pragma unroll
      for (const uint32_t key : keys) best = max(best, key);
#pragma unroll
      for (int i = kLaneExperts - 1; i >= 0; --i) place = keys[i] == best ? i : place;
      const bool won = wins(best);
      if (won) chosen[rank] = first + place;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) keys[i] = won && i == place ? 0 : keys[i];
    }
  }

  const Router& router_;
  const float* logits_;
};

}  // namespace nybble::cuda
