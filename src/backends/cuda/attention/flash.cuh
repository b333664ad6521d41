#pragma once

// What decode and prefill share: tiles in shared memory, the ring that streams pages through them,
// and a warp's running softmax on the tensor cores.

#include "backends/cuda/attention/arguments.cuh"
#include "backends/cuda/ops/rounding.cuh"

namespace nybble::cuda::attention {

// Turns the eight FP8 codes at the start of a chunk of shared memory into its eight bf16 values.
NYBBLE_DEVICE void widen_chunk(void* chunk) {
  // `bytes` moves two codes to the top of the halves. In bf16's fields they are 2^120 too small.
  const auto widen = [](uint32_t codes, uint32_t bytes) {
    const uint32_t pair = __byte_perm(codes, 0, bytes);
    uint32_t values = (pair & 0x80008000) | (pair >> 4 & 0x07F007F0);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(values) : "r"(0x7B807B80), "r"(0));
    return values;
  };
  const uint2 codes = *static_cast<const uint2*>(chunk);
  *static_cast<uint4*>(chunk) = {widen(codes.x, 0x1404), widen(codes.x, 0x3424),
                                 widen(codes.y, 0x1404), widen(codes.y, 0x3424)};
}

// Rows of one head each, in shared memory.
template <int kColumns>
struct Tile {
  static constexpr int kRowElements = Tiling{kColumns}.row_elements();
  static constexpr int kRowLanes = kColumns % 64 == 0 ? 8 : 4;  // Copy a row together.
  static constexpr int kRowsAtOnce = kThreads / kRowLanes;

  Bf16* first;

  NYBBLE_DEVICE Bf16* row(int index) const { return first + index * kRowElements; }
  NYBBLE_DEVICE Tile from_row(int index) const { return {row(index)}; }
  NYBBLE_DEVICE uint32_t address(int index, int column) const {
    return shared_address(first) + (index * kRowElements + column) * sizeof(Bf16);
  }

  // Starts to fill `kRows` rows, as a block, from rows `stride` elements apart. The rows outside
  // `present`, and the columns past the head, become zeros: NaN there would survive a weight of
  // zero.
  template <int kRows>
  NYBBLE_DEVICE void fill_async(const Bf16* source, uint32_t stride, Range present,
                                int head_size) const {
    if (kRows < kRowsAtOnce && own_row() >= kRows) return;
    const Bf16* own = opaque(source + (own_row() * stride + own_column()));
#pragma unroll
    for (uint32_t step = 0; step < kRows; step += kRowsAtOnce) {
      fill_row_async(step, own + step * stride, present.contains(own_row() + step), head_size);
    }
  }

  // This thread's part of the row `step` rows below its own. `source` is at its own column.
  NYBBLE_DEVICE void fill_row_async(int step, const Bf16* source, bool present,
                                    int head_size) const {
#pragma unroll
    for (int column = 0; column < kColumns; column += kRowLanes * kChunk) {
      copy_async_16(
          address(own_row(), own_column()) + (step * kRowElements + column) * sizeof(Bf16),
          source + column, present & (own_column() + column < head_size));
    }
  }

  NYBBLE_DEVICE static int own_row() { return threadIdx.x / kRowLanes; }
  NYBBLE_DEVICE static int own_column() { return threadIdx.x % kRowLanes * kChunk; }

  NYBBLE_DEVICE void fill_page_async(const AttentionOp& op, const uint8_t* page,
                                     uint32_t token_bytes, Range present) const {
    if (op.fp8_cache) return fill_codes_async(page, present, op.head_size);
    fill_async<kPage>(reinterpret_cast<const Bf16*>(page), token_bytes / sizeof(Bf16), present,
                      op.head_size);
  }

  // FP8 codes take the first half of their values' place.
  NYBBLE_DEVICE void fill_codes_async(const uint8_t* page, Range present, int head_size) const {
    for_own_chunks([&](int token, int column) {
      copy_async_8(address(token, column), page + token * head_size + column,
                   present.contains(token) && column < head_size);
    });
  }

  // Each thread widens the codes that it copied itself, so no barrier need come first.
  NYBBLE_DEVICE void widen_codes() const {
    for_own_chunks([&](int token, int column) { widen_chunk(row(token) + column); });
  }

 private:
  template <class Visit>
  NYBBLE_DEVICE static void for_own_chunks(Visit visit) {
    constexpr uint32_t kRowChunks = kColumns / kChunk;
#pragma unroll 2
    for (int step = 0; step < kPage * kRowChunks / kThreads; ++step) {
      const uint32_t chunk = step * kThreads + threadIdx.x;
      visit(chunk / kRowChunks, chunk % kRowChunks * kChunk);
    }
  }
};

