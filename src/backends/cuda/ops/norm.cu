// RMS norm and layer norm, with the sum before them and the rounding after.

#include "backends/cuda/families.h"
#include "backends/cuda/ops/rounding.cuh"
#include "backends/cuda/ops/team.cuh"
#include "core/activation.h"

namespace nybble::cuda {
namespace {

struct NormArrays {
  const void* x;
  const void* residual;
  const void* extra;
  const float* extra_gate;
  const void* gain;
  const void* bias;
  const void* scale;
  void* normed;
  void* sum;
};

// An octet in bf16.
struct Pairs {
  uint32_t at[kOctet / 2];

  NYBBLE_DEVICE static Pairs of(const Octet& x) {
    return {pack_bf16(x.at[0], x.at[1]), pack_bf16(x.at[2], x.at[3]), pack_bf16(x.at[4], x.at[5]),
            pack_bf16(x.at[6], x.at[7])};
  }
  NYBBLE_DEVICE Octet widen() const {
    return RawOctet{DType::bf16, {at[0], at[1], at[2], at[3]}}.widen();
  }
};

// With kWhole, a thread keeps all its octets in registers, and may round them. Otherwise it keeps
// its first, with gains that it loads ahead of the previous kernel's end, and reads any others
// again.
template <bool kWhole, bool kHasExtra>
__global__ __launch_bounds__(kWhole ? NormSizes::kMostWholeThreads : 1024,
                             kWhole ? 4 : 1) void norm_kernel(NormSizes sizes, NormArrays arrays) {
  constexpr int kKept = kWhole ? NormSizes::kWholeOctets : 1;
  let_next_kernel_start();
  const RmsNormOp& op = sizes.op;
  const Teammate<kWhole> me(sizes.teams);
  const auto load_weights = [&](const void* weights, int64_t at) {
    return me.load(weights, DType::f32, 0, at).widen();
  };
  const auto load_gain = [&](int64_t at) {
    return arrays.gain == nullptr ? Octet{1, 1, 1, 1, 1, 1, 1, 1} : load_weights(arrays.gain, at);
  };
  struct Terms {
    RawOctet x;
    RawOctet extra;
    RawOctet residual;
  };
  const auto load_terms = [&](int64_t at) {
    return Terms{me.load(arrays.x, DType::bf16, at),
                 me.load(kHasExtra ? arrays.extra : nullptr, DType::bf16, at),
                 me.load(arrays.residual, DType::bf16, at)};
  };
  // The sum is rounded as it is stored, so that fusing the addition changes no result.
  const auto add_up = [&](int64_t at, const Terms& terms) {
    const bool gated = kHasExtra && arrays.extra_gate != nullptr && me.columns > 0;
    const float gate = gated ? arrays.extra_gate[me.row] : INFINITY;
    Octet x = terms.x.widen();
    if (arrays.scale != nullptr) {
      const Octet scale = load_weights(arrays.scale, at);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) x.at[i] *= scale.at[i];
    }
    const Octet extra = terms.extra.widen();
    const Octet residual = terms.residual.widen();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (kHasExtra) x.at[i] += times_sigmoid(1, gate) * extra.at[i];
      x.at[i] += residual.at[i];
    }
    return Pairs::of(x);
  };

  const Octet first_gain = kWhole ? Octet{} : load_gain(me.column);
  const float share = 1.0F / static_cast<float>(sizes.teams.columns);
  wait_for_previous_kernel();
  Terms terms[kKept];
  Pairs kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) terms[i] = load_terms(me.column + i * me.stride);
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const int64_t at = me.column + i * me.stride;
    kept[i] = add_up(at, terms[i]);
    if (arrays.sum != nullptr) me.store(arrays.sum, DType::bf16, at, kept[i].widen());
    if (kWhole)
      round_pairs<Format::nvfp4, Format::fp8>({op.input_format, op.input_amax}, kept[i].at);
  }
  const auto for_each_octet = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const int64_t at = me.column + i * me.stride;
      if (at < me.columns) visit(at, kept[i].widen(), true);
    }
#pragma unroll 1
    for (int64_t at = me.column + me.stride; !kWhole && at < me.columns; at += me.stride) {
      visit(at, add_up(at, load_terms(at)).widen(), false);
    }
  };

  float mean = 0;
  if (op.centred) {
    for_each_octet([&](int64_t /*at*/, const Octet& x, bool /*is_kept*/) {
#pragma unroll
      for (const float value : x.at) mean += value;
    });
    mean = me.template reduce<1>(mean, Sum{}) * share;
  }
  float squares = 0;
  for_each_octet([&](int64_t at, const Octet& x, bool is_kept) {
    if (!is_kept && arrays.sum != nullptr) me.store(arrays.sum, DType::bf16, at, x);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (kWhole || i < me.columns - at) squares += (x.at[i] - mean) * (x.at[i] - mean);
    }
  });

  const float scale = rsqrtf(me.reduce(squares, Sum{}) * share + op.epsilon);
  for_each_octet([&](int64_t at, Octet x, bool is_kept) {
    const Octet gain = !kWhole && is_kept ? first_gain : load_gain(at);
    const Octet bias = arrays.bias == nullptr ? Octet{} : load_weights(arrays.bias, at);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x.at[i] = (x.at[i] - mean) * scale * gain.at[i] + bias.at[i];
    if (!kWhole) return me.store(arrays.normed, DType::bf16, at, x);
    write_rounded<Format::nvfp4, Format::fp8, Format::mxfp4, Format::mxfp8>(
        op.rounding, Pairs::of(x).at, arrays.normed, me.row_index + at);
  });
}

void launch_rms_norm(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<NormSizes>();
  const void* residual = args.inputs[RmsNormOp::kResidual];
  const void* extra = args.inputs[RmsNormOp::kExtra];
  launch(sizes.whole        ? norm_kernel<true, false>
         : extra != nullptr ? norm_kernel<false, true>
                            : norm_kernel<false, false>,
         shape_of(sizes.teams), args.stream, sizes,
         {.x = args.inputs[RmsNormOp::kX],
          .residual = residual,
          .extra = extra,
          .extra_gate = static_cast<const float*>(args.inputs[RmsNormOp::kExtraGate]),
          .gain = args.weights[RmsNormOp::kGain],
          .bias = args.weights[RmsNormOp::kBias],
          .scale = args.weights[RmsNormOp::kScale],
          .normed = args.outputs[RmsNormOp::kNormed],
          .sum = residual == nullptr ? nullptr : args.outputs[RmsNormOp::kSum]});
}

}  // namespace

std::vector<NamedLaunch> norm_launches() { return {{"cuda.rms_norm", launch_rms_norm}}; }

}  // namespace nybble::cuda
