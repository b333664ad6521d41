// Few tokens: the time goes into reading the weights, and into waiting for the first of them.
//
// The panels of all chosen matrices form one list. It is cut evenly among the thread blocks, and a
// block's share is cut evenly, by chunks, among its warps. Each warp streams its chunks through a
// ring of its own and multiplies them with activations that the block keeps in shared memory. The
// warp that starts a panel finishes it, adding the sums of the warps that continued it in their
// order.
//
// A hundred instructions in each warp cost 0.2 us, so whatever can be done before the previous
// kernel has finished is done then: the schedule always, and filling the rings if routing allows.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/hopper.cuh"
#include "backends/cuda/matmul/kernels.cuh"

#ifndef STAMP
#define STAMP(i)
#endif
namespace nybble::cuda {
namespace {

constexpr int kThreads = kStreamWarps * kWarpThreads;

enum class Role : uint8_t { linear, first_product, second_product };

struct StreamArgs {
  ProductArgs operands;
  StreamSchedule schedule;
  Router router;
  int tokens = 0;
};

// A linear layer's tokens, of which this block takes a run. They are one group.
struct AllTokens {
  int first = 0;
  int count = 0;

  NYBBLE_DEVICE explicit AllTokens(const StreamArgs& args)
      : first(blockIdx.y * args.operands.product.block_tokens),
        count(min(args.operands.product.block_tokens, args.tokens - first)) {}

  NYBBLE_DEVICE int matrix(int /*group*/) const { return 0; }
  NYBBLE_DEVICE int staged_row(int /*group*/, int token) const { return min(token, count - 1); }
  NYBBLE_DEVICE int output_row(int /*group*/, int token) const {
    return token < count ? first + token : -1;
  }
};

// Routed tokens. A group is an expert that some token chose. Every block routes for itself, which
// is quicker than being told.
struct RoutedTokens {
  // By group and token.
  struct Tables {
    int8_t output_rows[kStreamMaxPairs][kStreamMaxRoutedTokens];
    int8_t staged_rows[kStreamMaxPairs][kStreamMaxRoutedTokens];
    int pair_experts[kStreamMaxPairs];
  };

  Tables& tables;
  int expert = 0;  // Lane p knows pair p.
  int own_group = -1;

  NYBBLE_DEVICE static Tables& shared_tables() {
    __shared__ Tables tables;
    return tables;
  }

  NYBBLE_DEVICE explicit RoutedTokens(const StreamArgs& /*args*/) : tables(shared_tables()) {
    if (threadIdx.x < kStreamMaxPairs * kStreamMaxRoutedTokens) {
      tables.output_rows[threadIdx.x / 8][threadIdx.x % 8] = -1;
      tables.staged_rows[threadIdx.x / 8][threadIdx.x % 8] = 0;
    }
  }

  // Once the pairs' experts are in the table. Returns the number of groups.
  NYBBLE_DEVICE int find_groups(const StreamArgs& args, int lane) {
    const bool used = lane < args.tokens * args.router.top_k;
    expert = used ? tables.pair_experts[lane] : -1;
    if (args.tokens == 1) {
      own_group = used ? lane : -1;
      return args.router.top_k;
    }
    const int leader = __ffs(__match_any_sync(kAllLanes, expert)) - 1;
    const uint32_t leaders = __ballot_sync(kAllLanes, used && leader == lane);
    own_group = used ? __popc(leaders & ((1U << leader) - 1)) : -1;
    return __popc(leaders);
  }

