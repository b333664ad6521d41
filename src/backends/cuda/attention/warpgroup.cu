// Tiles of queries on wgmma. Blocks stay resident, and draw tiles until none is left.
//
// One warpgroup, the producer, does all that touches global memory. Each of the others consumes 64
// queries of a tile. They take turns on the tensor cores, so that one's softmax hides behind
// another's products. A turn multiplies one step's keys and the values of the step before, even
// where that belongs to the tile before. So two tiles are open at a time, each in a buffer that
// holds first its queries and then its results.

#include "backends/cuda/attention/query_tile.cuh"
#include "backends/cuda/attention/wgmma.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/hopper.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#pragma nv_diag_suppress 177  // For other cards the kernel is empty, and its helpers are unused.
#endif

namespace nybble::cuda::attention {
namespace {

constexpr int kSlabColumns = WarpgroupTiling::kSlabColumns;
constexpr int kRowBytes = kSlabColumns * sizeof(Bf16);
constexpr int kCopyRows = kThreads * kChunk / kSlabColumns;  // That the producer copies at once.
constexpr int kProducerBarrier = 1;
constexpr int kFirstTurnBarrier = 2;

// Within `rows` rows, held as slabs of 64 columns in `swizzled_tile`'s order.
NYBBLE_DEVICE constexpr uint32_t swizzled(int rows, int row, int column) {
  return (column / kSlabColumns * rows + row) * kRowBytes +
         (column % kSlabColumns / kChunk ^ row % 8) * 16;
}

template <WarpgroupTiling kTiling>
struct Shared {
  std::byte buffers[2][kTiling.buffer_bytes()];
  std::byte stages[kTiling.stages][kTiling.stage_bytes()];
  uint64_t full[kTiling.stages];
  uint64_t empty[kTiling.stages];
  uint64_t queries_ready[2];
  uint64_t results_ready[2];
  QueryTile open[2];  // Without queries if no tile is left.
  int ticket;
};

template <WarpgroupTiling kTiling>
NYBBLE_DEVICE Shared<kTiling>& shared() {
  static_assert(sizeof(Shared<kTiling>) <= kTiling.shared_bytes());
  extern __shared__ __align__(1024) std::byte memory[];
  return reinterpret_cast<Shared<kTiling>&>(memory);
}

NYBBLE_DEVICE void synchronize(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

NYBBLE_DEVICE void arrive_as_warp(const uint64_t& barrier) {
  __syncwarp();
  if (lane_index() == 0) arrive(shared_address(&barrier));
}

// Each of its threads copies the same chunks of every buffer and stage.
template <WarpgroupTiling kTiling>
class Producer {
 public:
  NYBBLE_DEVICE explicit Producer(const TiledAttention& args) : args_(args) {}

  NYBBLE_DEVICE void run() {
    if (threadIdx.x == 0) memory().ticket = blockIdx.x;
    int last = INT_MAX;  // The count of tiles, once it is known.
#pragma unroll 1
    for (int count = 0; count - 2 < last; ++count) {
      if (count >= 2) write_results(count - 2);
      if (count > last) continue;
      if (open_tile(count % 2)) {
        copy_keys_and_values(memory().open[count % 2]);
      } else {
        last = count;
        wait_for_async_copies<0>();
        widen_pending();
      }
    }
  }

 private:
  NYBBLE_DEVICE static Shared<kTiling>& memory() { return shared<kTiling>(); }
  NYBBLE_DEVICE static int own_row() { return threadIdx.x / (kThreads / kCopyRows); }
  NYBBLE_DEVICE static int own_column() { return threadIdx.x % (kThreads / kCopyRows) * kChunk; }
  NYBBLE_DEVICE static uint32_t own_chunk(const std::byte* array) {
    return shared_address(array) + swizzled(0, own_row(), own_column());
  }

  // Each tile is followed by one draw, so the last draw of all sets the counter back to zero.
  NYBBLE_DEVICE int draw() const {
    return threadIdx.x == 0 ? gridDim.x + atomicInc(args_.tickets, args_.tiles() - 1) : 0;
  }

  // Starts to copy the queries of the next tile, or tells the consumers that none is left.
  NYBBLE_DEVICE bool open_tile(int buffer) {
    synchronize(kProducerBarrier, kThreads);
    if (warp_index() == 0) {
      QueryTile tile;
#pragma unroll 1
      for (int ticket = memory().ticket; ticket < args_.tiles(); ticket = held(draw())) {
        tile = find_tile(args_, ticket);
        if (tile.queries.size() > 0) break;
      }
      memory().open[buffer] = tile;
      arrive_as_warp(memory().queries_ready[buffer]);
    }
    synchronize(kProducerBarrier, kThreads);
    const QueryTile& tile = memory().open[buffer];
#pragma unroll 1
    for (int row = 0; row < kTiling.rows(); row += kCopyRows) {
      const int query = row + own_row();
      copy_row<kTiling.rows()>(own_chunk(memory().buffers[buffer]) + row * kRowBytes,
                               args_.queries + args_.offset(tile, query, args_.query_columns),
                               query < tile.queries.size());
    }
    arrive_after_async_copies(shared_address(&memory().queries_ready[buffer]));
    commit_async_copies();
    return tile.queries.size() > 0;
  }

  NYBBLE_DEVICE void write_results(int count) const {
    wait_for_phase(shared_address(&memory().results_ready[count % 2]), count / 2 % 2);
    const QueryTile& tile = memory().open[count % 2];
#pragma unroll 1
    for (int query = own_row(); query < tile.queries.size(); query += kCopyRows) {
      const int64_t offset = args_.offset(tile, query, args_.op.heads * args_.op.head_size);
#pragma unroll 1
      for (int column = own_column(); column < args_.op.head_size; column += kSlabColumns) {
        write_chunk(args_, offset + column,
                    reinterpret_cast<const uint4&>(
                        memory().buffers[count % 2][swizzled(kTiling.rows(), query, column)]));
      }
    }
  }

  // The draw comes late, so that the block which will be free first gets the longest tile left.
  NYBBLE_DEVICE void copy_keys_and_values(const QueryTile& tile) {
    const Range seen = tile.seen_by_any;
    int ticket = 0;
#pragma unroll 1
    for (int key = tile.pages().begin * kPage; key < std::max(seen.end, 1); key += kTiling.keys) {
      if (key + kTiling.keys >= seen.end) ticket = draw();
      int numbers[kTiling.keys / kPage];
#pragma unroll
      for (int i = 0; i < kTiling.keys / kPage; ++i) {
        numbers[i] = args_.page_number(tile, page_of(key) + i);
      }
      const Range present{seen.begin - key - own_row(), seen.end - key - own_row()};
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const KeyArray& array = half == 0 ? args_.keys : args_.values;
        wait_for_phase(shared_address(&memory().empty[ring_.stage]), ring_.parity ^ 1);
        if (args_.op.fp8_cache) {
          copy_stage<uint8_t>(array, numbers, tile.kv_head, present);
          // Codes are widened one stage late, so that the wait for them overlaps these copies.
          commit_async_copies();
          wait_for_async_copies<1>();
          widen_pending();
          pending_ = ring_.stage;
        } else {
          copy_stage<Bf16>(array, numbers, tile.kv_head, present);
          arrive_after_async_copies(shared_address(&memory().full[ring_.stage]));
        }
        ring_.advance(kTiling.stages);
      }
    }
    if (threadIdx.x == 0) memory().ticket = ticket;
  }

  // `present` counts from this thread's first row.
  template <class Element, int kPages>
  NYBBLE_DEVICE void copy_stage(const KeyArray& array, const int (&numbers)[kPages], int kv_head,
                                Range present) const {
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      const uint8_t* source = array.page(numbers[page], kv_head) + own_row() * array.token_bytes;
#pragma unroll
      for (int row = page * kPage; row < (page + 1) * kPage; row += kCopyRows) {
        copy_row<kTiling.keys>(own_chunk(memory().stages[ring_.stage]) + row * kRowBytes,
                               reinterpret_cast<const Element*>(source), present.contains(row));
        source = opaque(source + kCopyRows * array.token_bytes);
      }
    }
  }

