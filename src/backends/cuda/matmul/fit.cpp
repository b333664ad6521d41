#include "backends/cuda/matmul/fit.h"

#include <cmath>
#include <limits>

#include "backends/cuda/matmul/schedule.h"
#include "backends/cuda/targets.h"
#include "core/error.h"

namespace nybble::cuda {
namespace {

// The cost model, in microseconds, fitted to Hopper.
constexpr double kStreamLaunch = 2;
constexpr double kTiledLaunch = 3.5;
constexpr double kSorting = 2;  // Half of it, for each of the two products.
constexpr double kAddingSplits = 2;
constexpr double kProcessorBytesPer = 8e4;  // What one multiprocessor can take in.
constexpr double kCacheBytesPer = 6e6;
constexpr double kRingTurn = 0.8;  // What it takes to refill a whole ring.

constexpr double kNarrowing = 0.4;  // Of 4,096 staged activations.

constexpr int kLargestChunkBytes = Decoder<NativeCodes<Mma::e4m3>, SumScales>{}.chunk_bytes();
constexpr int kPrefetchBytes = 24 << 20;  // Within the L2 cache.
constexpr int kDriverBytes = 1024;        // Of shared memory, in each block.

double stream_chunk_microseconds(int tokens) { return tokens > 8 ? 0.024 : 0.0175; }
double tile_chunk_microseconds(int tokens) { return 0.3 + 0.0032 * tokens; }
double portable_chunk_microseconds(int tokens) { return 0.3 + 0.005 * tokens; }
double scaled_chunk_microseconds(int tokens) { return 0.35 + 0.001 * tokens; }
double tile_store_microseconds(int tokens) { return 0.4 + 0.008 * tokens; }

// One panel's chunk on the tensor cores, which on desktop cards are slower than the decoders.
double product_microseconds(int tokens, const Device& device) {
  return 2e6 * kPanelRows * kChunkSlots * round_up(tokens, 8) * device.processors /
         device.flops_per_second;
}

// Over bf16, by the data sheets.
double scaled_speed_up(const Product& product) {
  if (!product.block_scaled()) return 1;
  return product.x_blocks.format == Format::nvfp4 ? 4 : 2;
}

double encoding_microseconds(const Product& product, const Load& load, const Device& device) {
  const double rows = load.row_per_pair ? load.pairs() : load.tokens;
  return kStreamLaunch + 3e6 * rows * product.columns / device.bytes_per_second;
}

// The matrices that uniform routing is expected to touch.
double matrices(const Load& load) {
  const double chance = static_cast<double>(load.top_k) / load.experts;
  return load.routed() ? load.experts * (1 - std::pow(1 - chance, load.tokens)) : 1;
}

double read_microseconds(const Product& product, const Load& load, const Device& device) {
  const double bytes = matrices(load) * product.weights.panels * product.weights.panel_bytes;
  return bytes / device.bytes_per_second * 1e6;
}

int stream_stage_bytes(const Product& product) {
  return kStreamWarps * product.stage_chunks * product.weights.chunk_bytes;
}

// Few-token blocks take one of two amounts of shared memory, which together fill a multiprocessor,
// so that each finds the gap that an earlier one has left. Two of the large one do not fit.
struct Slots {
  explicit Slots(const Device& device)
      : room(static_cast<int>(device.shared_bytes_per_block) - kStreamBookBytes),
        large(room * 4 / 7 / 128 * 128),
        small(room - large - kStreamBookBytes - kDriverBytes) {}

