// Prefill on wgmma. Blocks stay resident and walk through the tiles of queries. One warpgroup
// copies each tile's queries, keys and values into a ring. Two more take 64 queries each, and take
// turns on the tensor cores, so that one's softmax hides behind the other's products.

#include "backends/cuda/attention/query_tile.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/hopper.cuh"
#include "backends/cuda/matmul/tensor_cores.cuh"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int kRows = WarpgroupTiling::kRows;
constexpr int kStepPages = 2;
static_assert(kStepPages * kPage == kRows);
constexpr int kConsumerThreads = 2 * kThreads;
constexpr int kRowBytes = 128;
constexpr int kSlabColumns = kRowBytes / sizeof(Bf16);
constexpr int kSlabBytes = kRows * kRowBytes;
constexpr int kCopyRows = kThreads * kChunk / kSlabColumns;  // That the producer copies at once.

// A stage holds 128 queries, keys or values, as slabs of 64 columns in `swizzled_tile`'s order.
template <int kColumns>
struct Ring {
  static constexpr WarpgroupTiling kTiling{kColumns};

  uint32_t memory;
  uint32_t barriers;
  RingPosition position;

  NYBBLE_DEVICE static uint32_t offset(int row, int column) {
    const int piece = column % kSlabColumns / kChunk;
    return column / kSlabColumns * kSlabBytes + row * kRowBytes + (piece ^ row % 8) * 16;
  }
  NYBBLE_DEVICE uint32_t address(int stage) const { return memory + stage * kTiling.stage_bytes(); }
  NYBBLE_DEVICE uint32_t full(int stage) const { return barriers + 16 * stage; }
  NYBBLE_DEVICE uint32_t empty(int stage) const { return full(stage) + 8; }

  NYBBLE_DEVICE int take() {
    const int stage = position.stage;
    wait_for_phase(full(stage), position.parity);
    position.advance(kTiling.stages());
    return stage;
  }
  NYBBLE_DEVICE void release(int stage) const {
    __syncwarp();
    if (lane_index() == 0) arrive(empty(stage));
  }
};

template <class Visit>
NYBBLE_DEVICE void for_own_tiles(const Arguments& args, Visit visit) {
  const int tiles = slot_count(args, kRows) * args.op.kv_heads;
#pragma unroll 1
  for (int round = 0;; ++round) {
    const int index = tile_of_round(round, blockIdx.x, gridDim.x);
    if (index >= tiles) return;
    const QueryTile tile = find_tile(args, index, kRows);
    if (tile.sequence >= 0) visit(tile);
  }
}

// Each of its threads copies the same chunks of every stage.
template <int kColumns>
class Producer {
 public:
  NYBBLE_DEVICE Producer(const Arguments& args, const Ring<kColumns>& ring)
      : args_(args), ring_(ring) {}

  // In the consumers' order: the queries, and then the keys one step ahead of the values.
  NYBBLE_DEVICE void copy(const QueryTile& tile) {
    const uint32_t stage = claim();
#pragma unroll 1
    for (int row = 0; row < kRows; row += kCopyRows) {
      copy_row(stage + row * kRowBytes, tile.in_output(row + own_row()),
               row + own_row() < tile.queries.size());
    }
    publish(false);

    const Range visible = args_.visible(tile.positions());
    const Stretches pages = tile.pages(kStepPages);
#pragma unroll 1
    for (int page = pages.begin; page < pages.end + kStepPages; page += kStepPages) {
      if (page < pages.end) copy_pages(tile, visible, page, false);
      if (page > pages.begin) copy_pages(tile, visible, page - kStepPages, true);
    }
  }

  NYBBLE_DEVICE void finish() {
    commit_async_copies();
    wait_for_async_copies<0>();
    widen_pending();
  }

 private:
  NYBBLE_DEVICE static int own_row() { return threadIdx.x / (kThreads / kCopyRows); }
  NYBBLE_DEVICE static int own_column() { return threadIdx.x % (kThreads / kCopyRows) * kChunk; }
  NYBBLE_DEVICE uint32_t own_chunk(int stage) const {
    return ring_.address(stage) + ring_.offset(own_row(), own_column());
  }

  // Gives this thread's first chunk of the next stage, once that is free.
  NYBBLE_DEVICE uint32_t claim() const {
    wait_for_phase(ring_.empty(ring_.position.stage), ring_.position.parity ^ 1);
    return own_chunk(ring_.position.stage);
  }

  // Codes are widened one stage late, so that the wait for them overlaps the next copies.
  NYBBLE_DEVICE void publish(bool holds_codes) {
    if (!holds_codes) arrive_after_async_copies(ring_.full(ring_.position.stage));
    if (args_.op.fp8_cache) {
      commit_async_copies();
      wait_for_async_copies<1>();
      widen_pending();
      pending_ = holds_codes ? ring_.position.stage : -1;
    }
    ring_.position.advance(ring_.kTiling.stages());
  }

