// The many-token kernel of portable.cuh on sm_120's block-scaled tensor cores. On Hopper the one
// instruction is done in software, so that everything around it can be tested there.

#include "backends/cuda/matmul/block_rows.cuh"
#include "backends/cuda/matmul/portable.cuh"

namespace nybble::cuda {
namespace {

#if __CUDA_ARCH__ == 900
template <class Pairing>
__device__ __noinline__ float emulate_sum(int index, ScaledOperands own) {
  const auto of = [&](int lane) {
    const auto take = [&](uint32_t word) { return __shfl_sync(kAllLanes, word, lane); };
    const Fragment& a = own.a.codes;
    return ScaledOperands{{{take(a[0]), take(a[1]), take(a[2]), take(a[3])}, take(own.a.scales)},
                          {take(own.b[0]), take(own.b[1])},
                          take(own.b_scales)};
  };
  return emulate_scaled_mma<Pairing>(lane_index() / 4 + index / 2 * 8,
                                     lane_index() % 4 * 2 + index % 2, of);
}
#endif

#define NYBBLE_SCALED_MMA(shape, types)                                                            \
  asm("mma.sync.aligned." shape ".row.col.kind::" types                                            \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                             \
      : "r"(of.a.codes[0]), "r"(of.a.codes[1]), "r"(of.a.codes[2]), "r"(of.a.codes[3]),            \
        "r"(of.b[0]), "r"(of.b[1]), "r"(of.a.scales), "r"(of.b_scales))

// A build without the instruction traps, and so fails the proof.
template <class Pairing>
NYBBLE_DEVICE void scaled_mma(float (&c)[4], const ScaledOperands& of) {
#if __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 == 12
  if constexpr (Pairing::kFormat == Format::nvfp4) {
    NYBBLE_SCALED_MMA("m16n8k64", "mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
  } else {
    NYBBLE_SCALED_MMA("m16n8k32", "mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0");
  }
#elif __CUDA_ARCH__ == 900
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] += emulate_sum<Pairing>(i, of);
#else
  __trap();
#endif
}

// A token's record for a chunk is its codes, and then a piece that starts with their scales.
template <class Pairing>
struct ScaledProducts {
  using Decoder = typename Pairing::Decoder;
  using Sum = float;
  static constexpr int kInputPieces = block_record_bytes(Pairing::kFormat) / kPieceBytes;

  const Decoder& decoder;

  template <int kTiles>
  NYBBLE_DEVICE void multiply(const StagedChunk& chunk, int lane,
                              Slabs<Sum, kPortableSlabs>& sums) const {
    ScaledFragment a[kWarpPanels][Pairing::kInstructions];
#pragma unroll
    for (int panel = 0; panel < kWarpPanels; ++panel) {
      Pairing::weights(chunk.panels[panel], lane, a[panel]);
    }
#pragma unroll
    for (int slab = 0; 2 * slab < kTiles; ++slab) {
      const uint32_t offset = slab * kTileTokenStep * kChunkInputBytes;
      uint32_t scales[2];
#pragma unroll
      for (int tile = 0; tile < std::min(kTiles, 2); ++tile) {
        const uint32_t at = chunk.x_piece(lane / 4, kInputPieces - 1) + tile * 8 * kChunkInputBytes;
        load_words<1>(shared_pointer(at + offset), &scales[tile]);
      }
#pragma unroll
      for (int step = 0; step < Pairing::kInstructions; ++step) {
        uint32_t b[4];
        load_matrices(b, chunk.x_step(lane, step) + offset);
#pragma unroll
        for (int i = 0; i < std::min(kTiles, 2) * kWarpPanels; ++i) {
          const int tile = i / kWarpPanels;
          scaled_mma<Pairing>(
              sums[slab][i],
              {a[i % kWarpPanels][step], {b[2 * tile], b[2 * tile + 1]}, scales[tile] >> 8 * step});
        }
      }
    }
  }

  template <int kTiles>
  NYBBLE_DEVICE void finish(Slabs<Sum, kPortableSlabs>& /*sums*/) const {}
};

template <class Pairing>
struct Records {
  static constexpr int kBytes = block_record_bytes(Pairing::kFormat);

  std::byte* rows;
  int row_bytes;

  NYBBLE_DEVICE std::byte* codes(int64_t row, int chunk) const {
    return rows + row * row_bytes + chunk * kBytes;
  }
  NYBBLE_DEVICE uint8_t* scale(int64_t row, int chunk, int block) const {
    return reinterpret_cast<uint8_t*>(codes(row, chunk) + kBytes - kPieceBytes + block);
  }
};

}  // namespace

void encode_records(const Product& product, const void* x, int rows, int stride, std::byte* records,
                    float* gains, Stream stream) {
  with_pairing(product.x_blocks.format, [&]<class Pairing>(Pairing) {
    encode_blocks<Pairing>(product, x, rows, rows, stride, product.weights.chunks,
                           Records<Pairing>{records, product.x_row_bytes}, gains, stream);
  });
}

void multiply_scaled_tiles(const ProductArgs& args, const TileList& list, Stream stream) {
  with_pairing(args.product.x_blocks.format, [&]<class Pairing>(Pairing) {
    launch_portable<ScaledProducts<Pairing>>(args, list, {}, stream);
  });
}

}  // namespace nybble::cuda