  int room;
  int large;
  int small;
};

void add_stage_within(Product& product, int room) {
  if (product.shared_bytes + stream_stage_bytes(product) > room) return;
  ++product.stages;
  product.shared_bytes += stream_stage_bytes(product);
}

// Takes all of `slot` if the product fits in it, and leaves the registers for a neighbour.
bool take_slot(Product& product, int slot) {
  if (product.portable || product.block_tokens > 8 || product.shared_bytes > slot) return false;
  add_stage_within(product, slot);
  product.shared_bytes = slot;
  return true;
}

void take_processor(Product& product, const Slots& slots) {
  add_stage_within(product, slots.room);
  product.shared_bytes = std::max(product.shared_bytes, slots.room / 2);
}

// Sets the grid of a product whose tile and splits are chosen.
Fit lay_out_tiles(Product& product, const Load& load, const Device& device) {
  const PackedShape& weights = product.weights;
  const int rows = static_cast<int>(std::ceil(load.pairs() / matrices(load)));
  const int tokens =
      round_up(token_tile(0, 0, rows, product.block_tokens, 0).count, kTileTokenStep);
  const double items = matrices(load) * ceil_div(rows, product.block_tokens) *
                       ceil_div(weights.panels, kTilePanels) * product.splits;
  product.blocks = load.routed() ? device.processors
                                 : static_cast<int>(std::min<double>(items, device.processors));

  const double chunk_bytes =
      std::min(weights.panels, kTilePanels) * weights.chunk_bytes + tokens * kChunkInputBytes;
  const double chunk = std::max(
      {product.block_scaled() ? scaled_chunk_microseconds(tokens)
       : product.portable     ? portable_chunk_microseconds(tokens)
                              : tile_chunk_microseconds(tokens),
       1.05 * kTilePanels * product_microseconds(tokens, device) / scaled_speed_up(product),
       chunk_bytes / kProcessorBytesPer});
  const double item = product.split_chunks * chunk + tile_store_microseconds(tokens);
  const double split_bytes = 8.0 * product.splits * load.tokens * weights.panels * kPanelRows;
  const double waves = std::ceil(items / product.blocks);
  const double read = read_microseconds(product, load, device);
  const double stall = std::max(0.0, waves * item - read);
  return {.microseconds = kTiledLaunch + read + stall +
                          (product.splits > 1 ? kAddingSplits + split_bytes / kCacheBytesPer : 0),
          .waves = waves,
          .stall = stall};
}

// Sets the grid of a product whose stages' length is chosen.
Fit lay_out_stream(Product& product, const Load& load, const Device& device) {
  if (load.routed() && (load.tokens > kStreamMaxTokens || load.pairs() > kStreamMaxPairs ||
                        load.experts > kStreamMaxExperts)) {
    return {.refusal = text("takes at most {} tokens, {} choices in all and {} experts",
                            kStreamMaxTokens, kStreamMaxPairs, kStreamMaxExperts)};
  }
  const PackedShape& weights = product.weights;
  product.stages = 2;
  const int ring_bytes = product.stages * stream_stage_bytes(product);
  const int64_t row_bytes = staged_row_bytes(weights);
  const int64_t room = device.shared_bytes_per_block - kStreamBookBytes - ring_bytes;

  int rows = 0;  // Of activations, in shared memory.
  int token_blocks = 1;
  if (load.routed()) {
    // A block's share spans at most two experts, since there are no more of those than blocks.
    product.block_tokens = load.tokens;
    product.blocks = std::max(device.processors, std::min(load.pairs(), load.experts));
    rows = load.row_per_pair && load.top_k > 1 ? 2 * load.tokens : load.tokens;
  } else {
    const int64_t most = (room - stream_partial_bytes(kStreamMaxTokens)) / row_bytes;
    token_blocks = ceil_div(load.tokens, std::clamp<int64_t>(most, 1, kStreamMaxTokens));
    if (token_blocks > 65535) return {.refusal = "too many tokens for one grid"};
    rows = product.block_tokens = ceil_div(load.tokens, token_blocks);
    product.blocks = std::clamp(device.processors / token_blocks, 1, weights.panels);
    // Idle blocks keep the places that the next kernel would take two at a time.
    if (token_blocks == 1 && 2 * product.blocks > device.processors) {
      product.blocks = device.processors;
    }
  }
  const int64_t staged_bytes = rows * row_bytes;
  if (staged_bytes + stream_partial_bytes(product.block_tokens) > room) {
    return {.refusal = text("{} rows of {} activations do not fit in shared memory", rows,
                            product.columns)};
  }
  product.shared_bytes =
      static_cast<int>(staged_bytes) + stream_partial_bytes(product.block_tokens) + ring_bytes;

  const double waves = ceil_div(product.blocks * token_blocks, device.processors);
  const double chunks =
      std::ceil(matrices(load) * weights.panels / product.blocks) * weights.chunks;
  const double chunk =
      std::max({stream_chunk_microseconds(product.block_tokens),
                1.2 * product_microseconds(product.block_tokens, device),
                weights.chunk_bytes / std::min(kProcessorBytesPer, ring_bytes / kRingTurn)});
  const double staging = load.routed() ? 0 : 2 * staged_bytes / kProcessorBytesPer;
  const double narrowing = weights.mma == Mma::bf16 ? 0
                                                    : kNarrowing * load.tokens / token_blocks *
                                                          ceil_div(product.columns, 4096);
  return {kStreamLaunch + waves * (staging + narrowing) +
          std::max(read_microseconds(product, load, device), waves * chunks * chunk)};
}

Fit choose_tiles(Product& product, const Load& load, const Device& device) {
  const bool portable = product.portable;
  const PackedShape& weights = product.weights;
  const int64_t most_tiles = ceil_div(load.pairs(), kTileTokenStep) + load.experts;
  if (most_tiles * ceil_div(weights.panels, kTilePanels) > std::numeric_limits<int>::max() / 2) {
    return {.refusal = "too many tiles for one launch"};
  }
  product.split_chunks = weights.chunks;
  // Two stages must fit whatever the encoding, since a layer's two products share their tiles.
  const int alignment = portable ? 0 : kSwizzleBytes;
  int64_t room = device.shared_bytes_per_block - alignment -
                 (portable ? kPortableStaticBytes : kTiledStaticBytes);
  const int largest_chunk_bytes = load.routed() ? kLargestChunkBytes : weights.chunk_bytes;
  int most_tokens = portable ? kPortableMaxTokens : kTileMaxTokens;
  while (most_tokens > kTileTokenStep &&
         2 * tiled_stage_bytes(largest_chunk_bytes, most_tokens, 1) > room) {
    most_tokens -= kTileTokenStep;
  }

  Fit best{std::numeric_limits<double>::infinity()};
  if (load.routed()) {
    // Both products of a layer walk one list of tiles, which leaves room for skewed routing.
    const int mean = static_cast<int>(std::ceil(load.pairs() / matrices(load)));
    product.block_tokens =
        round_up(std::min({(portable ? 2 : 4) * mean, load.tokens, most_tokens}), kTileTokenStep);
    if (!portable && 2 * mean <= kLightMaxTokens) {
      product.block_tokens = std::min(product.block_tokens, kLightMaxTokens);
    }
    best = lay_out_tiles(product, load, device);
    best.microseconds += kSorting;
    product.light = !portable && product.block_tokens <= kLightMaxTokens &&
                    bits_per_code(weights.encoding.element) == 4;
    if (product.light) {
      product.blocks *= 2;
      room = (device.shared_bytes_per_block - kDriverBytes) / 2 - alignment - kLightStaticBytes;
    }
  } else {
    Product trial = product;
    for (int splits = 1; splits <= std::min(16, ceil_div(weights.chunks, 4)); ++splits) {
      trial.split_chunks = ceil_div(weights.chunks, splits);
      trial.splits = ceil_div(weights.chunks, trial.split_chunks);
      for (int tokens = kTileTokenStep; tokens <= most_tokens; tokens += kTileTokenStep) {
        trial.block_tokens = tokens;
        if (const Fit fit = lay_out_tiles(trial, load, device);
            fit.microseconds < best.microseconds) {
          best = fit;
          product = trial;
        }
      }
    }
  }
  // Memory would idle while the tokens are sorted, or while a smaller kernel ends.
  if (!load.row_per_pair && matrices(load) > 0.7 * load.experts) {
    product.prefetch_bytes =
        std::min(kPrefetchBytes / std::max(product.blocks, device.processors) / kTilePanels,
                 product.split_chunks * weights.chunk_bytes);
  }
  // The longest stages of which enough fit, since each costs a handshake.
  const int enough = portable ? 4 : 3;
  const auto bytes_of = [&](int chunks) {
    return tiled_stage_bytes(weights.chunk_bytes, product.block_tokens, chunks);
  };
  product.stage_chunks = product.split_chunks >= 12 ? 4 : 2;
  while (product.stage_chunks > 1 && enough * bytes_of(product.stage_chunks) > room)
    product.stage_chunks /= 2;
  const int stage_bytes = bytes_of(product.stage_chunks);
  product.stages = static_cast<int>(std::min<int64_t>(room / stage_bytes, kTiledMaxStages));
  if (product.stages < 2) return {.refusal = "two stages do not fit in shared memory"};
  product.shared_bytes = product.stages * stage_bytes + alignment;
  return best;
}

}  // namespace

Fit fit_stream(Product& product, const Load& load, const Device& device) {
  const PackedShape& weights = product.weights;
  product.portable = device.architecture < 90;
  product.stage_chunks = with_decoder(weights.encoding, weights.mma, []<class Decoder>(Decoder) {
    return stream_stage_chunks(Decoder::Codes::kBits);
  });
  Product trial = product;
  Fit best = lay_out_stream(product, load, device);
  // Shorter stages leave more of a small shared memory to the activations.
  while (device.architecture != 90 && (trial.stage_chunks /= 2) > 0) {
    const Fit fit = lay_out_stream(trial, load, device);
    if (fit.refusal.empty() && (!best.refusal.empty() || fit.microseconds < best.microseconds)) {
      best = fit;
      product = trial;
    }
  }
  return best;
}

// A kernel should start beside the one before it, but two of its own blocks must not share a
// multiprocessor while another idles, as happens when they start in the gaps that earlier kernels
// leave. So a grid takes the small slot only if it is small or follows one in the large slot.
bool size_rings(Product& product, bool follows_large, const Device& device) {
  const Slots slots(device);
  const bool few_blocks = 2 * product.blocks <= device.processors && product.block_tokens == 1;
  if ((follows_large || few_blocks) && take_slot(product, slots.small)) return false;
  if (take_slot(product, slots.large)) return product.blocks >= device.processors;
  take_processor(product, slots);
  return false;
}

Fit fit_tiled(Product& product, const Load& load, const Device& device) {
  if (device.architecture != 90) return {.refusal = "needs wgmma (sm_90)"};
  return choose_tiles(product, load, device);
}

Fit fit_portable(Product& product, const Load& load, const Device& device) {
  if (device.architecture == 90) return {.refusal = "is for cards without wgmma"};
  product.portable = true;
  return choose_tiles(product, load, device);
}

Fit fit_scaled(Product& product, const Load& load, const Device& device) {
  if (!has_block_scaled_mma(device.architecture)) return {.refusal = "needs sm_120 or sm_121"};
  Fit fit = fit_portable(product, load, device);
  if (product.block_scaled()) fit.microseconds += encoding_microseconds(product, load, device);
  return fit;
}

// The weights are read, written and read again, and so are the sums.
Fit fit_library(Product& product, const Load& load, const Device& device) {
  if (!has_tensor_memory(device.architecture)) return {.refusal = "needs sm_100 or its family"};
  product.portable = true;
  const double outputs = static_cast<double>(load.tokens) * product.weights.panels * kPanelRows;
  const double flops_per_second = 0.7 * device.flops_per_second * scaled_speed_up(product);
  return {3 * kTiledLaunch + encoding_microseconds(product, load, device) +
          4 * read_microseconds(product, load, device) + 6e6 * outputs / device.bytes_per_second +
          2e6 * outputs * product.columns / flops_per_second};
}

// Part of the last wave is won back, and each tile pays for announcing that it is finished.
double overlap_gain(const Fit& first) {
  return std::min(0.3 * first.microseconds / first.waves, kTiledLaunch + first.stall) -
         0.7 * first.waves;
}

}  // namespace nybble::cuda