  NYBBLE_DEVICE void widen_pending() const {
    if (pending_ < 0) return;
#pragma unroll 4
    for (int row = 0; row < kRows * kColumns / kSlabColumns; row += kCopyRows) {
      widen_chunk(__cvta_shared_to_generic(own_chunk(pending_) + row * kRowBytes));
    }
    arrive(ring_.full(pending_));
  }

  template <class Element>
  NYBBLE_DEVICE void copy_row(uint32_t chunk, const Element* source, bool present) const {
#pragma unroll
    for (int slab = 0; slab < kColumns / kSlabColumns; ++slab) {
      const int column = slab * kSlabColumns + own_column();
      (sizeof(Element) == 1 ? copy_async_8 : copy_async_16)(
          chunk + slab * kSlabBytes, source + column, present & (column < args_.op.head_size));
    }
  }

  template <class Element>
  NYBBLE_DEVICE void copy_page(uint32_t chunk, const Element* page, Range present) const {
#pragma unroll
    for (int row = 0; row < kPage; row += kCopyRows) {
      copy_row(chunk + row * kRowBytes, page + (row + own_row()) * args_.op.head_size,
               present.contains(row + own_row()));
    }
  }

  NYBBLE_DEVICE void copy_pages(const QueryTile& tile, Range visible, int first_page, bool values) {
    const int first_id = args_.page_id(tile.sequence, first_page);
    const int second_id =
        args_.page_id(tile.sequence, min(first_page + 1, page_of(visible.end - 1)));
    const uint32_t stage = claim();
#pragma unroll 1
    for (int i = 0; i < kStepPages; ++i) {
      const uint8_t* page = args_.cached(i == 0 ? first_id : second_id, tile.kv_head, values);
      const uint32_t chunk = stage + i * kPage * kRowBytes;
      const Range present = within_page(visible, first_page + i);
      if (args_.op.fp8_cache) {
        copy_page(chunk, page, present);
      } else {
        copy_page(chunk, reinterpret_cast<const Bf16*>(page), present);
      }
    }
    publish(args_.op.fp8_cache);
  }

  const Arguments& args_;
  Ring<kColumns> ring_;
  int pending_ = -1;  // The stage whose codes are still to be widened.
};

// Starts c [64, 8 kOctets] = a [64, 16] b, plus c if `kAdd`. The rows of `b` in shared memory are
// its columns, unless `kByRows`.
template <bool kAdd, bool kByRows, int kOctets>
NYBBLE_DEVICE void start_product(float (&sums)[kOctets][4], const uint32_t (&a)[4], uint64_t b) {
  auto& c = reinterpret_cast<float (&)[4 * kOctets]>(sums);
  if constexpr (kOctets == 8) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NYBBLE_SUMS_64
                 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
                 : NYBBLE_16("+f", 0), NYBBLE_16("+f", 16)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+kAdd), "n"(+kByRows));
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" NYBBLE_SUMS_128
                 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;"
                 : NYBBLE_16("+f", 0), NYBBLE_16("+f", 16), NYBBLE_16("+f", 32), NYBBLE_16("+f", 48)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+kAdd), "n"(+kByRows));
  }
}

// Keeps the compiler from moving the uses of these sums across a fence or a wait.
template <int kOctets>
NYBBLE_DEVICE void pin(float (&sums)[kOctets][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Each consumer waits at a named barrier of its own, 1 or 2.
NYBBLE_DEVICE void wait_for_turn(int consumer) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(kConsumerThreads) : "memory");
}
NYBBLE_DEVICE void pass_turn(int consumer) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - consumer), "n"(kConsumerThreads) : "memory");
}

