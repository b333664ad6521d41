// Ops whose outputs do not depend on each other.

#include "backends/cuda/families.h"
#include "backends/cuda/ops/map.cuh"
#include "backends/cuda/rotary.cuh"
#include "core/activation.h"
#include "graph/ops/activate.h"
#include "graph/ops/cast.h"
#include "graph/ops/feed_tokens.h"
#include "graph/ops/sigmoid_gate.h"
#include "graph/ops/take_rows.h"

namespace nybble::cuda {
namespace {

struct Cast {
  static constexpr int kWidth = kOctet;
  CastSizes sizes;
  const void* x;
  void* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    if (is_float(sizes.from) && is_float(sizes.to)) {
      store_octet(output, sizes.to, at.index, at.left,
                  load_octet(x, sizes.from, at.index, at.left).widen());
      return;
    }
    for (int64_t i = 0; i < kOctet && i < at.left; ++i) {
      store_number(output, sizes.to, at.index + i, load_number(x, sizes.from, at.index + i));
    }
  }
};

void launch_cast(const Plan& plan, const LaunchArgs& args) {
  map(Cast{plan.parameters<CastSizes>(), args.inputs[0], args.outputs[0]}, args.stream);
}

struct Binary {
  static constexpr int kWidth = kOctet;
  BinarySizes sizes;
  const void* a;
  const void* b;
  DType b_dtype;
  void* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    const RawOctet raw = load_octet(a, DType::bf16, at.index, at.left);
    const Octet other = load_octet(b, b_dtype, at.column, at.left).widen();
    Octet x = raw.widen();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      x.at[i] = sizes.kind == BinaryOp::Kind::add ? x.at[i] + other.at[i] : x.at[i] * other.at[i];
    }
    store_octet(output, DType::bf16, at.index, at.left, x);
  }
};

void launch_binary(const Plan& plan, const LaunchArgs& args) {
  const void* constant = args.weights[BinaryOp::kConstant];
  map(Binary{.sizes = plan.parameters<BinarySizes>(),
             .a = args.inputs[BinaryOp::kA],
             .b = constant != nullptr ? constant : args.inputs[BinaryOp::kB],
             .b_dtype = constant != nullptr ? DType::f32 : DType::bf16,
             .output = args.outputs[0]},
      args.stream);
}

struct SigmoidGate {
  static constexpr int kWidth = kOctet;
  SigmoidGateSizes sizes;
  const void* x;
  const void* gate;
  void* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    const RawOctet raw = load_octet(x, DType::bf16, at.index, at.left);
    const Octet gates = load_octet(gate, sizes.gate_dtype, sizes.whole_row ? at.row : at.index,
                                   sizes.whole_row ? 1 : at.left)
                            .widen();
    Octet y = raw.widen();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      y.at[i] = times_sigmoid(y.at[i], sizes.whole_row ? gates.at[0] : gates.at[i]);
    }
    store_octet(output, DType::bf16, at.index, at.left, y);
  }
};

void launch_sigmoid_gate(const Plan& plan, const LaunchArgs& args) {
  map(SigmoidGate{plan.parameters<SigmoidGateSizes>(), args.inputs[SigmoidGateOp::kX],
                  args.inputs[SigmoidGateOp::kGate], args.outputs[0]},
      args.stream);
}

struct Activate {
  static constexpr int kWidth = kOctet;
  ActivateSizes sizes;
  const void* x;
  const void* up;
  void* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    const bool gated = up != nullptr;
    const RawOctet raw = load_octet(x, DType::bf16, at.index, at.left);
    const Octet ups = load_octet(up, DType::bf16, at.index, gated ? at.left : 0).widen();
    Octet y = raw.widen();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      y.at[i] = activate_gated(sizes.activation, y.at[i], gated ? ups.at[i] : 1);
    }
    store_octet(output, DType::bf16, at.index, at.left, y);
  }
};

void launch_activate(const Plan& plan, const LaunchArgs& args) {
  map(Activate{plan.parameters<ActivateSizes>(), args.inputs[ActivateOp::kX],
               args.inputs[ActivateOp::kUp], args.outputs[0]},
      args.stream);
}

