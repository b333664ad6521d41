// Ops that reduce each row to a number, then scale the row by it.

#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/octet.cuh"
#include "backends/cuda/ops/rowwise.h"
#include "backends/cuda/warp.cuh"
#include "core/activation.h"
#include "formats/block_codec.h"
#include "graph/ops/rms_norm.h"

namespace nybble::cuda {
namespace {

// A thread's part of a row: the octets at column, column + stride, ...
struct Teammate {
  int threads;
  int64_t row;
  int64_t row_index;  // Of the row's first element.
  int64_t columns;    // Zero for a team past the last row.
  int64_t column;
  int64_t stride;

  NYBBLE_DEVICE explicit Teammate(const TeamSizes& sizes) : threads(sizes.team_threads) {
    row = grid_thread() >> (__ffs(threads) - 1);
    row_index = row * sizes.columns;
    columns = row < sizes.rows ? sizes.columns : 0;
    column = (threadIdx.x & (threads - 1)) * kOctet;
    stride = threads * kOctet;
  }

  NYBBLE_DEVICE RawOctet load(const void* array, DType dtype, int64_t at) const {
    return load_octet(array, dtype, row_index + at, array == nullptr ? 0 : columns - at);
  }
  NYBBLE_DEVICE void store(void* array, DType dtype, int64_t at, const Octet& x) const {
    store_octet(array, dtype, row_index + at, columns - at, x);
  }