  NYBBLE_DEVICE int matrix(int group) const {
    return __reduce_max_sync(kAllLanes, own_group == group ? expert : 0);
  }
  NYBBLE_DEVICE int staged_row(int group, int token) const {
    return tables.staged_rows[group][token];
  }
  NYBBLE_DEVICE int output_row(int group, int token) const {
    return tables.output_rows[group][token];
  }
};

// Starts to copy the rows of x in `mask`, counted from `first_row`, padded with zeros.
NYBBLE_DEVICE void stage_rows(const ProductArgs& args, int first_row, uint32_t mask, uint32_t to) {
  const int chunks = args.product.weights.chunks;
  // The first warps, which route, are the last to get a share.
  const int first_column = (kThreads - 1 - threadIdx.x) * 8;
#pragma unroll 1
  for (int column = first_column; column < chunks * kChunkColumns; column += kThreads * 8) {
    const bool inside = column < args.x_columns();
    const uint16_t* from = args.x + int64_t{first_row} * args.x_columns() + (inside ? column : 0);
    uint32_t address = to + column * 2;
#pragma unroll 1
    for (uint32_t rows = mask; rows != 0; address += staged_row_bytes(chunks)) {
      copy_async_16(address, from + (__ffs(rows) - 1) * args.x_columns(), inside);
      rows &= rows - 1;
    }
  }
  commit_async_copies();
}

// A warp's ring, which runs ahead of the products from one panel into the next.
template <class Decoder, class Tokens>
struct WeightRing {
  static constexpr int kStageChunks = stream_stage_chunks(Decoder::Codes::kBits);

  const ProductArgs& operands;
  const Decoder& decoder;
  const Tokens& tokens;
  uint32_t memory;
  uint32_t barriers;
  uint64_t policy;
  StreamCursor next;  // Of the run after the one being fetched.
  const std::byte* from = nullptr;
  int run_bytes = 0;

  NYBBLE_DEVICE int stage_bytes() const { return kStageChunks * decoder.chunk_bytes(); }

