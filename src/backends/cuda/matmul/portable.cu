// The many-token kernel of portable.cuh, for weights that are decoded to the tensor cores' type.

#include "backends/cuda/matmul/portable.cuh"
#include "backends/cuda/matmul/tensor_cores.cuh"

namespace nybble::cuda {
namespace {

template <class WeightDecoder>
struct DecodedProducts {
  using Decoder = WeightDecoder;
  using Sum = SumOf<Decoder::kMma>;
  static constexpr int kInputPieces = kRowPieces;

  const Decoder& decoder;
  SumUnits<Decoder> units[kWarpPanels] = {};

  template <int kTiles>
  NYBBLE_DEVICE void multiply(const StagedChunk& chunk, int lane,
                              Slabs<Sum, kPortableSlabs>& sums) {
    // Unrolled, the widening of a whole chunk's FP8 codes would be done ahead, and would spill.
    constexpr bool kRolled = kWidensFp8 && Decoder::kMma == Mma::e4m3;
    typename Decoder::Loaded loaded[kWarpPanels];
#pragma unroll
    for (int panel = 0; panel < kWarpPanels; ++panel) {
      loaded[panel] = decoder.load(chunk.panels[panel], lane);
      enter<kTiles>(loaded[panel], panel, sums);
    }
#pragma unroll(kRolled ? 1 : kChunkSteps)
    for (int step = 0; step < kChunkSteps; ++step) {
      Fragment a[kWarpPanels];
#pragma unroll
      for (int panel = 0; panel < kWarpPanels; ++panel) {
        const std::byte* from = chunk.panels[panel];
        if constexpr (kRolled) {
          uint32_t words[Decoder::kStepWords];
          load_words<Decoder::kStepWords>(
              from + Decoder::word_offset(lane, step * Decoder::kStepWords), words);
          Decoder::Codes::expand(words, a[panel]);
          decoder.scales.apply(a[panel], loaded[panel].scales, step);
        } else {
          // Of each load, the compiler keeps only the 16 bytes that are used before the next.
          if (step > 0 && step * Decoder::kStepWords % 4 == 0)
            loaded[panel] = decoder.load(from, lane);
          decoder.decode(loaded[panel], step, a[panel]);
        }
      }
      const uint32_t x = chunk.x_step(lane, step);
#pragma unroll
      for (int slab = 0; 2 * slab < kTiles; ++slab) {
        uint32_t b[4];
        load_matrices(b, x + slab * kTileTokenStep * kChunkInputBytes);
#pragma unroll
        for (int i = 0; i < std::min(kTiles, 2) * kWarpPanels; ++i) {
          const int tile = i / kWarpPanels;
          mma<Decoder::kMma>(sums[slab][i], a[i % kWarpPanels], b[2 * tile], b[2 * tile + 1]);
        }
      }
    }
  }

  template <int kTiles>
  NYBBLE_DEVICE void enter(const typename Decoder::Loaded& chunk, int panel,
                           Slabs<Sum, kPortableSlabs>& sums) {
    const SumUnits<Decoder> before = units[panel];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      units[panel] = before;
      units[panel].enter(chunk, sums[tile / 2][tile % 2 * kWarpPanels + panel], 4);
    }
  }

  template <int kTiles>
  NYBBLE_DEVICE void finish(Slabs<Sum, kPortableSlabs>& sums) const {
#pragma unroll
    for (int i = 0; i < kTiles * kWarpPanels; ++i)
      units[i % kWarpPanels].leave(sums[i / 4][i % 4], 4);
  }
};

}  // namespace

void multiply_portable_tiles(const ProductArgs& args, const TileList& list, Stream stream) {
  if (args.product.block_scaled()) return multiply_scaled_tiles(args, list, stream);
  const PackedShape& weights = args.product.weights;
  with_decoder(weights.encoding, weights.mma, [&]<class Decoder>(Decoder decoder) {
    launch_portable<DecodedProducts<Decoder>>(args, list, decoder, stream);
  });
}

}  // namespace nybble::cuda