struct Rope {
  static constexpr int kWidth = 1;
  RopeSizes sizes;
  const uint16_t* x;
  const int32_t* positions;
  const float* frequencies;
  uint16_t* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    const auto pair = static_cast<int>(at.column);
    const int2 columns = columns_of_pair(sizes.rope, sizes.frequencies, pair);
    const uint16_t* from = x + at.row * sizes.head_size;
    uint16_t* to = output + at.row * sizes.head_size;
    if (pair >= sizes.frequencies) {
      to[columns.x] = from[columns.x];
      if (columns.y < sizes.head_size) to[columns.y] = from[columns.y];
      return;
    }
    const Turn turn = Turn::at(positions[at.row / sizes.heads], frequencies[pair], sizes.rope.gain);
    const float2 turned = turn({decode_bf16(from[columns.x]), decode_bf16(from[columns.y])});
    to[columns.x] = encode_bf16(turned.x);
    to[columns.y] = encode_bf16(turned.y);
  }
};

void launch_rope(const Plan& plan, const LaunchArgs& args) {
  map(Rope{plan.parameters<RopeSizes>(), static_cast<const uint16_t*>(args.inputs[RopeOp::kX]),
           static_cast<const int32_t*>(args.inputs[RopeOp::kPositions]),
           static_cast<const float*>(args.weights[RopeOp::kFrequencies]),
           static_cast<uint16_t*>(args.outputs[0])},
      args.stream);
}

struct PlacePart {
  static constexpr int kWidth = kOctet;
  PartSizes sizes;
  const void* part;
  void* joined;

  NYBBLE_DEVICE void operator()(Place at) const {
    store_octet(joined, sizes.dtype, at.row * sizes.joined_columns + sizes.first_column + at.column,
                at.left, load_octet(part, sizes.dtype, at.index, at.left).widen());
  }
};

void launch_concat(const Plan& plan, const LaunchArgs& args) {
  for (size_t part = 0; part < args.inputs.size(); ++part) {
    PlacePart op{.part = args.inputs[part], .joined = args.outputs[0]};
    std::memcpy(&op.sizes, &plan.parameter_bytes[part * sizeof op.sizes], sizeof op.sizes);
    map(op, args.stream);
  }
}

struct TakeRows {
  static constexpr int kWidth = kOctet;
  GatherSizes sizes;
  const void* x;
  const int32_t* rows;
  void* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    const int64_t row = rows[at.row];
    const int64_t left = row >= 0 && row < sizes.source_rows ? at.left : 0;
    store_octet(output, sizes.dtype, at.index, at.left,
                load_octet(x, sizes.dtype, row * sizes.map.columns + at.column, left).widen());
  }
};

void launch_take_rows(const Plan& plan, const LaunchArgs& args) {
  map(TakeRows{plan.parameters<GatherSizes>(), args.inputs[TakeRowsOp::kX],
               static_cast<const int32_t*>(args.inputs[TakeRowsOp::kRows]), args.outputs[0]},
      args.stream);
}

struct FeedTokens {
  static constexpr int kWidth = 1;
  GatherSizes sizes;
  const int32_t* ids;
  const int32_t* sampled;
  int32_t* output;

  NYBBLE_DEVICE void operator()(Place at) const {
    const int32_t id = ids[at.index];
    output[at.index] = id < 0 && ~id < sizes.source_rows ? sampled[~id] : id;
  }
};

void launch_feed_tokens(const Plan& plan, const LaunchArgs& args) {
  map(FeedTokens{plan.parameters<GatherSizes>(),
                 static_cast<const int32_t*>(args.inputs[FeedTokensOp::kIds]),
                 static_cast<const int32_t*>(args.inputs[FeedTokensOp::kSampled]),
                 static_cast<int32_t*>(args.outputs[0])},
      args.stream);
}

}  // namespace

std::vector<NamedLaunch> elementwise_launches() {
  return {{"cuda.activate", launch_activate},
          {"cuda.binary", launch_binary},
          {"cuda.cast", launch_cast},
          {"cuda.concat", launch_concat},
          {"cuda.feed_tokens", launch_feed_tokens},
          {"cuda.rope", launch_rope},
          {"cuda.sigmoid_gate", launch_sigmoid_gate},
          {"cuda.take_rows", launch_take_rows}};
}

}  // namespace nybble::cuda
