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
#include "backends/cuda/matmul/staging.cuh"
#include "backends/cuda/matmul/tensor_cores.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = kStreamWarps * kWarpThreads;

enum class Role : uint8_t { linear, first_product, second_product };

struct StreamArgs {
  ProductArgs operands;
  StreamSchedule schedule;
  Router router;
  InputNorm norm;
  int tokens = 0;
};

// What a block knows of routed tokens. A group is an expert that some token chose. Every block
// routes for itself, which is quicker than being told.
struct Routes {
  int8_t pairs[kStreamMaxPairs][kStreamMaxTokens];  // By group and token, or -1.
  int pair_experts[kStreamMaxPairs];
  int group_experts[kStreamMaxPairs];
  float pair_shares[kStreamMaxPairs];
  uint32_t chosen_experts[kStreamMaxExperts / 32];  // One bit each.

  NYBBLE_DEVICE void clear() {
    static_assert(sizeof pairs == kThreads * sizeof(int));
    reinterpret_cast<int*>(pairs)[threadIdx.x] = -1;
    if (threadIdx.x < kStreamMaxExperts / 32) chosen_experts[threadIdx.x] = 0;
    __syncthreads();
  }

  // Called by the token's warp once it has written its pairs' experts. A lone token's pairs are its
  // groups, unless some experts are on other ranks.
  NYBBLE_DEVICE void add_token(const Router& router, bool lone, int token, int lane) {
    const int top_k = router.op.top_k;
    if (lane >= top_k) return;
    const int expert = pair_experts[token * top_k + lane];
    if (lone) {
      group_experts[lane] = expert;
      pairs[lane][0] = static_cast<int8_t>(lane);
    } else if (router.holds(expert)) {
      atomicOr(&chosen_experts[expert / 32], 1U << expert % 32);
    }
  }

  // Called by the whole block, unless the token is lone. Returns the number of groups.
  NYBBLE_DEVICE int form_groups(const Router& router, int tokens, int warp, int lane) {
    const int top_k = router.op.top_k;
    const uint32_t word = lane < kStreamMaxExperts / 32 ? chosen_experts[lane] : 0;
    if (warp < tokens && lane < top_k && router.holds(pair_experts[warp * top_k + lane])) {
      const int expert = pair_experts[warp * top_k + lane];
      int group = __popc(chosen_experts[expert / 32] & ((1U << expert % 32) - 1));
#pragma unroll
      for (int i = 0; i < kStreamMaxExperts / 32; ++i) {
        group += i < expert / 32 ? __popc(chosen_experts[i]) : 0;
      }
      group_experts[group] = expert - router.op.first_expert;
      pairs[group][warp] = static_cast<int8_t>(warp * top_k + lane);
    }
    __syncthreads();
    return __reduce_add_sync(kAllLanes, __popc(word));
  }
};

// These are in dynamic shared memory too, so that the plan alone says what a block takes.
struct Books {
  Routes routes;
  uint64_t barriers[kStreamWarps][kStreamMaxStages];
  float x_scales[2 * kStreamMaxTokens];
  uint8_t last_continuer[kStreamWarps];  // Of the panel that each warp leaves unfinished.
};
static_assert(sizeof(Books) <= kStreamBookBytes);

// A warp's ring, which runs ahead of the products from one panel into the next.
template <class Decoder>
struct WeightRing {
  static constexpr int kStageChunks = stream_stage_chunks(Decoder::Codes::kBits);

  const ProductArgs& operands;
  const Decoder& decoder;
  uint32_t memory;
  uint32_t barriers;
  uint64_t policy;
  StreamCursor next;  // Of the run after the one being fetched.
  const std::byte* from = nullptr;
  int run_bytes = 0;

  // Fewer than kStageChunks where shared memory is scarce.
  NYBBLE_DEVICE int stage_chunks() const { return operands.product.stage_chunks; }
  NYBBLE_DEVICE int stage_bytes() const { return stage_chunks() * decoder.chunk_bytes(); }
  NYBBLE_DEVICE bool bulk() const { return kHasBulkCopies && !operands.product.portable; }