  // The whole block calls this, at most once.
  template <class Combine>
  NYBBLE_DEVICE float reduce(float x, Combine combine) const {
    __shared__ float of_warp[kWarpThreads];
    x = reduce_lanes(x, threads, combine);
    if (threads <= kWarpThreads) return x;
    if (lane_index() == 0) of_warp[warp_index()] = x;
    __syncthreads();
    const int warps = threads / kWarpThreads;
    const int first_warp = warp_index() & -warps;
    return reduce_lanes(of_warp[first_warp + (lane_index() & (warps - 1))], warps, combine);
  }
};

LaunchShape shape_of(const TeamSizes& teams) {
  return {.grid = static_cast<unsigned>(teams.blocks()), .threads = teams.block_threads};
}

struct NormArrays {
  const void* x;
  const void* residual;
  const void* extra;
  const float* extra_gate;
  const void* gain;
  void* normed;
  void* sum;
};

// A thread keeps its first octet and its gains in registers, and reads any others twice.
template <bool kHasExtra>
__global__ __launch_bounds__(1024) void rms_norm_kernel(NormSizes sizes, NormArrays arrays) {
  let_next_kernel_start();
  const Teammate me(sizes.teams);
  const auto load_gain = [&](int64_t at) {
    if (arrays.gain == nullptr) return Octet{1, 1, 1, 1, 1, 1, 1, 1};
    return load_octet(arrays.gain, DType::f32, at, me.columns - at).widen();
  };
  // The sum is rounded as it is stored, so that fusing the addition changes no result.
  const auto load_sum = [&](int64_t at) {
    const RawOctet raw = me.load(arrays.x, DType::bf16, at);
    const RawOctet raw_extra = me.load(kHasExtra ? arrays.extra : nullptr, DType::bf16, at);
    const bool gated = kHasExtra && arrays.extra_gate != nullptr && me.columns > 0;
    const float gate = gated ? arrays.extra_gate[me.row] : INFINITY;
    const Octet residual = me.load(arrays.residual, DType::bf16, at).widen();
    Octet x = raw.widen();
    if constexpr (kHasExtra) {
      const Octet extra = raw_extra.widen();
      const float weight = times_sigmoid(1, gate);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) x.at[i] += weight * extra.at[i];
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x.at[i] = round_to(DType::bf16, x.at[i] + residual.at[i]);
    return x;
  };
  float squares = 0;
  const auto take = [&](int64_t at) {
    const Octet x = load_sum(at);
    if (arrays.residual != nullptr) me.store(arrays.sum, DType::bf16, at, x);
#pragma unroll
    for (const float value : x.at) squares += value * value;
    return x;
  };

  const Octet first_gain = load_gain(me.column);
  const float share = 1.0F / static_cast<float>(sizes.teams.columns);
  wait_for_previous_kernel();
  const Octet first = take(me.column);
  for (int64_t at = me.column + me.stride; at < me.columns; at += me.stride) take(at);

  const float scale = rsqrtf(me.reduce(squares, Sum{}) * share + sizes.epsilon);
  const auto give = [&](int64_t at, Octet x, const Octet& gain) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x.at[i] = x.at[i] * scale * gain.at[i];
    me.store(arrays.normed, DType::bf16, at, x);
  };
  give(me.column, first, first_gain);
  for (int64_t at = me.column + me.stride; at < me.columns; at += me.stride) {
    give(at, load_sum(at), load_gain(at));
  }
}

void launch_rms_norm(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<NormSizes>();
  const void* residual = args.inputs[RmsNormOp::kResidual];
  const void* extra = args.inputs[RmsNormOp::kExtra];
  launch(extra != nullptr ? rms_norm_kernel<true> : rms_norm_kernel<false>, shape_of(sizes.teams),
         args.stream, sizes,
         {.x = args.inputs[RmsNormOp::kX],
          .residual = residual,
          .extra = extra,
          .extra_gate = static_cast<const float*>(args.inputs[RmsNormOp::kExtraGate]),
          .gain = args.weights[RmsNormOp::kGain],
          .normed = args.outputs[RmsNormOp::kNormed],
          .sum = residual == nullptr ? nullptr : args.outputs[RmsNormOp::kSum]});
}

NYBBLE_DEVICE float largest_magnitude(const Octet& x) {
  float amax = 0;
#pragma unroll
  for (const float value : x.at) amax = fmaxf(amax, fabsf(value));
  return amax;
}

// Neighbouring lanes hold a block of the format between them.
template <Format kFormat>
__global__ __launch_bounds__(1024) void quantize_kernel(QuantizeSizes sizes, const void* input,
                                                        void* output) {
  constexpr int kGroup = describe(kFormat).encoding.group;
  let_next_kernel_start();
  const Teammate me(sizes.teams);
  wait_for_previous_kernel();

  float row_amax = 0;
  if (kGroup == 0 || (kFormat == Format::nvfp4 && sizes.op.amax == 0)) {
    for (int64_t at = me.column; at < me.columns; at += me.stride) {
      row_amax = fmaxf(row_amax, largest_magnitude(me.load(input, sizes.dtype, at).widen()));
    }
    row_amax = me.reduce(row_amax, Largest{});
  }
  const float tensor_amax = sizes.op.amax == 0 ? row_amax : sizes.op.amax;

  // Every lane takes every round, for the sake of the shuffles.
  for (int64_t at = me.column; at - me.column < sizes.teams.columns; at += me.stride) {
    Octet x = me.load(input, sizes.dtype, at).widen();
    const float block_amax =
        kGroup == 0
            ? row_amax
            : reduce_lanes(largest_magnitude(x), min(kGroup / kOctet, me.threads), Largest{});
    const float step = fake_quantize_step(kFormat, block_amax, tensor_amax);
#pragma unroll
    for (float& value : x.at) value = fake_quantize(kFormat, value, step);
    me.store(output, sizes.dtype, at, x);
  }
}

template <int kFormat = static_cast<int>(Format::nvfp4)>
auto* quantize_kernel_for(Format format) {
  if constexpr (kFormat + 1 < kFormatCount) {
    if (format != Format{kFormat}) return quantize_kernel_for<kFormat + 1>(format);
  }
  return quantize_kernel<Format{kFormat}>;
}

void launch_quantize(const Plan& plan, const LaunchArgs& args) {
  fake_quantize_rows(plan.parameters<QuantizeSizes>(), args.inputs[0], args.outputs[0],
                     args.stream);
}

}  // namespace

void fake_quantize_rows(const QuantizeSizes& sizes, const void* input, void* output,
                        Stream stream) {
  launch(quantize_kernel_for(sizes.op.format), shape_of(sizes.teams), stream, sizes, input, output);
}

std::vector<NamedLaunch> rowwise_launches() {
  return {{"cuda.quantize", launch_quantize}, {"cuda.rms_norm", launch_rms_norm}};
}

}  // namespace nybble::cuda