  // What is absent becomes zeros: NaN there would survive a weight of zero.
  template <int kRows, class Element>
  NYBBLE_DEVICE void copy_row(uint32_t chunk, const Element* source, bool present) const {
#pragma unroll
    for (int slab = 0; slab < kTiling.slabs(); ++slab) {
      const int column = slab * kSlabColumns + own_column();
      if (kTiling.columns % kSlabColumns != 0 && column >= kTiling.columns) break;
      (sizeof(Element) == 1 ? copy_async_8 : copy_async_16)(
          chunk + slab * kRows * kRowBytes, source + column,
          present & (column < args_.op.head_size));
    }
  }

  NYBBLE_DEVICE void widen_pending() const {
    if (pending_ < 0) return;
#pragma unroll 2
    for (int row = 0; row < kTiling.slabs() * kTiling.keys; row += kCopyRows) {
      widen_chunk(__cvta_shared_to_generic(own_chunk(memory().stages[pending_]) + row * kRowBytes));
    }
    arrive(shared_address(&memory().full[pending_]));
  }

  const TiledAttention& args_;
  RingPosition ring_;
  int pending_ = -1;  // The stage whose codes are still to be widened.
};

template <WarpgroupTiling kTiling>
class Consumer {
  using Softmax = WarpSoftmax<kTiling.columns, 1, kTiling.keys>;

