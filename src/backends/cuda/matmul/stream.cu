// Few tokens: the time goes into reading the weights, and into waiting for the first of them.
//
// The panels of all chosen matrices form one list. It is cut evenly among the thread blocks, and a
// block's share is cut evenly, by chunks, among its warps. Each warp streams its chunks through a
// ring of its own and multiplies them with activations that the block keeps in shared memory. The
// warp that starts a panel finishes it, adding the sums of the warps that continued it in their
// order. The ring is filled before the previous kernel has finished whenever routing allows.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/hopper.cuh"
#include "backends/cuda/matmul/kernels.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = kStreamWarps * kWarpThreads;

struct StreamArgs {
  ProductArgs operands;
  Router router;
  int tokens = 0;
  bool second = false;
  Divisor by_blocks, by_panels, by_chunks;
};

// A linear layer's tokens, of which this block takes a run. There is one group.
struct AllTokens {
  int first = 0;
  int count = 0;

  NYBBLE_DEVICE AllTokens(const StreamArgs& args, int /*warp*/, int /*lane*/) {
    let_next_kernel_start();
    first = blockIdx.y * args.operands.product.block_tokens;
    count = min(args.operands.product.block_tokens, args.tokens - first);
  }

  NYBBLE_DEVICE int groups() const { return 1; }
  NYBBLE_DEVICE int matrix(int /*group*/) const { return 0; }
  NYBBLE_DEVICE uint32_t choose_rows(int /*first_group*/, int /*last_group*/) const {
    return (1U << count) - 1;
  }
  NYBBLE_DEVICE int first_row() const { return first; }
  NYBBLE_DEVICE int staged_row(int /*group*/, int token) const { return min(token, count - 1); }
  NYBBLE_DEVICE int output_row(int /*group*/, int token) const {
    return token < count ? first + token : -1;
  }
  NYBBLE_DEVICE void finish() const {}
};

// Routed tokens. A group is an expert that some token chose, and lane p knows pair p. Every block
// routes for itself, which is quicker than being told.
struct RoutedTokens {
  const StreamArgs& args;
  int* chosen = nullptr;
  int warp = 0;
  int lane = 0;
  int expert = 0;
  int own_group = -1;
  int group_count = 0;
  uint32_t staged = 0;

  NYBBLE_DEVICE RoutedTokens(const StreamArgs& args, int warp, int lane)
      : args(args), warp(warp), lane(lane) {
    __shared__ int pair_experts[kStreamMaxPairs];
    const int top_k = args.router.top_k;
    // The second product may read the logits at once, since the first lets it start only now.
    if (!args.second) wait_for_previous_kernel();
    if (args.operands.product.knob == 0) let_next_kernel_start();
    chosen = pair_experts + warp * top_k;
    if (warp < args.tokens) choose_experts<kStreamMaxExperts>(args.router, warp, lane, chosen);
    __syncthreads();

    const bool used = lane < args.tokens * top_k;
    expert = used ? pair_experts[lane] : -1;
    const int leader = args.tokens == 1 ? lane : __ffs(__match_any_sync(kAllLanes, expert)) - 1;
    const uint32_t leaders = __ballot_sync(kAllLanes, used && leader == lane);
    own_group = used ? __popc(leaders & ((1U << leader) - 1)) : -1;
    group_count = __popc(leaders);
  }

  NYBBLE_DEVICE int groups() const { return group_count; }
  NYBBLE_DEVICE int matrix(int group) const {
    return __reduce_max_sync(kAllLanes, own_group == group ? expert : 0);
  }
  // The rows of x to stage, as a mask.
  NYBBLE_DEVICE uint32_t choose_rows(int first_group, int last_group) {
    staged = __ballot_sync(kAllLanes, own_group >= first_group && own_group <= last_group);
    return args.second ? staged : (1U << args.tokens) - 1;
  }
  NYBBLE_DEVICE int first_row() const { return 0; }
  NYBBLE_DEVICE int staged_row(int group, int token) const {
    if (!args.second) return min(token, args.tokens - 1);
    const int pair = output_row(group, token);
    return pair < 0 ? 0 : __popc(staged & ((1U << pair) - 1));
  }
  // The token's pair in this group, or -1.
  NYBBLE_DEVICE int output_row(int group, int token) const {
    const int top_k = args.router.top_k;
    const int rank =
        __ffs(__funnelshift_rc(__ballot_sync(kAllLanes, own_group == group), 0, token * top_k)) - 1;
    return rank >= 0 && rank < top_k ? token * top_k + rank : -1;
  }
  // Nobody needs the weights before the sum, so the second product's idle time pays for them.
  NYBBLE_DEVICE void finish() const {
    if (!args.second && blockIdx.x == 0 && warp < args.tokens) {
      weigh_experts(args.router, warp, lane, chosen);
    }
  }
};

// A warp's chunks, as a place in the list of panels and the number that are left.
struct Cursor {
  int group = 0;
  int panel = 0;
  int chunk = 0;
  int left = 0;

