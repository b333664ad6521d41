#pragma once

#include <cstdint>

namespace nybble {

// All that lies between the projections of latent attention and the AttentionOp, whose input it
// gives. It comes from a fusion pass.
//
//   queries  [T, heads * (rotated + plain)]: every head's rotated part, then every head's plain
//   part keys     [T, at least rotated + latent]: the rotated part, then the latent vector output
//   [T, (heads + 1) * (rotated + latent)]
//
// A query head is its rotated part, then its plain part times its own matrix, of [heads, plain,
// latent]. The last head is the key's rotated part, then an RmsNormOp of its latent vector.
struct LatentHeadsOp {
  static constexpr const char* kName = "latent_heads";
  static constexpr int kMostPlain = 128;
  enum Input : uint8_t { kQueries, kKeys };
  enum WeightSlot : uint8_t { kMatrices, kGain };

  int32_t heads = 0;
  int32_t rotated = 0;
  int32_t plain = 0;
  int32_t latent = 0;
  float epsilon = 1e-6F;

  constexpr int64_t head_size() const { return int64_t{rotated} + latent; }
  // Where a head's parts start in their arrays.
  constexpr int64_t rotated_at(int64_t token, int64_t head) const {
    return token * heads * (rotated + plain) + head * rotated;
  }
  constexpr int64_t plain_at(int64_t token, int64_t head) const {
    return rotated_at(token, heads) + head * plain;
  }
  constexpr int64_t output_at(int64_t token, int64_t head) const {
    return (token * (heads + 1) + head) * head_size();
  }

  void visit(auto&& field) {
    field("heads", heads);
    field("rotated", rotated);
    field("plain", plain);
    field("latent", latent);
    field("epsilon", epsilon);
  }
};

}  // namespace nybble