 public:
  // `warp` counts through all consumers.
  NYBBLE_DEVICE Consumer(const TiledAttention& args, int warp) : args_(args), warp_(warp) {}

  NYBBLE_DEVICE void run() {
    if (!enter_tile()) return;
    if (index() == kTiling.consumers - 1) pass_turn();
    restart_softmax();
    int key_stage = take_stage();
    wait_for_turn();
    multiply_keys(key_stage);
    pass_turn();
    wgmma_wait<0>();
    exponentiate(key_stage);
    weights_ = softmax_.pack(scores_);

#pragma unroll 1
    while (true) {
      keys_.begin += kTiling.keys;
      const bool is_new_tile = keys_.size() <= 0;
      if (is_new_tile) {
        ++count_;
        if (!enter_tile()) break;
      }
      const int value_stage = take_stage();
      key_stage = take_stage();
      wait_for_turn();
      multiply_keys(key_stage);
      multiply_values(value_stage);
      pass_turn();
      typename Softmax::Shrinks finals;
      if (is_new_tile) {
        finals = final_scales();
        restart_softmax();
      }
      wgmma_wait<1>();
      const auto shrinks = exponentiate(key_stage);
      // A wait ahead of the branch would be hoisted above the exponentials by the assembler.
      if (is_new_tile) {
        wait_for_sums(value_stage);
        hand_over_results(finals);
        softmax_.clear_sums();
      } else {
        wait_for_sums(value_stage);
        softmax_.shrink_sums(shrinks);
      }
      weights_ = softmax_.pack(scores_);
    }

    const int value_stage = take_stage();
    wait_for_turn();
    multiply_values(value_stage);
    pass_turn();
    wait_for_sums(value_stage);
    hand_over_results(final_scales());
    if (index() == 0) wait_for_turn();  // Leaves no arrival behind.
  }

 private:
  NYBBLE_DEVICE static Shared<kTiling>& memory() { return shared<kTiling>(); }
  NYBBLE_DEVICE int index() const { return warp_ / kWarps; }
  NYBBLE_DEVICE int query(int row) const { return warp_ * kMmaRows + row; }
  NYBBLE_DEVICE const QueryTile& open() const { return memory().open[count_ % 2]; }