  NYBBLE_DEVICE void fill(int stage) {
    if (run_bytes == 0) {
      if (next.left == 0) return;
      const PackedShape& shape = operands.product.weights;
      const int run = next.run(shape.chunks);
      from = operands.panel(tokens.matrix(next.group), next.panel) +
             next.chunk * decoder.chunk_bytes();
      run_bytes = run * decoder.chunk_bytes();
      next.finish_run(run, shape.panels);
    }
    const int bytes = min(run_bytes, stage_bytes());
    if (elect_one()) {
      arrive_expecting(barriers + 8 * stage, bytes);
      copy_bulk(memory + stage * stage_bytes(), from, bytes, barriers + 8 * stage, policy);
    }
    from += stage_bytes();
    run_bytes -= bytes;
  }
};

template <int kTokenTiles, class Decoder>
NYBBLE_DEVICE void multiply_chunk(const Decoder& decoder, const typename Decoder::Loaded& loaded,
                                  const uint32_t (&x)[kTokenTiles], int x_offset,
                                  float (&sums)[2][4]) {
#pragma unroll
  for (int step = 0; step < kChunkSteps; step += 2) {
    Fragment a[2];
    decoder.decode(loaded, step, a[0]);
    decoder.decode(loaded, step + 1, a[1]);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      uint32_t b[4];
      load_matrices(b, x[tile] + x_offset + step * 32);
      mma_bf16(sums[tile], a[0], b[0], b[1]);
      // A single tile has two chains of sums, to hide the latency of a product.
      mma_bf16(sums[kTokenTiles == 1 ? 1 : tile], a[1], b[2], b[3]);
    }
  }
}

// The registers leave room for a second block, so that the next kernel can start beside this one.
template <class Decoder, Role kRole, int kTokenTiles>
__global__ __launch_bounds__(kThreads,
                             2) void stream_kernel(const __grid_constant__ StreamArgs args,
                                                   const __grid_constant__ Decoder decoder) {
  using Tokens = std::conditional_t<kRole == Role::linear, AllTokens, RoutedTokens>;
  using Ring = WeightRing<Decoder, Tokens>;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ uint64_t barriers[kStreamWarps][kStreamMaxStages];
  const ProductArgs& operands = args.operands;
  const PackedShape& shape = operands.product.weights;
  const int stages = operands.product.stages;
  const int warp = held(threadIdx.x / kWarpThreads);
  const int lane = threadIdx.x % kWarpThreads;
  if (kRole != Role::first_product) let_next_kernel_start();

  auto* partial_sums = reinterpret_cast<float4(*)[kTokenTiles][kWarpThreads]>(shared);
  const uint32_t rings = shared_address(shared) + stream_partial_bytes(kTokenTiles * 8);
  const int ring_bytes = stages * Ring::kStageChunks * decoder.chunk_bytes();
  const uint32_t staged_x = rings + kStreamWarps * ring_bytes;
  Tokens tokens(args);
  Ring ring{operands,
            decoder,
            tokens,
            held(rings + warp * ring_bytes),
            held(shared_address(barriers[warp])),
            cache_policy(gridDim.y == 1)};
  if (lane < stages) init_barrier(ring.barriers + 8 * lane, 1);
  fence_async_proxy();
  __syncwarp();

  // Right for a linear layer and for one token; else a guess, which routing may overturn.
  const int pairs = kRole == Role::linear ? 1 : args.tokens * args.router.top_k;
  StreamShare share = args.schedule.share(pairs, blockIdx.x);
  StreamCursor cursor = args.schedule.start(share, warp);
  if constexpr (kRole != Role::linear) {
    if (kRole == Role::first_product) {
      // The second product reads the logits at once, so it must not start before they exist.
      wait_for_previous_kernel();
      STAMP(1)
      if (operands.product.knob == 0) let_next_kernel_start();
    }
    int* chosen = tokens.tables.pair_experts + warp * args.router.top_k;
    if (warp < args.tokens) choose_experts<kStreamMaxExperts>(args.router, warp, lane, chosen);
    if (kRole == Role::first_product) stage_rows(operands, 0, (1U << args.tokens) - 1, staged_x);
    if (kRole == Role::second_product && blockIdx.x == 0 && warp < args.tokens) {
      weigh_experts(args.router, warp, lane, chosen);
    }
    __syncthreads();
    STAMP(2)
    if (const int groups = tokens.find_groups(args, lane); groups != pairs) {
      share = args.schedule.share(groups, blockIdx.x);
      cursor = args.schedule.start(share, warp);
    }
  }
  ring.next = cursor;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) ring.fill(stage);
  STAMP(3)
  RowTerms terms;
  const auto load_terms = [&] {
    if (cursor.left == 0 || cursor.chunk != 0) return;
    terms.load(operands, tokens.matrix(cursor.group), cursor.panel, lane / 4);
  };
  load_terms();
  const int continuers = __popc(__ballot_sync(
      kAllLanes, lane > warp && lane < kStreamWarps && args.schedule.continues(share, warp, lane)));

  if constexpr (kRole == Role::linear) {
    wait_for_previous_kernel();
    STAMP(1)
    stage_rows(operands, tokens.first, (1U << tokens.count) - 1, staged_x);
  } else {
    const uint32_t own_pairs =
        __ballot_sync(kAllLanes, args.schedule.has_group(share, tokens.own_group));
    if (warp == 0 && tokens.own_group >= 0) {
      const int token = lane / args.router.top_k;
      tokens.tables.output_rows[tokens.own_group][token] = lane;
      tokens.tables.staged_rows[tokens.own_group][token] =
          kRole == Role::first_product ? token : __popc(own_pairs & ((1U << lane) - 1));
    }
    if (kRole == Role::second_product) {
      wait_for_previous_kernel();
      STAMP(1)
      stage_rows(operands, 0, own_pairs, staged_x);
    }
  }
  wait_for_async_copies<0>();
  __syncthreads();
  STAMP(4)

  RingPosition position;
  while (true) {
    const int run = cursor.run(shape.chunks);
    uint32_t x[kTokenTiles];
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const int row = tokens.staged_row(cursor.group, tile * 8 + lane % 8);
      x[tile] = staged_x + row * staged_row_bytes(shape.chunks) + cursor.chunk * kChunkColumns * 2 +
                lane / 8 * 16;
    }

