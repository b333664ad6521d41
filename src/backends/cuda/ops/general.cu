// The general ops, which take what no fused op covers in an imported graph.

#include <climits>

#include "backends/cuda/families.h"
#include "backends/cuda/ops/general_sizes.h"
#include "backends/cuda/ops/map.cuh"
#include "backends/cuda/warp.cuh"
#include "graph/ops/matmul.h"

namespace nybble::cuda {
namespace {

// The elements of an operand that meet the octet at a place of the result.
NYBBLE_DEVICE Octet gather(const WalkSizes& sizes, int operand, const void* array, Place at) {
  const DType dtype = sizes.dtypes[operand];
  const int64_t first = sizes.walk.source(operand, at.index);
  const int64_t stride = sizes.walk.strides[operand][sizes.walk.rank - 1];
  if (stride == 1) return load_octet(array, dtype, first, at.left).widen();
  Octet x;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    x.at[i] = load_float(array, dtype, first + (i < at.left ? i * stride : 0));
  }
  return x;
}

struct Strided {
  static constexpr int kWidth = kOctet;
  WalkSizes sizes;
  const void* x;
  void* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    store_octet(output, sizes.output_dtype, at.index, at.left, gather(sizes, 0, x, at));
  }
};

void launch_strided(const Plan& plan, const LaunchArgs& args) {
  map(Strided{plan.parameters<WalkSizes>(), args.inputs[0], args.outputs[0]}, args.stream);
}

// The library's sine keeps a table in local memory for large angles. Doubles do without.
NYBBLE_DEVICE float apply_on_device(Function function, float a, float b, float c) {
  if (function != Function::sin && function != Function::cos) return apply(function, a, b, c);
  const double turns = a * 0.15915494309189535 + (function == Function::cos ? 0.25 : 0);
  return sinpif(static_cast<float>(2 * (turns - rint(turns))));
}

struct Elementwise {
  static constexpr int kWidth = kOctet;
  WalkSizes sizes;
  const void* operands[Walk::kMostOperands];
  void* output;

  NYBBLE_DEVICE Octet operand(int index, Place at) const {
    if (operands[index] != nullptr) return gather(sizes, index, operands[index], at);
    const float x = sizes.op.number(index);
    return {x, x, x, x, x, x, x, x};
  }

  NYBBLE_DEVICE void operator()(Place at) const {
    Octet a = operand(ElementwiseOp::kA, at);
    Octet b = operand(ElementwiseOp::kB, at);
    const Function function = sizes.op.function;
    if (function == Function::add || function == Function::multiply) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        a.at[i] = function == Function::add ? a.at[i] + b.at[i] : a.at[i] * b.at[i];
      }
    } else {
      // The octets move through their first places, so that one copy of the functions serves.
      Octet c = operand(ElementwiseOp::kC, at);
#pragma unroll 1
      for (int round = 0; round < kOctet; ++round) {
        const float y = apply_on_device(function, a.at[0], b.at[0], c.at[0]);
#pragma unroll
        for (int i = 1; i < kOctet; ++i) {
          a.at[i - 1] = a.at[i];
          b.at[i - 1] = b.at[i];
          c.at[i - 1] = c.at[i];
        }
        a.at[kOctet - 1] = y;
      }
    }
    store_octet(output, sizes.output_dtype, at.index, at.left, a);
  }
};

void launch_elementwise(const Plan& plan, const LaunchArgs& args) {
  map(Elementwise{plan.parameters<WalkSizes>(),
                  {args.inputs[0], args.inputs[1], args.inputs[2]},
                  args.outputs[0]},
      args.stream);
}

// Rises with x, and is highest for NaN.
NYBBLE_DEVICE uint32_t rank_of(float x) {
  const uint32_t bits = bits_of(x + 0.0F);  // The sum turns -0 into +0.
  return isnan(x) ? UINT_MAX : bits >> 31 == 0 ? bits | 1U << 31 : ~bits;
}