  NYBBLE_DEVICE void wait_for_turn() const {
    fence_async_proxy();
    synchronize(kFirstTurnBarrier + index(), 2 * kThreads);
  }
  NYBBLE_DEVICE void pass_turn() const {
    const int next = index() + 1 == kTiling.consumers ? 0 : index() + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstTurnBarrier + next), "n"(2 * kThreads)
                 : "memory");
  }

  NYBBLE_DEVICE bool enter_tile() {
    wait_for_phase(shared_address(&memory().queries_ready[count_ % 2]), count_ / 2 % 2);
    keys_ = {held(open().pages().begin * kPage), held(open().seen_by_any.end)};
    unmasked_ = {held(open().seen_by_all.begin), held(open().seen_by_all.end) - kTiling.keys + 1};
    return held(open().queries.size()) > 0;
  }

  NYBBLE_DEVICE int take_stage() {
    const int stage = ring_.stage;
    wait_for_phase(shared_address(&memory().full[stage]), ring_.parity);
    ring_.advance(kTiling.stages);
    return stage;
  }

  NYBBLE_DEVICE void restart_softmax() {
    softmax_.start(args_.sinks, [&](int row) { return args_.head(open(), query(row)); });
  }

  NYBBLE_DEVICE void multiply_keys(int stage) {
    const uint64_t queries = swizzled_tile(shared_address(memory().buffers[count_ % 2]) +
                                           index() * kWarps * kMmaRows * kRowBytes);
    const uint64_t keys = swizzled_tile(shared_address(memory().stages[stage]));
    pin(scores_[0]);
    wgmma_fence();
    start_scores<false>(scores_[0], queries, keys);
#pragma unroll
    for (int column = 16; column < kTiling.columns; column += 16) {
      start_scores<true>(scores_[0], advance_tile(queries, swizzled(kTiling.rows(), 0, column)),
                         advance_tile(keys, swizzled(kTiling.keys, 0, column)));
    }
    wgmma_commit();
  }

  NYBBLE_DEVICE void multiply_values(int stage) {
    constexpr int kWidth = std::min(kTiling.columns, 128);
    // Read by rows, a tile's descriptor also needs the distance between slabs.
    const uint64_t values = swizzled_tile(shared_address(memory().stages[stage])) |
                            uint64_t{kTiling.keys * kRowBytes / 16} << 16;
    pin(softmax_.sums[0]);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < kTiling.keys; key += 16) {
#pragma unroll
      for (int column = 0; column < kTiling.columns; column += kWidth) {
        start_sums<kWidth>(softmax_.sums[0][column / 8], weights_.at[0][key / 16],
                           advance_tile(values, swizzled(kTiling.keys, key, column)));
      }
    }
    wgmma_commit();
  }

  NYBBLE_DEVICE auto exponentiate(int key_stage) {
    pin(scores_[0]);
    arrive_as_warp(memory().empty[key_stage]);
    if (!unmasked_.contains(keys_.begin)) {
      softmax_.hide_unseen(scores_, keys_.begin,
                           [&](int row) { return args_.seen_by(open(), query(row)); });
    }
    const auto shrinks = softmax_.exponentiate(scores_, bits_per_score(args_.op));
    pin(scores_[0]);
    return shrinks;
  }

  NYBBLE_DEVICE void wait_for_sums(int value_stage) {
    wgmma_wait<0>();
    pin(softmax_.sums[0]);
    pin(scores_[0]);
    arrive_as_warp(memory().empty[value_stage]);
  }

  NYBBLE_DEVICE typename Softmax::Shrinks final_scales() const {
    return {final_scale(args_.op, softmax_.total(0)), final_scale(args_.op, softmax_.total(1))};
  }

  // Of the tile before the one that was last entered.
  NYBBLE_DEVICE void hand_over_results(const typename Softmax::Shrinks& scales) const {
    const int buffer = (count_ + 1) % 2;
    const uint32_t first =
        shared_address(memory().buffers[buffer]) +
        swizzled(0, query(lane_index() % kMmaRows), lane_index() / kMmaRows * kChunk);
#pragma unroll
    for (int column = 0; column < kTiling.columns; column += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 sum = softmax_.sum_pair(i % 2, column / 8 + i / 2);
        pairs[i] = pack_bf16(sum.x * scales.at[i % 2], sum.y * scales.at[i % 2]);
      }
      store_matrices(
          (first ^ swizzled(0, 0, column)) + column / kSlabColumns * kTiling.rows() * kRowBytes,
          pairs);
    }
    arrive_as_warp(memory().results_ready[buffer]);
  }

  const TiledAttention& args_;
  int warp_;
  uint32_t count_ = 0;  // Of the tiles before this one.
  Range keys_;          // Those of the tile from this step on.
  Range unmasked_;      // The steps that start here have keys that every query sees.
  RingPosition ring_;
  Softmax softmax_;
  typename Softmax::Scores scores_ = {};
  typename Softmax::Weights weights_;
};

// nvcc cannot launch a kernel whose template argument is a struct.
template <size_t kIndex>
constexpr WarpgroupTiling kTilingAt = kWarpgroupTilings[kIndex];

template <size_t kIndex>
__global__ __launch_bounds__(kTilingAt<kIndex>.threads(),
                             1) void warpgroup_kernel(const __grid_constant__ TiledAttention args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr WarpgroupTiling kTiling = kTilingAt<kIndex>;
  constexpr int kConsumerWarps = kTiling.consumers * kWarps;
  Shared<kTiling>& memory = shared<kTiling>();
  const int warp = held(warp_index());

  let_next_kernel_start();
  if (threadIdx.x < kTiling.stages) {
    init_barrier(shared_address(&memory.full[threadIdx.x]), kThreads);
    init_barrier(shared_address(&memory.empty[threadIdx.x]), kConsumerWarps);
  }
  if (threadIdx.x < 2) {
    init_barrier(shared_address(&memory.queries_ready[threadIdx.x]), kThreads + 1);
    init_barrier(shared_address(&memory.results_ready[threadIdx.x]), kConsumerWarps);
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kWarps) {
    release_registers<56>();
    Producer<kTiling>(args).run();
  } else {
    claim_registers<kTiling.consumers == 2 ? 224 : 152>();
    Consumer<kTiling>(args, warp - kWarps).run();
  }
#endif
}

template <size_t kIndex = 0>
void launch_fitting(const TiledAttention& args, Stream stream) {
  constexpr WarpgroupTiling kTiling = kWarpgroupTilings[kIndex];
  if constexpr (kIndex + 1 < kWarpgroupTilings.size()) {
    if (args.tile_columns != kTiling.columns || args.tile_rows != kTiling.rows()) {
      return launch_fitting<kIndex + 1>(args, stream);
    }
  }
  launch(warpgroup_kernel<kIndex>,
         {.grid = args.resident_blocks,
          .threads = kTiling.threads(),
          .shared_bytes = kTiling.shared_bytes()},
         stream, args);
}

}  // namespace

void launch_warpgroup_tiles(const TiledAttention& args, Stream stream) {
  launch_fitting(args, stream);
}

}  // namespace nybble::cuda::attention