  NYBBLE_DEVICE int left_in_panel(const PackedShape& shape) const {
    return min(left, shape.chunks - chunk);
  }
  NYBBLE_DEVICE void advance(int chunks, const PackedShape& shape) {
    left -= chunks;
    chunk += chunks;
    if (chunk < shape.chunks) return;
    chunk = 0;
    if (++panel < shape.panels) return;
    panel = 0;
    ++group;
  }
};

// Copies the rows of x in `mask`, counted from `first_row`, and pads them with zeros.
NYBBLE_DEVICE void stage_rows(const ProductArgs& args, int first_row, uint32_t mask, uint32_t to) {
  const int chunks = args.product.weights.chunks;
#pragma unroll 1
  for (; mask != 0; mask &= mask - 1, to += staged_row_bytes(chunks)) {
    const uint16_t* row = args.x + int64_t{first_row + __ffs(mask) - 1} * args.x_columns();
#pragma unroll 1
    for (int column = threadIdx.x * 8; column < chunks * kChunkColumns; column += kThreads * 8) {
      const bool inside = column < args.x_columns();
      copy_async_16(to + column * 2, row + (inside ? column : 0), inside);
    }
  }
  commit_async_copies();
}

// Two blocks must fit on a multiprocessor, for the next kernel to start beside this one.
template <class Decoder, class Tokens, int kTokenTiles>
__global__ __launch_bounds__(kThreads,
                             2) void stream_kernel(const __grid_constant__ StreamArgs args,
                                                   const Decoder decoder) {
  constexpr int kStageChunks = stream_stage_chunks(Decoder::Codes::kBits);
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ uint64_t barrier_memory[kStreamWarps][kStreamMaxStages];
  const ProductArgs& operands = args.operands;
  const PackedShape& shape = operands.product.weights;
  const int stages = operands.product.stages;
  const int warp = held(threadIdx.x / kWarpThreads);
  const int lane = threadIdx.x % kWarpThreads;

  const int stage_bytes = kStageChunks * decoder.chunk_bytes();
  auto* partial_sums = reinterpret_cast<float4(*)[kTokenTiles][kWarpThreads]>(shared);
  const uint32_t rings = shared_address(shared) + stream_partial_bytes(kTokenTiles * 8);
  const uint32_t ring = held(rings + warp * stages * stage_bytes);
  const uint32_t staged_x = rings + kStreamWarps * stages * stage_bytes;
  const uint32_t barriers = held(shared_address(barrier_memory[warp]));
  if (lane < stages) init_barrier(barriers + 8 * lane, 1);
  fence_async_proxy();
  __syncwarp();
  const uint64_t policy = cache_policy(gridDim.y == 1);

  Tokens tokens(args, warp, lane);
  const int all_panels = tokens.groups() * shape.panels;
  const int first_panel = share_start(all_panels, gridDim.x, args.by_blocks, blockIdx.x);
  const int end_panel = share_start(all_panels, gridDim.x, args.by_blocks, blockIdx.x + 1);
  const int block_chunks = (end_panel - first_panel) * shape.chunks;
  const auto warp_start = [&](int w) {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(block_chunks)} * w / kStreamWarps);
  };
  Cursor cursor;
  const int skipped = args.by_chunks.quotient(warp_start(warp));
  cursor.group = args.by_panels.quotient(first_panel + skipped);
  cursor.panel = first_panel + skipped - cursor.group * shape.panels;
  cursor.chunk = warp_start(warp) - skipped * shape.chunks;
  cursor.left = warp_start(warp + 1) - warp_start(warp);

  Cursor ahead = cursor;
  const auto refill = [&](int stage) {
    if (ahead.left == 0) {
      if (operands.product.knob == 1) let_next_kernel_start();
      return;
    }
    const int chunks = min(ahead.left_in_panel(shape), kStageChunks);
    const std::byte* panel = operands.panel(tokens.matrix(ahead.group), ahead.panel);
    if (elect_one()) {
      arrive_expecting(barriers + 8 * stage, chunks * decoder.chunk_bytes());
      copy_bulk(ring + stage * stage_bytes, panel + ahead.chunk * decoder.chunk_bytes(),
                chunks * decoder.chunk_bytes(), barriers + 8 * stage, policy);
    }
    ahead.advance(chunks, shape);
  };
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) refill(stage);
  if (operands.product.knob == 2) let_next_kernel_start();

  const uint32_t rows = tokens.choose_rows(args.by_panels.quotient(first_panel),
                                           args.by_panels.quotient(max(end_panel - 1, 0)));
  RowTerms terms;
  const auto load_terms = [&] {
    const int matrix = tokens.matrix(cursor.group);
    if (cursor.left > 0 && cursor.chunk == 0) terms.load(operands, matrix, cursor.panel, lane / 4);
  };
  load_terms();
  wait_for_previous_kernel();
  stage_rows(operands, tokens.first_row(), rows, staged_x);
  tokens.finish();
  wait_for_async_copies<0>();
  __syncthreads();

  RingPosition position;
  while (true) {
    const Cursor start = cursor;
    const int run = cursor.left_in_panel(shape);
    uint32_t x_address[kTokenTiles];
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const int row = tokens.staged_row(start.group, tile * 8 + lane % 8);
      x_address[tile] = staged_x + row * staged_row_bytes(shape.chunks) +
                        start.chunk * kChunkColumns * 2 + lane / 8 * 16;
    }

    // Two chains of sums hide the latency of a product.
    float sums[2][4] = {};
    const auto multiply = [&](const std::byte* chunk, int x_offset) {
      const auto loaded = decoder.load(chunk, lane);
#pragma unroll
      for (int step = 0; step < kChunkSteps; step += 2) {
        Fragment a[2];
        decoder.decode(loaded, step, a[0]);
        decoder.decode(loaded, step + 1, a[1]);
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          uint32_t b[4];
          load_matrices(b, x_address[tile] + x_offset + step * 32);
          mma_bf16(sums[tile], a[0], b[0], b[1]);
          mma_bf16(sums[kTokenTiles == 1 ? 1 : tile], a[1], b[2], b[3]);
        }
      }
    };
