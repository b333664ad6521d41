// The quantize op.

#include "backends/cuda/families.h"
#include "backends/cuda/ops/rounding.cuh"
#include "backends/cuda/ops/rowwise.h"
#include "backends/cuda/ops/team.cuh"

namespace nybble::cuda {
namespace {

template <Format kFormat>
NYBBLE_DEVICE float fake_quantize_quickly(float x, float step) {
  constexpr Element kElement = describe(kFormat).encoding.element;
  if constexpr (kElement == Element::e2m1 || kElement == Element::e4m3) {
    return nearest_value<kElement>(x / step) * step;
  } else {
    return fake_quantize(kFormat, x, step);
  }
}

// As `store_octet`.
NYBBLE_DEVICE void store_codes(uint8_t* array, int64_t index, int64_t left, const Octet& x,
                               float step) {
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    codes |= uint64_t{two_codes(x.at[i] / step, x.at[i + 1] / step)} << 8 * i;
  }
  if (left >= kOctet && index % kOctet == 0) {
    *reinterpret_cast<uint64_t*>(array + index) = codes;
    return;
  }
  for (int i = 0; i < kOctet && i < left; ++i) array[index + i] = codes >> 8 * i;
}

// Neighbouring lanes hold a block of the format between them.
template <Format kFormat>
__global__ __launch_bounds__(1024) void quantize_kernel(QuantizeSizes sizes, const void* input,
                                                        void* output) {
  constexpr int kGroup = describe(kFormat).encoding.group;
  let_next_kernel_start();
  const Teammate<> me(sizes.teams);
  wait_for_previous_kernel();

  float row_amax = 0;
  constexpr bool kTakesAmax =
      kFormat == Format::nvfp4 || kFormat == Format::fp8 || kFormat == Format::int8;
  if (kTakesAmax ? sizes.op.amax == 0 : kGroup == 0) {
    for (int64_t at = me.column; at < me.columns; at += me.stride) {
      row_amax = fmaxf(row_amax, largest_magnitude(me.load(input, sizes.dtype, at).widen().at));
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
            : reduce_lanes(largest_magnitude(x.at), min(kGroup / kOctet, me.threads), Largest{});
    const float step = fake_quantize_step(kFormat, block_amax, tensor_amax);
    if (kFormat == Format::fp8 && sizes.op.codes) {
      store_codes(static_cast<uint8_t*>(output), me.row_index + at, me.columns - at, x, step);
      continue;
    }
#pragma unroll
    for (float& value : x.at) value = fake_quantize_quickly<kFormat>(value, step);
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

std::vector<NamedLaunch> rowwise_launches() { return {{"cuda.quantize", launch_quantize}}; }

}  // namespace nybble::cuda