  template <class MatrixOf>
  NYBBLE_DEVICE void fill(int stage, const MatrixOf& matrix_of) {
    if (run_bytes == 0) {
      if (next.left == 0) return;
      const PackedShape& shape = operands.product.weights;
      const int run = next.run(shape.chunks);
      from = operands.panel(matrix_of(next.group), next.panel) + next.chunk * decoder.chunk_bytes();
      run_bytes = run * decoder.chunk_bytes();
      next.finish_run(run, shape.panels);
    }
    const int bytes = min(run_bytes, stage_bytes());
    if (!bulk()) {
      copy_by_lanes<kStreamMostStageBytes>(memory + stage * stage_bytes(), from, bytes,
                                           lane_index());
      arrive_after_async_copies(barriers + 8 * stage);
    } else if (elect_one()) {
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
                                  SumOf<Decoder::kMma> (&sums)[2][4], SumUnits<Decoder>& units) {
  units.enter(loaded, &sums[0][0], 8);
#pragma unroll
  for (int step = 0; step < kChunkSteps; step += 2) {
    Fragment a[2];
    decoder.decode(loaded, step, a[0]);
    decoder.decode(loaded, step + 1, a[1]);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      uint32_t b[4];
      load_matrices(b, x[tile] + x_offset + step * 32);
      mma<Decoder::kMma>(sums[tile], a[0], b[0], b[1]);
      // A single tile has two chains of sums, to hide the latency of a product.
      mma<Decoder::kMma>(sums[kTokenTiles == 1 ? 1 : tile], a[1], b[2], b[3]);
    }
  }
}

// With one tile of tokens, the registers leave room for the next kernel to start beside this one.
template <class Decoder, Role kRole, int kTokenTiles>
__global__ __launch_bounds__(kThreads,
                             kTokenTiles == 1 && kHasBulkCopies
                                 ? 2
                                 : 1) void stream_kernel(const __grid_constant__ StreamArgs args,
                                                         const __grid_constant__ Decoder decoder) {
  using Ring = WeightRing<Decoder>;
  constexpr bool kRouted = kRole != Role::linear;
  constexpr int kChunkBytes = staged_chunk_bytes(Decoder::kMma);
  extern __shared__ __align__(128) std::byte block_memory[];
  Books& books = *reinterpret_cast<Books*>(block_memory);
  Routes& routes = books.routes;
  std::byte* shared = block_memory + kStreamBookBytes;
  const ProductArgs& operands = args.operands;
  const PackedShape& shape = operands.product.weights;
  const int stages = operands.product.stages;
  const int stage_chunks = operands.product.stage_chunks;
  const int top_k = args.router.op.top_k;
  const int warp = held(warp_index());
  const int lane = lane_index();
  if (kRole == Role::second_product) let_next_kernel_start();

  auto* partial_sums = reinterpret_cast<float4(*)[kTokenTiles][kWarpThreads]>(shared);
  constexpr int kRingsOffset = stream_partial_bytes(kTokenTiles * 8);
  const uint32_t rings = shared_address(shared) + kRingsOffset;
  const int ring_bytes = stages * stage_chunks * decoder.chunk_bytes();
  const StagedRows staged(rings + kStreamWarps * ring_bytes, shape);
  Ring ring{operands, decoder, held(rings + warp * ring_bytes),
            held(shared_address(books.barriers[warp])), cache_policy(gridDim.y == 1)};
  if (lane < stages) init_barrier(ring.barriers + 8 * lane, ring.bulk() ? 1 : kWarpThreads);
  fence_async_proxy();
  __syncwarp();

  // A linear layer's block takes a run of the tokens, which are one group.
  const int first_token = kRouted ? 0 : blockIdx.y * operands.product.block_tokens;
  const int tokens = min(operands.product.block_tokens, args.tokens - first_token);
  const auto matrix_of = [&](int group) { return kRouted ? routes.group_experts[group] : 0; };
  const auto output_row = [&](int group, int token) {
    return kRouted ? routes.pairs[group][token] : token < tokens ? first_token + token : -1;
  };
  const auto for_each_token = [&](const auto& visit) {
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) visit(token, first_token + token);
  };