    float sums[2][4] = {};
#pragma unroll 1
    for (int left = run; left > 0; left -= Ring::kStageChunks) {
      if (kRole == Role::first_product && cursor.left - run + left <= operands.product.knob)
        let_next_kernel_start();
      wait_for_phase(ring.barriers + 8 * position.stage, position.parity);
      const std::byte* stage = shared_pointer(ring.memory + position.stage * ring.stage_bytes());
#if PRELOAD
      typename Decoder::Loaded loaded[Ring::kStageChunks];
#pragma unroll
      for (int i = 0; i < Ring::kStageChunks; ++i) {
        loaded[i] = decoder.load(stage + i * decoder.chunk_bytes(), lane);
      }
      __syncwarp();
      ring.fill(position.stage);
#pragma unroll
      for (int i = 0; i < Ring::kStageChunks; ++i) {
        if (i > 0 && i >= left) break;
        multiply_chunk(decoder, loaded[i], x, i * kChunkColumns * 2, sums);
      }
#else
      auto loaded = decoder.load(stage, lane);
#pragma unroll
      for (int i = 0; i < Ring::kStageChunks; ++i) {
        if (i > 0 && i >= left) break;
        const auto current = loaded;
        if (i + 1 < Ring::kStageChunks) {
          loaded = decoder.load(stage + (i + 1) * decoder.chunk_bytes(), lane);
        }
        multiply_chunk(decoder, current, x, i * kChunkColumns * 2, sums);
      }
      __syncwarp();
      ring.fill(position.stage);
#endif
      position.advance(stages);
#pragma unroll
      for (uint32_t& address : x) address += Ring::kStageChunks * kChunkColumns * 2;
    }
    if (kTokenTiles == 1) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][i] += sums[1][i];
    }

    const bool owner = cursor.chunk == 0 && run > 0;
    const bool last = run == cursor.left;
    if (!owner) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        partial_sums[warp][tile][lane] = {sums[tile][0], sums[tile][1], sums[tile][2],
                                          sums[tile][3]};
      }
    }
    if (last) {
      STAMP(6)
      __syncthreads();
#pragma unroll 1
      for (int other = warp + 1; owner && other <= warp + continuers; ++other) {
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
      if (kRole != Role::second_product) activate_tiles(operands.product, values);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int token = tile * 8 + lane % 4 * 2;
        const int rows[2] = {tokens.output_row(cursor.group, token),
                             tokens.output_row(cursor.group, token + 1)};
        store_tile(operands, cursor.panel, lane / 4, rows, values[tile]);
      }
    }
    if (last) {
      STAMP(7) break;
    }
    cursor.finish_run(run, shape.panels);
    load_terms();
  }
}

template <Role kRole, int kTokenTiles>
void launch_stream(const ProductArgs& operands, int tokens, const Router& router, Stream stream) {
  const Product& product = operands.product;
  const StreamArgs args{
      operands,
      StreamSchedule(product.blocks, kStreamWarps, product.weights.panels, product.weights.chunks),
      router, tokens};
  const LaunchShape shape{dim3(product.blocks, ceil_div(tokens, product.block_tokens)), kThreads,
                          product.shared_bytes};
  with_decoder(product.weights.encoding, [&]<class Decoder>(Decoder decoder) {
    launch(stream_kernel<Decoder, kRole, kTokenTiles>, shape, stream, args, decoder);
  });
}

}  // namespace

void stream_linear(const ProductArgs& args, int tokens, Stream stream) {
  if (args.product.block_tokens <= 8) {
    launch_stream<Role::linear, 1>(args, tokens, {}, stream);
  } else {
    launch_stream<Role::linear, 2>(args, tokens, {}, stream);
  }
}

void stream_experts(const ProductArgs& first, const ProductArgs& second, int tokens,
                    const Router& router, Stream stream) {
  launch_stream<Role::first_product, 1>(first, tokens, router, stream);
  launch_stream<Role::second_product, 1>(second, tokens, router, stream);
}

}  // namespace nybble::cuda