// Streams the keys, then the values, of each page. The whole block calls each method.
// `source.look_up(page)` reads the page table, and `source.fill(tile, page, what that gave,
// values)` starts the copies of one stage. `source.args` tells whether those are FP8 codes.
template <int kColumns, int kStages, class Source>
class KeyRing {
 public:
  NYBBLE_DEVICE KeyRing(Tile<kColumns> stages, const Source& source, Pages pages)
      : stages_(stages), source_(source), ahead_(pages) {
    look_up();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) start(stage, stage % 2 == 1);
  }

  // To be called in turn. Each call refills the stage that the one before it gave.
  NYBBLE_DEVICE Tile<kColumns> keys() { return take(0); }
  NYBBLE_DEVICE Tile<kColumns> values() { return take(1); }

 private:
  // Runs ahead of the copies, so that they need not wait for the table.
  NYBBLE_DEVICE void look_up() {
    if (ahead_.begin < ahead_.end) page_id_ = source_.look_up(ahead_.begin);
  }

  NYBBLE_DEVICE void start(int stage, bool values) {
    if (ahead_.begin < ahead_.end) {
      source_.fill(stages_.from_row(stage * kPage), ahead_.begin, page_id_, values);
      if (values) {
        ahead_.begin += ahead_.step;
        look_up();
      }
    }
    commit_async_copies();
  }

  NYBBLE_DEVICE Tile<kColumns> take(int half) {
    const uint32_t stage = kStages == 2 ? half : taken_++ % kStages;
    wait_for_async_copies<kStages - 2>();
    if (source_.args.op.fp8_cache) stages_.from_row(stage * kPage).widen_codes();
    __syncthreads();
    start((stage + kStages - 1) % kStages, (half + kStages - 1) % 2 == 1);
    return stages_.from_row(stage * kPage);
  }

  Tile<kColumns> stages_;
  const Source& source_;
  Pages ahead_;  // Those that are not yet wholly on their way.
  int page_id_ = 0;
  uint32_t taken_ = 0;
};

// Stands for the largest of no scores. It is finite, so that subtracting it never gives NaN.
constexpr float kNoScore = -1e30F;
// The bits by which a score may exceed the one that its row's weights are measured against. With
// this slack, the sums seldom need to shrink.
constexpr float kSlackBits = 8;

// A warp's 16 kTiles query rows, which meet `kKeys` keys at a time. A lane has a part in two rows
// of each tile, and in two neighbouring columns of every eight (see mma_bf16). It sums the
// first `kColumns` columns of the values that it is given.
template <int kColumns, int kTiles, int kKeys>
struct WarpSoftmax {
  static constexpr int kLaneRows = 2 * kTiles;
  static constexpr int kRowLanes = 4;
  static constexpr int kLaneKeys = kKeys / kRowLanes;

  using Scores = float[kTiles][kKeys / 8][4];
  // What each row's earlier sums must be multiplied by, now that its largest score has risen.
  struct Shrinks {
    float at[kLaneRows];
  };
  // A page's weights, as the left operands of the product with its values.
  struct Weights {
    uint32_t at[kTiles][kKeys / 16][4];
  };

  float sums[kTiles][kColumns / 8][4] = {};
  float largest[kLaneRows];  // In bits, up to the slack: a weight is 2^(score - largest).
  float totals[kLaneRows];   // Of this lane's weights only.

  // If there are sinks, each row starts with that of head_of(row), as if that were a key with a
  // value of zero.
  template <class HeadOf>
  NYBBLE_DEVICE void start(const float* sinks, HeadOf head_of) {
#pragma unroll
    for (int lane_row = 0; lane_row < kLaneRows; ++lane_row) {
      largest[lane_row] = kNoScore;
      totals[lane_row] = 0;
      if (sinks == nullptr) continue;
      largest[lane_row] = fmaxf(sinks[head_of(row_of(lane_row))] * kBitsPerNat, kNoScore);
      totals[lane_row] = first_column() == 0 ? 1 : 0;
    }
  }

  NYBBLE_DEVICE void clear_sums() {
#pragma unroll
    for (int i = 0; i < kTiles * kColumns / 2; ++i) sums[i / 4 % kTiles][i / 4 / kTiles][i % 4] = 0;
  }

  NYBBLE_DEVICE static int row_of(int lane_row) { return 8 * lane_row + lane_index() / kRowLanes; }
  NYBBLE_DEVICE static int first_column() { return 2 * (lane_index() % kRowLanes); }
  NYBBLE_DEVICE static int key_of(int i) { return i / 2 * 8 + first_column() + i % 2; }

  NYBBLE_DEVICE static float& score(Scores& scores, int lane_row, int i) {
    return scores[lane_row / 2][i / 2][lane_row % 2 * 2 + i % 2];
  }
  NYBBLE_DEVICE float2 sum_pair(int lane_row, int octet) const {
    const float (&four)[4] = sums[lane_row / 2][octet];
    return {four[lane_row % 2 * 2], four[lane_row % 2 * 2 + 1]};
  }
  NYBBLE_DEVICE float total(int lane_row) const {
    return reduce_lanes(totals[lane_row], kRowLanes, Sum{});
  }