// `warp` counts through both consumers.
template <int kColumns>
NYBBLE_DEVICE void consume(const Arguments& args, const QueryTile& tile, int warp,
                           Ring<kColumns>& ring, Tile<kColumns> scratch) {
  using Softmax = WarpSoftmax<kColumns, 1, kRows>;
  const int first_index = warp * kMmaRows;
  Softmax softmax;
  softmax.start_with_sinks(args.sinks, [&](int row) { return tile.head(first_index + row); });
  const Range seen_by_all = tile.seen_by_all();
  const Stretches pages = tile.pages(kStepPages);

  uint32_t queries[kColumns / 16][4];
  const int query_stage = ring.take();
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    load_matrices(queries[step],
                  ring.address(query_stage) + ring.offset(first_index + lane_index() % 16,
                                                          16 * step + lane_index() / 16 * 8));
  }
  ring.release(query_stage);

  typename Softmax::Scores scores = {};
  typename Softmax::Weights weights;
  const auto start_scores = [&](int stage) {
    const uint64_t keys = swizzled_tile(ring.address(stage));
    pin(scores[0]);
    wgmma_fence();
    start_product<false, false>(scores[0], queries[0], keys);
#pragma unroll
    for (int step = 1; step < kColumns / 16; ++step) {
      start_product<true, false>(scores[0], queries[step],
                                 advance_tile(keys, ring.offset(0, 16 * step)));
    }
    wgmma_commit();
  };
  const auto start_sums = [&](int stage) {
    // By rows, the descriptor also needs the distance between slabs.
    const uint64_t values = swizzled_tile(ring.address(stage)) | uint64_t{kSlabBytes / 16} << 16;
    pin(softmax.sums[0]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      start_product<true, true>(softmax.sums[0], weights.at[0][step],
                                advance_tile(values, 16 * step * kRowBytes));
    }
    wgmma_commit();
  };
  const auto exponentiate = [&](int page, int stage) {
    pin(scores[0]);
    ring.release(stage);
    const int first = page * kPage;
    return softmax.exponentiate(scores, args.bits_per_score(),
                                first < seen_by_all.begin || first + kRows > seen_by_all.end,
                                [&](int row) {
                                  const Range seen = tile.seen_by(first_index + row);
                                  return Range{seen.begin - first, seen.end - first};
                                });
  };

  int key_stage = ring.take();
  fence_async_proxy();
  start_scores(key_stage);
  wgmma_wait<0>();
  exponentiate(pages.begin, key_stage);
  weights = softmax.pack(scores);
  if (pages.begin + kStepPages < pages.end) key_stage = ring.take();
#pragma unroll 1
  for (int page = pages.begin + kStepPages; page < pages.end; page += kStepPages) {
    const int value_stage = ring.take();
    fence_async_proxy();
    wait_for_turn(warp / kWarps);
    start_scores(key_stage);
    start_sums(value_stage);
    pass_turn(warp / kWarps);
    wgmma_wait<1>();
    const auto shrinks = exponentiate(page, key_stage);
    pin(scores[0]);
    // Without a branch here, the assembler hoists the wait above the exponentials.
    if (page + kStepPages < pages.end) key_stage = ring.take();
    wgmma_wait<0>();
    pin(softmax.sums[0]);
    pin(scores[0]);
    ring.release(value_stage);
    softmax.shrink_sums(shrinks);
    weights = softmax.pack(scores);
  }
  const int value_stage = ring.take();
  fence_async_proxy();
  start_sums(value_stage);
  wgmma_wait<0>();
  pin(softmax.sums[0]);
  ring.release(value_stage);
  write_result(tile, first_index, softmax, scratch.from_row(first_index));
  __syncwarp();
}

template <int kColumns>
__global__ __launch_bounds__(kThreads + kConsumerThreads,
                             1) void warpgroup_kernel(const __grid_constant__ Arguments args) {
  constexpr WarpgroupTiling kTiling{kColumns};
  extern __shared__ __align__(16) Bf16 shared[];
  __shared__ uint64_t barriers[kTiling.stages()][2];
  const Tile<kColumns> scratch{shared};
  Ring<kColumns> ring{
      .memory = held(round_up(scratch.address(kRows, 0), WarpgroupTiling::kAlignment)),
      .barriers = held(shared_address(barriers))};
  const int warp = held(warp_index());

  let_next_kernel_start();
  if (threadIdx.x < kTiling.stages()) {
    init_barrier(ring.full(threadIdx.x), kThreads);
    init_barrier(ring.empty(threadIdx.x), kConsumerThreads / kWarpThreads);
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kWarps) {
    release_registers<40>();
    Producer<kColumns> producer(args, ring);
    for_own_tiles(args, [&](const QueryTile& tile) { producer.copy(tile); });
    producer.finish();
  } else {
    claim_registers<232>();
    const int consumer = warp / kWarps - 1;
    if (consumer == 1) pass_turn(consumer);
    for_own_tiles(
        args, [&](const QueryTile& tile) { consume(args, tile, warp - kWarps, ring, scratch); });
    if (consumer == 0) wait_for_turn(consumer);  // Leaves no arrival behind.
  }
}

void launch_warpgroups(const Plan& plan, const LaunchArgs& launch_args) {
  const Arguments args(plan, launch_args);
  launch_append(args, launch_args.stream);
  if (args.sequences == 0) return;
  const WarpgroupTiling tiling = WarpgroupTiling::for_head(args.op.head_size);
  launch(tiling.columns == 64 ? warpgroup_kernel<64> : warpgroup_kernel<128>,
         {.grid = args.resident_blocks,
          .threads = kThreads + kConsumerThreads,
          .shared_bytes = tiling.shared_bytes()},
         launch_args.stream, args);
}

}  // namespace
}  // namespace attention

std::vector<NamedLaunch> warpgroup_launches() {
  return {{"cuda.attention.wgmma", attention::launch_warpgroups}};
}

}  // namespace nybble::cuda
