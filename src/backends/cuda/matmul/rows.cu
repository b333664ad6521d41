// Passes over a product's rows: converting its input, and finishing sums that were split.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/kernels.cuh"
#include "backends/cuda/matmul/narrowing.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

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

// A warp takes a panel's sums for 8 tokens, as a main loop held them.
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ ProductArgs args,
                                                          int tokens, const float4* split_sums) {
  constexpr int kInFlight = 8;
  const Product& product = args.product;
  const int index = blockIdx.y * (kThreads / kWarpThreads) + warp_index();
  const int panel = min(index, product.weights.panels - 1);
  const int lane = lane_index();
  RowTerms terms;
  terms.load(args, 0, panel, lane / 4);
  const float4* sums = split_sums + split_sums_index(product, blockIdx.x, panel, 0) + lane;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index != panel) return;

  float values[1][4] = {{terms.bias[0], terms.bias[0], terms.bias[1], terms.bias[1]}};
#pragma unroll 1
  for (int first = 0; first < product.splits; first += kInFlight) {
    float4 parts[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < product.splits) parts[i] = sums[(first + i) * kWarpThreads];
    }
#pragma unroll
    for (const float4& part : parts) {
      values[0][0] += part.x;
      values[0][1] += part.y;
      values[0][2] += part.z;
      values[0][3] += part.w;
    }
  }
  activate_tiles(product, values);
  const int token = blockIdx.x * 8 + lane % 4 * 2;
  store_tile(args, panel, lane / 4,
             {token < tokens ? token : -1, token + 1 < tokens ? token + 1 : -1}, values[0]);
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

void finish_splits(const ProductArgs& args, int tokens, const float4* split_sums, Stream stream) {
  const int blocks = ceil_div(args.product.weights.panels, kThreads / kWarpThreads);
  launch(finish_kernel, {dim3(ceil_div(tokens, 8), blocks), kThreads}, stream, args, tokens,
         split_sums);
}

}  // namespace nybble::cuda
