#pragma once

// What the recurrent kernels share: their operands, and the work before and after the scan.

#include "backends/cuda/ptx.cuh"
#include "backends/cuda/recurrent/sizes.h"
#include "core/recurrence.h"
#include "runtime/kernel.h"

namespace nybble::cuda::recurrent {

// Keeps the compiler from holding all that follows from `x` in registers throughout a loop.
NYBBLE_DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

struct Sequence {
  int first_row;
  int rows;
  const float* from;  // Null for zeros.
  float* to;
};

struct Arguments : Sizes {
  Arguments(const Plan& plan, const LaunchArgs& args)
      : Sizes(plan.parameters<Sizes>()),
        x(static_cast<const uint16_t*>(args.inputs[RecurrentOp::kX])),
        rates(static_cast<const float*>(args.inputs[RecurrentOp::kRates])),
        row_sequences(static_cast<const int*>(args.inputs[RecurrentOp::kRowSequences])),
        spans(static_cast<const int2*>(args.inputs[RecurrentOp::kSpans])),
        slots(static_cast<const int2*>(args.inputs[RecurrentOp::kSlots])),
        filters(static_cast<const float4*>(args.weights[RecurrentOp::kFilters])),
        filter_bias(static_cast<const float*>(args.weights[RecurrentOp::kFilterBias])),
        step_bias(static_cast<const float*>(args.weights[RecurrentOp::kStepBias])),
        log_rate(static_cast<const float*>(args.weights[RecurrentOp::kLogRate])),
        skip(static_cast<const float*>(args.weights[RecurrentOp::kSkip])),
        gain(static_cast<const float*>(args.weights[RecurrentOp::kGain])),
        output(static_cast<uint16_t*>(args.outputs[0])),
        pool(static_cast<float*>(args.state)) {}

  NYBBLE_DEVICE Sequence sequence(int index) const {
    const int2 span = spans[index];
    const int2 slot = slots[index];
    return {span.x, span.y, slot.x < 0 ? nullptr : pool + slot.x * op.slot_count(),
            pool + slot.y * op.slot_count()};
  }

  NYBBLE_DEVICE const uint16_t* row_of_x(int row) const { return x + int64_t{row} * width; }

  NYBBLE_DEVICE int64_t history_offset(int row, int channel) const {
    return op.state_count() + (row * op.channels() + channel);
  }

  // The channel of element `index` of a group's padded query and key, or -1.
  NYBBLE_DEVICE int query_or_key_channel(int group, int index) const {
    if (index % kKeys >= op.key_size) return -1;
    return (index < kKeys ? op.first_query() : op.first_key()) + group * op.key_size +
           index % kKeys;
  }

  const uint16_t* x;
  const float* rates;
  const int* row_sequences;
  const int2* spans;
  const int2* slots;
  const float4* filters;
  const float* filter_bias;
  const float* step_bias;
  const float* log_rate;
  const float* skip;
  const float* gain;
  uint16_t* output;
  float* pool;
};

// One channel of the convolution, as it moves along a sequence. Channel -1 has a filter of zeros on
// the inputs of channel 0, so that no branch keeps reads from overlapping.
class Channel {
 public:
  // Reads only weights.
  NYBBLE_DEVICE Channel(const Arguments& a, int index) : index_(index) {
    if (index < 0) return;
    taps_ = a.filters[index];
    if (a.filter_bias != nullptr) bias_ = a.filter_bias[index];
  }

  NYBBLE_DEVICE const uint16_t* input(const Arguments& a, int row) const {
    return a.row_of_x(row) + (a.op.values() + max(index_, 0));
  }

  // Moves to the start of a sequence.
  NYBBLE_DEVICE void start(const Arguments& a, const Sequence& sequence) {
    index_ = opaque(index_);
    const bool zeros = index_ < 0 || sequence.from == nullptr;
#pragma unroll
    for (int i = 0; i < kHistoryRows; ++i) {
      history_[i] = zeros ? 0 : sequence.from[a.history_offset(i, index_)];
    }
  }

  // Moves to just before a row that has kHistoryRows of its sequence before it.
  NYBBLE_DEVICE void seek(const Arguments& a, int row) {
#pragma unroll
    for (int i = 0; i < kHistoryRows; ++i) {
      history_[i] = decode_bf16(*input(a, row - kHistoryRows + i));
    }
  }

  NYBBLE_DEVICE float take(uint16_t input) {
    const float x = decode_bf16(input);
    const float sum =
        bias_ + taps_.x * history_[0] + taps_.y * history_[1] + taps_.z * history_[2] + taps_.w * x;
    history_[0] = history_[1];
    history_[1] = history_[2];
    history_[2] = x;
    return times_sigmoid(sum, sum);
  }

  NYBBLE_DEVICE void keep(const Arguments& a, const Sequence& sequence) const {
    if (index_ < 0) return;
#pragma unroll
    for (int i = 0; i < kHistoryRows; ++i) sequence.to[a.history_offset(i, index_)] = history_[i];
  }

  NYBBLE_DEVICE void prefetch_history(const Arguments& a, const Sequence& sequence, int row) const {
    prefetch_to_l2(sequence.from + a.history_offset(row, index_));
  }

 private:
  int index_;
  float4 taps_{};
  float bias_ = 0;
  float history_[kHistoryRows]{};
};

class HeadRates {
 public:
  // Reads only weights.
  NYBBLE_DEVICE HeadRates(const Arguments& a, int head)
      : head_(head), bias_(a.step_bias[head]), rate_(expf(a.log_rate[head])) {}

  NYBBLE_DEVICE HeadStep at(const Arguments& a, int row) const {
    const int b_to_a = a.op.rates() - a.op.heads;
    float2 both;
    if (a.rates != nullptr) {
      const float* b = a.rates + int64_t{row} * a.op.rates() + head_;
      both = {b[b_to_a], b[0]};
    } else {
      const uint16_t* b = a.row_of_x(row) + (a.op.values() + a.op.channels() + head_);
      both = {decode_bf16(b[b_to_a]), decode_bf16(b[0])};
    }
    return head_step(a.op.is_delta(), both.x + bias_, both.y, rate_);
  }

 private:
  int head_;
  float bias_;
  float rate_;
};

// What a query and a key are multiplied by, given the sums of their squares.
NYBBLE_DEVICE float key_factor(const RecurrentOp& op, float squares) {
  return op.is_delta() ? rsqrtf(squares + kKeyLengthEpsilon) : 1;
}
NYBBLE_DEVICE float query_factor(const RecurrentOp& op, float squares) {
  return op.is_delta() ? rsqrtf((squares + kKeyLengthEpsilon) * op.key_size) : 1;
}

// A result of the scan with its gate. The rules differ only in which of the two the norm measures.
struct Gated {
  NYBBLE_DEVICE Gated(const RecurrentOp& op, float y, float z)
      : value(y * times_sigmoid(z, z)), square(op.is_delta() ? y * y : value * value) {}

  float value;
  float square;
};

NYBBLE_DEVICE float norm_factor(const RecurrentOp& op, float squares) {
  return rsqrtf(__fdividef(squares, op.norm_size()) + op.norm_epsilon);
}

}  // namespace nybble::cuda::recurrent
