// Passes over a product's rows: converting its input, and finishing sums that were split.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/kernels.cuh"
#include "backends/cuda/matmul/narrowing.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostRowThreads = 1024;

NYBBLE_DEVICE uint32_t largest_in_block(uint32_t bits) {
  __shared__ uint32_t by_warp[kMostRowThreads / kWarpThreads];
  by_warp[warp_index()] = __reduce_max_sync(kAllLanes, bits);
  __syncthreads();
  return __reduce_max_sync(kAllLanes, by_warp[min(lane_index(), blockDim.x / kWarpThreads - 1)]);
}

// One block per row.
template <Mma kMma>
__global__ __launch_bounds__(kMostRowThreads) void convert_kernel(const void* x, int columns,
                                                                  int stride, int row_bytes,
                                                                  std::byte* converted,
                                                                  float* scales) {
  const int64_t row = blockIdx.x;
  const auto load = [&](int column) {
    return load_octet(x, DType::bf16, row * stride + column, columns - column);
  };
  converted += row * row_bytes;
  let_next_kernel_start();
  wait_for_previous_kernel();

  if constexpr (kMma == Mma::bf16) {
    for (int column = threadIdx.x * kOctet; column < columns; column += blockDim.x * kOctet) {
      store_octet(converted, DType::bf16, column, kOctet, load(column).widen());
    }
  } else {
    uint32_t bits = 0;
    for (int column = threadIdx.x * kOctet; column < columns; column += blockDim.x * kOctet) {
      bits = max(bits, largest_bits(load(column)));
    }
    const Narrower<kMma> narrower(largest_in_block(bits));
    if (threadIdx.x == 0) scales[row] = narrower.scale();
    for (int column = threadIdx.x * kOctet; column < row_bytes; column += blockDim.x * kOctet) {
      *reinterpret_cast<uint2*>(converted + column) = narrower.encode(load(column).widen());
    }
  }
}

// A thread takes what one lane of a main loop would hold, for one token.
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ ProductArgs args,
                                                          int tokens, const float* split_sums) {
  const Product& product = args.product;
  const int index = blockIdx.y * kThreads + threadIdx.x;
  const int panel = min(index / 8, product.weights.panels - 1);
  const int g = index % 8;
  const int64_t row_floats = product.weights.panels * kPanelRows;
  RowTerms terms;
  terms.load(args, 0, panel, g);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index / 8 != panel) return;

  const float* sums = split_sums + blockIdx.x * row_floats + panel * kPanelRows + g;
  float values[1][4] = {};
#pragma unroll 8
  for (int split = 0; split < product.splits; ++split) {
    values[0][0] += sums[split * tokens * row_floats];
    values[0][2] += sums[split * tokens * row_floats + 8];
  }
  values[0][0] += terms.bias[0];
  values[0][2] += terms.bias[1];
  activate_tiles(product, values);
  store_tile(args, panel, g, {static_cast<int>(blockIdx.x), -1}, values[0]);
}

}  // namespace

void convert_rows(const Product& product, const void* x, int rows, int stride, std::byte* converted,
                  float* scales, Stream stream) {
  const Mma mma = product.x_type;
  // Many rows fill the card by themselves; a few should each be done in one pass.
  const int threads = std::min(round_up(ceil_div(product.columns, kOctet), kWarpThreads),
                               rows > 512 ? kThreads : kMostRowThreads);
  launch(mma == Mma::bf16   ? convert_kernel<Mma::bf16>
         : mma == Mma::e4m3 ? convert_kernel<Mma::e4m3>
                            : convert_kernel<Mma::int8>,
         {rows, threads}, stream, x, product.columns, stride, product.x_row_bytes, converted,
         scales);
}

void finish_splits(const ProductArgs& args, int tokens, const float* split_sums, Stream stream) {
  const int blocks = ceil_div(args.product.weights.panels * 8, kThreads);
  launch(finish_kernel, {dim3(tokens, blocks), kThreads}, stream, args, tokens, split_sums);
}

}  // namespace nybble::cuda