  // For several routed tokens this is only a guess.
  StreamShare share = args.schedule.share(kRouted ? top_k : 1, blockIdx.x);
  StreamCursor cursor = args.schedule.start(share, warp);
  cursor = {held(cursor.group), held(cursor.panel), held(cursor.chunk), held(cursor.left)};
  // The second product starts to fill its rings about when the first has asked for its last
  // weights.
  const int chunks_at_handover = (stages + 1) * stage_chunks;
  const TokenRouter route(args.router, warp);
  int* chosen = routes.pair_experts + warp * top_k;
  if constexpr (kRouted) {
    const bool lone = tokens == 1 && !args.router.op.is_share;
    routes.clear();
    // While it waits, the first product routes whatever is there, which fetches the instructions.
#pragma unroll 1
    for (int rehearsals = kRole == Role::first_product ? 1 : 0; rehearsals >= 0; --rehearsals) {
      if (kRole == Role::first_product && rehearsals == 0) {
        // The second product reads the logits at once, so it must not start before they exist.
        wait_for_previous_kernel();
        if (tokens == 1 && cursor.left <= chunks_at_handover) let_next_kernel_start();
      }
      if (warp < tokens) route.choose<kStreamMaxExperts>(chosen);
    }
    if (warp < tokens) routes.add_token(args.router, lone, warp, lane);
    if (kRole == Role::first_product) staged.start_copying(operands, for_each_token);
    __syncthreads();
    if (!lone) {
      share = args.schedule.share(routes.form_groups(args.router, tokens, warp, lane), blockIdx.x);
      cursor = args.schedule.start(share, warp);
    }
  }
  // The shares weigh either the first product's sums or, in the next kernel, the second's.
  // Their loads go first, or they would queue behind the weights.
  const bool weighs = kRole == Role::first_product && args.router.op.weigh_inputs;
  if (warp < tokens && (weighs || (kRole == Role::second_product && blockIdx.x + 1 == gridDim.x))) {
    const float own = route.share(chosen);
    if (lane < top_k)
      (weighs ? routes.pair_shares : args.router.pair_shares)[warp * top_k + lane] = own;
  }
  const bool normalizes = kRole == Role::linear && args.norm.gain != nullptr;
  const Octet gains =
      normalizes ? staged.load_first_gains(args.norm, operands.product.columns) : Octet{};
  ring.next = cursor;
  // Loads are served in order, so a linear layer asks for little while earlier kernels need theirs.
  const int early_stages = kRole == Role::linear ? 1 : stages;
#pragma unroll 1
  for (int stage = 0; stage < early_stages; ++stage) ring.fill(stage, matrix_of);

  RowTerms terms;
  const auto load_terms = [&] {
    if (cursor.left == 0 || cursor.chunk != 0) return;
    terms.load(operands, matrix_of(cursor.group), cursor.panel, lane / 4);
  };
  load_terms();
  books.last_continuer[warp] =
      warp + __popc(__ballot_sync(kAllLanes, lane > warp && lane < kStreamWarps &&
                                                 args.schedule.continues(share, warp, lane)));

  // The second product stages its two groups' rows, by token. With one expert a token, they differ.
  const int first_group = args.schedule.group_of(share.first_panel);
  const int group_rows = kRole == Role::second_product && top_k > 1 ? tokens : 0;
  const auto place_of = [&](int group, int token) {
    return (group - first_group) * group_rows + token;
  };
  const auto for_each_row = [&](const auto& visit) {
    if (kRole != Role::second_product) return for_each_token(visit);
    if (share.first_panel == share.end_panel) return;
#pragma unroll 1
    for (int group = first_group; group <= args.schedule.group_of(share.end_panel - 1); ++group) {
      for_each_token([&](int token, int /*row*/) {
        if (const int row = output_row(group, token); row >= 0) visit(place_of(group, token), row);
      });
    }
  };
  // The partial sums are not in use yet.
  auto* partials = reinterpret_cast<StagedRows::Partials*>(shared);
  static_assert(2 * sizeof *partials <= kRingsOffset);
  const bool codes = Decoder::kMma == Mma::e4m3 && !kRouted && operands.product.x_type != Mma::bf16;
  if (kRole != Role::first_product) wait_for_previous_kernel();
  if (normalizes) {
    staged.normalize(operands, args.norm, tokens, gains, partials[0]);
  } else if (kRole != Role::first_product) {
    staged.start_copying(operands, for_each_row, codes);
  }
  if (kRole == Role::linear) {
    let_next_kernel_start();
#pragma unroll 1
    for (int stage = early_stages; stage < stages; ++stage) ring.fill(stage, matrix_of);
  }
  wait_for_async_copies<0>();
  if constexpr (Decoder::kMma != Mma::bf16) {
    if (!codes) staged.narrow<Decoder::kMma>(for_each_row, partials[1], books.x_scales);
    if (codes) books.x_scales[lane] = operands.product.x_step;
  }
  __syncthreads();

  RingPosition position;
  while (true) {
    const int run = cursor.run(shape.chunks);
    uint32_t x[kTokenTiles];
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      // The sums of a token that is absent come from whatever is there, and are dropped.
      const int place = place_of(cursor.group, min(tile * 8 + lane % 8, tokens - 1));
      x[tile] = staged.address(place) + cursor.chunk * kChunkBytes + lane / 8 * kPieceBytes;
    }