// A warp takes a row.
__global__ __launch_bounds__(ReduceSizes::kThreads) void reduce_kernel(ReduceSizes sizes,
                                                                       const void* input,
                                                                       float* output) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = grid_thread() / kWarpThreads;
  if (row >= sizes.rows) return;
  const int columns = sizes.columns;
  const auto x = [&](int column) { return load_float(input, sizes.dtype, row * columns + column); };
  const auto sum_of = [&](auto term) {
    float sum = 0;
    for (int i = lane_index(); i < columns; i += kWarpThreads) sum += term(i);
    return reduce_lanes(sum, kWarpThreads, Sum{});
  };

  const Reduction reduction = sizes.reduction;
  if (reduction == Reduction::sum || reduction == Reduction::mean) {
    output[row] = sum_of(x) / (reduction == Reduction::mean ? columns : 1);
    return;
  }
  if (reduction == Reduction::cumulative_sum) {
    float before = 0;
    for (int i = lane_index(); i - lane_index() < columns; i += kWarpThreads) {
      float sum = i < columns ? x(i) : 0;
#pragma unroll
      for (int distance = 1; distance < kWarpThreads; distance *= 2) {
        const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane_index() >= distance) sum += earlier;
      }
      if (i < columns) output[row * columns + i] = before + sum;
      before += __shfl_sync(kAllLanes, sum, kWarpThreads - 1);
    }
    return;
  }

  unsigned long long best = UINT_MAX;  // The rank, and then the column's complement.
  for (int i = lane_index(); i < columns; i += kWarpThreads) {
    best = max(best, 1ULL * rank_of(x(i)) << 32 | ~static_cast<uint32_t>(i));
  }
  const auto column = ~static_cast<uint32_t>(reduce_lanes(best, kWarpThreads, Largest{}));
  const float largest = columns == 0 ? -INFINITY : x(column);
  if (reduction != Reduction::softmax) {
    output[row] = reduction == Reduction::max ? largest : column;
    return;
  }
  const auto weight = [&](int i) { return expf(x(i) - largest); };
  const float total = sum_of(weight);
  for (int i = lane_index(); i < columns; i += kWarpThreads) {
    output[row * columns + i] = weight(i) / total;
  }
}

void launch_reduce(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<ReduceSizes>();
  launch(reduce_kernel,
         {.grid = dim3(ceil_div(sizes.rows * kWarpThreads, ReduceSizes::kThreads)),
          .threads = ReduceSizes::kThreads},
         args.stream, sizes, args.inputs[0], static_cast<float*>(args.outputs[0]));
}

// A warp takes a square of one product. It reads element by element, and so takes any sizes.
__global__ __launch_bounds__(kWarpThreads) void matmul_kernel(MatmulSizes sizes, const uint16_t* a,
                                                              const uint16_t* b, uint16_t* output) {
  constexpr int kSide = MatmulSizes::kSide;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int across = ceil_div(sizes.columns, kSide);
  const int down = ceil_div(sizes.rows, kSide);
  const int64_t matrix = blockIdx.x / across / down;
  const int first_row = blockIdx.x / across % down * kSide + lane_index() / 4;
  const int first_column = blockIdx.x % across * kSide;
  const int own = lane_index() % 4 * 2;
  const auto pair = [&](const uint16_t* x, int rows, int row, int k) -> uint32_t {
    const uint16_t* at = x + (matrix * rows + min(row, rows - 1)) * sizes.depth + k;
    return (k < sizes.depth ? at[0] : 0) | (k + 1 < sizes.depth ? uint32_t{at[1]} << 16 : 0);
  };

  float sums[kSide / 16][kSide / 8][4] = {};
#pragma unroll 1
  for (int k = own; k - own < sizes.depth; k += 16) {
    uint32_t left[kSide / 16][4];
#pragma unroll
    for (int i = 0; i < kSide / 4; ++i) {
      left[i / 4][i % 4] =
          pair(a, sizes.rows, first_row + i / 4 * 16 + i % 2 * 8, k + i / 2 % 2 * 8);
    }
#pragma unroll
    for (int octet = 0; octet < kSide / 8; ++octet) {
      const int row = first_column + 8 * octet + lane_index() / 4;
      const uint32_t low = pair(b, sizes.columns, row, k);
      const uint32_t high = pair(b, sizes.columns, row, k + 8);
#pragma unroll
      for (int tile = 0; tile < kSide / 16; ++tile)
        mma_bf16(sums[tile][octet], left[tile], low, high);
    }
  }
#pragma unroll
  for (int i = 0; i < kSide / 8; ++i) {
#pragma unroll
    for (int j = 0; j < kSide / 4; ++j) {
      const int row = first_row + 8 * i;
      const int column = first_column + j / 2 * 8 + own + j % 2;
      if (row >= sizes.rows || column >= sizes.columns) continue;
      output[(matrix * sizes.rows + row) * sizes.columns + column] =
          encode_bf16(sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
    }
  }
}

void launch_matmul(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<MatmulSizes>();
  launch(matmul_kernel, {.grid = dim3(sizes.squares()), .threads = kWarpThreads}, args.stream,
         sizes, static_cast<const uint16_t*>(args.inputs[MatmulOp::kA]),
         static_cast<const uint16_t*>(args.inputs[MatmulOp::kB]),
         static_cast<uint16_t*>(args.outputs[0]));
}

}  // namespace

std::vector<NamedLaunch> general_launches() {
  return {{"cuda.elementwise", launch_elementwise},
          {"cuda.matmul", launch_matmul},
          {"cuda.reduce", launch_reduce},
          {"cuda.strided", launch_strided}};
}

}  // namespace nybble::cuda