#pragma unroll 1
    for (int done = 0; done < run; done += kStageChunks) {
      wait_for_phase(barriers + 8 * position.stage, position.parity);
      const std::byte* stage = shared_pointer(ring + position.stage * stage_bytes);
      if (run - done >= kStageChunks) {
#pragma unroll
        for (int i = 0; i < kStageChunks; ++i) {
          multiply(stage + i * decoder.chunk_bytes(), i * kChunkColumns * 2);
        }
      } else {
#pragma unroll 1
        for (int i = 0; i < run - done; ++i) {
          multiply(stage + i * decoder.chunk_bytes(), i * kChunkColumns * 2);
        }
      }
#pragma unroll
      for (uint32_t& address : x_address) address += kStageChunks * kChunkColumns * 2;
      __syncwarp();
      refill(position.stage);
      position.advance(stages);
    }
    if (kTokenTiles == 1) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][i] += sums[1][i];
    }
    cursor.advance(run, shape);

    const bool owner = start.chunk == 0 && run > 0;
    if (!owner) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        partial_sums[warp][tile][lane] = {sums[tile][0], sums[tile][1], sums[tile][2],
                                          sums[tile][3]};
      }
    }
    if (cursor.left == 0) {
      // The warps that continued this panel are those that start before it ends.
      const int panel_end = warp_start(warp + 1) + shape.chunks - run;
      const int others = __popc(__ballot_sync(
          kAllLanes, owner && lane > warp && lane < kStreamWarps && warp_start(lane) < panel_end));
      __syncthreads();
#pragma unroll 4
      for (int other = warp + 1; other <= warp + others; ++other) {
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          const float4 more = partial_sums[other][tile][lane];
          sums[tile][0] += more.x;
          sums[tile][1] += more.y;
          sums[tile][2] += more.z;
          sums[tile][3] += more.w;
        }
      }
    }
    if (owner) {
      float values[kTokenTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) terms.apply(sums[tile], values[tile]);
      activate_tiles(operands.product, values);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int token = tile * 8 + lane % 4 * 2;
        const int out_rows[2] = {tokens.output_row(start.group, token),
                                 tokens.output_row(start.group, token + 1)};
        store_tile(operands, start.panel, lane / 4, out_rows, values[tile]);
      }
    }
    if (cursor.left == 0) break;
    load_terms();
  }
}

template <class Tokens, int kTokenTiles>
void launch_stream(StreamArgs args, Stream stream) {
  const Product& product = args.operands.product;
  args.by_blocks = Divisor(product.blocks);
  args.by_panels = Divisor(product.weights.panels);
  args.by_chunks = Divisor(product.weights.chunks);
  const LaunchShape shape{dim3(product.blocks, ceil_div(args.tokens, product.block_tokens)),
                          kThreads, product.shared_bytes};
  with_decoder(product.weights.encoding, [&]<class Decoder>(Decoder decoder) {
    launch(stream_kernel<Decoder, Tokens, kTokenTiles>, shape, stream, args, decoder);
  });
}

}  // namespace

void stream_linear(const ProductArgs& args, int tokens, Stream stream) {
  if (args.product.block_tokens <= 8) {
    launch_stream<AllTokens, 1>({.operands = args, .tokens = tokens}, stream);
  } else {
    launch_stream<AllTokens, 2>({.operands = args, .tokens = tokens}, stream);
  }
}

void stream_experts(const ProductArgs& args, int tokens, const Router& router, bool second,
                    Stream stream) {
  launch_stream<RoutedTokens, 1>({args, router, tokens, second}, stream);
}

}  // namespace nybble::cuda