    SumOf<Decoder::kMma> sums[2][4] = {};
    SumUnits<Decoder> units;
#pragma unroll 1
    for (int left = run; left > 0; left -= stage_chunks) {
      if (kRole == Role::first_product && cursor.left - run + left <= chunks_at_handover) {
        let_next_kernel_start();
      }
      wait_for_phase(ring.barriers + 8 * position.stage, position.parity);
      const std::byte* stage = shared_pointer(ring.memory + position.stage * ring.stage_bytes());
      // Loading a chunk ahead hides its latency, where there are registers for it.
      constexpr bool kAhead = sizeof(typename Decoder::Loaded) * Ring::kStageChunks <= 96;
      const auto load = [&](int i) {
        return decoder.load(stage + i * decoder.chunk_bytes(), lane);
      };
      auto loaded = load(0);
#pragma unroll
      for (int i = 0; i < Ring::kStageChunks; ++i) {
        if (i > 0 && i >= min(left, stage_chunks)) break;
        const auto current = kAhead || i == 0 ? loaded : load(i);
        if (kAhead && i + 1 < Ring::kStageChunks) loaded = load(i + 1);
        multiply_chunk(decoder, current, x, i * kChunkBytes, sums, units);
      }
      __syncwarp();
      ring.fill(position.stage, matrix_of);
      position.advance(stages);
#pragma unroll
      for (uint32_t& address : x) address += stage_chunks * kChunkBytes;
    }
    units.leave(&sums[0][0], 8);
    float values[kTokenTiles][4];
#pragma unroll
    for (int i = 0; i < kTokenTiles * 4; ++i) {
      values[i / 4][i % 4] = kTokenTiles == 1 ? sums[0][i] + sums[1][i] : sums[i / 4][i % 4];
    }

    const bool owner = cursor.chunk == 0 && run > 0;
    const bool last = run == cursor.left;
    if (!owner) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const float* own = values[tile];
        partial_sums[warp][tile][lane] = {own[0], own[1], own[2], own[3]};
      }
    }
    if (last) {
      __syncthreads();
#pragma unroll 1
      for (int other = warp + 1; owner && other <= books.last_continuer[warp]; ++other) {
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          const float4 more = partial_sums[other][tile][lane];
          values[tile][0] += more.x;
          values[tile][1] += more.y;
          values[tile][2] += more.z;
          values[tile][3] += more.w;
        }
      }
    }
    if (owner) {
      int rows[kTokenTiles][2];
      const auto gain = [&](int token, int row) {
        const bool scaled = Decoder::kMma != Mma::bf16 && row >= 0;
        const float scale = scaled ? books.x_scales[place_of(cursor.group, token)] : 1;
        return weighs && row >= 0 ? scale * routes.pair_shares[row] : scale;
      };
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int token = tile * 8 + lane % 4 * 2;
        rows[tile][0] = output_row(cursor.group, token);
        rows[tile][1] = output_row(cursor.group, token + 1);
        terms.apply(values[tile], {gain(token, rows[tile][0]), gain(token + 1, rows[tile][1])});
      }
      if (kRole != Role::second_product) activate_tiles(operands.product, values);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        store_tile(operands, cursor.panel, lane / 4, rows[tile], values[tile]);
      }
    }
    if (last) break;
    cursor.finish_run(run, shape.panels);
    load_terms();
  }
}

template <Role kRole>
void launch_stream(const ProductArgs& operands, int tokens, const Router& router,
                   const InputNorm& norm, Stream stream) {
  const Product& product = operands.product;
  const StreamArgs args{
      operands,
      StreamSchedule(product.blocks, kStreamWarps, product.weights.panels, product.weights.chunks),
      router, norm, tokens};
  const LaunchShape shape{dim3(product.blocks, ceil_div(tokens, product.block_tokens)), kThreads,
                          kStreamBookBytes + product.shared_bytes};
  with_decoder(product.weights.encoding, product.weights.mma, [&]<class Decoder>(Decoder decoder) {
    launch(product.block_tokens <= 8 ? stream_kernel<Decoder, kRole, 1>
                                     : stream_kernel<Decoder, kRole, 2>,
           shape, stream, args, decoder);
  });
}

}  // namespace

void stream_linear(const ProductArgs& args, int tokens, const InputNorm& norm, Stream stream) {
  launch_stream<Role::linear>(args, tokens, {}, norm, stream);
}

void stream_first_product(const ProductArgs& args, int tokens, const Router& router,
                          Stream stream) {
  launch_stream<Role::first_product>(args, tokens, router, {}, stream);
}

void stream_second_product(const ProductArgs& args, int tokens, const Router& router,
                           Stream stream) {
  launch_stream<Role::second_product>(args, tokens, router, {}, stream);
}

}  // namespace nybble::cuda