  // A row sees only the keys in seen_by(row). The scores are those from `first_key` on.
  template <class SeenBy>
  NYBBLE_DEVICE static void hide_unseen(Scores& scores, int first_key, SeenBy seen_by) {
    // A bit for each of this lane's keys that comes before `key`.
    const auto before = [&](int key) {
      const int distance = max(key - first_key - first_column(), 0);
      return __funnelshift_lc(kAllLanes, 0, distance / 8 * 2 + min(distance % 8, 2));
    };
#pragma unroll
    for (int lane_row = 0; lane_row < kLaneRows; ++lane_row) {
      const Range seen = seen_by(row_of(lane_row));
      const uint32_t bits = before(seen.end) & ~before(seen.begin);
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        if ((bits & 1U << i) == 0) score(scores, lane_row, i) = -INFINITY;
      }
    }
  }

  NYBBLE_DEVICE Weights weigh(Scores& scores, float bits_per_score) {
    shrink_sums(exponentiate(scores, bits_per_score));
    return pack(scores);
  }

  // For rows that all see the keys `seen`, counted from the first of the tile.
  template <int kDepth>
  NYBBLE_DEVICE Weights weigh(Tile<kDepth> queries, Tile<kDepth> keys, float bits_per_score,
                              Range seen) {
    Scores scores = {};
    multiply(scores, queries, keys);
    hide_unseen(scores, 0, [&](int) { return seen; });
    return weigh(scores, bits_per_score);
  }

  // Turns scores into weights, in place. It leaves `sums` alone, so a product may be adding to
  // them.
  NYBBLE_DEVICE Shrinks exponentiate(Scores& scores, float bits_per_score) {
    Shrinks shrinks;
#pragma unroll
    for (int lane_row = 0; lane_row < kLaneRows; ++lane_row) {
      float peaks[] = {score(scores, lane_row, 0), score(scores, lane_row, 1)};
#pragma unroll
      for (int i = 2; i < kLaneKeys; ++i) {
        peaks[i % 2] = fmaxf(peaks[i % 2], score(scores, lane_row, i));
      }
      const float peak =
          reduce_lanes(fmaxf(peaks[0], peaks[1]), kRowLanes, Largest{}) * bits_per_score;
      const float raised = peak > largest[lane_row] + kSlackBits ? peak : largest[lane_row];
      shrinks.at[lane_row] = fast_exp2(largest[lane_row] - raised);
      largest[lane_row] = raised;
      totals[lane_row] *= shrinks.at[lane_row];
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        float& x = score(scores, lane_row, i);
        x = fast_exp2(fmaf(x, bits_per_score, -raised));
        totals[lane_row] += x;
      }
    }
    return shrinks;
  }

  NYBBLE_DEVICE void shrink_sums(const Shrinks& shrinks) {
    bool needed = false;
#pragma unroll
    for (const float shrink : shrinks.at) needed |= shrink != 1;
    if (!__any_sync(kAllLanes, needed)) return;
#pragma unroll
    for (int lane_row = 0; lane_row < kLaneRows; ++lane_row) {
#pragma unroll
      for (float (&four)[4] : sums[lane_row / 2]) {
        four[lane_row % 2 * 2] *= shrinks.at[lane_row];
        four[lane_row % 2 * 2 + 1] *= shrinks.at[lane_row];
      }
    }
  }

  NYBBLE_DEVICE static Weights pack(const Scores& scores) {
    Weights weights;
#pragma unroll
    for (int lane_row = 0; lane_row < kLaneRows; ++lane_row) {
#pragma unroll
      for (int octet = 0; octet < kKeys / 8; ++octet) {
        const float (&four)[4] = scores[lane_row / 2][octet];
        weights.at[lane_row / 2][octet / 2][octet % 2 * 2 + lane_row % 2] =
            pack_bf16(four[lane_row % 2 * 2], four[lane_row % 2 * 2 + 1]);
      }
    }
    return weights;
  }

  template <int kDepth>
  NYBBLE_DEVICE void add(const Weights& weights, Tile<kDepth> values) {
    const int lane = lane_index();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t b[4];
        load_matrices_transposed(b, values.address(key + lane % 16, column + lane / 16 * 8));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma_bf16(sums[tile][column / 8], weights.at[tile][key / 16], b[0], b[1]);
          mma_bf16(sums[tile][column / 8 + 1], weights.at[tile][key / 16], b[2], b[3]);
        }
      }
    }
  }

  template <int kDepth>
  NYBBLE_DEVICE static void multiply(Scores& scores, Tile<kDepth> queries, Tile<kDepth> keys) {
    const int lane = lane_index();
#pragma unroll
    for (int column = 0; column < kDepth; column += 16) {
      uint32_t a[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        load_matrices(a[tile], queries.address(16 * tile + lane % 16, column + lane / 16 * 8));
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        load_matrices(b, keys.address(key + lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma_bf16(scores[tile][key / 8], a[tile], b[0], b[1]);
          mma_bf16(scores[tile][key / 8 + 1], a[tile], b[2], b[3]);
        }
      }
    }
  }
};

}  // namespace nybble::cuda::attention
