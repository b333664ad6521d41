#pragma once

// What the recurrent kernels share: their operands, and the work before and after the scan.

#include "backends/cuda/ptx.cuh"
#include "backends/cuda/recurrent/sizes.h"
#include "core/recurrence.h"
#include "runtime/kernel.h"

namespace nybble::cuda::recurrent {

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

  NYBBLE_DEVICE float x_at(int row, int column) const {
    return decode_bf16(x[int64_t{row} * width + column]);
  }

  NYBBLE_DEVICE float rate_at(int row, int index) const {
    return rates != nullptr ? rates[int64_t{row} * op.rates() + index]
                            : x_at(row, op.values() + op.channels() + index);
  }

  NYBBLE_DEVICE int64_t history_offset(int row, int channel) const {
    return op.state_count() + (row * op.channels() + channel);
  }

  // The channel of element `index` of a group's padded query and key, or -1.
  NYBBLE_DEVICE int query_or_key_channel(int group, int index) const {
    if (index >= 2 * kKeys || index % kKeys >= op.key_size) return -1;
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

// One channel of the convolution, as it moves along a sequence. Channel -1 gives zeros.
class Channel {
 public:
  Channel() = default;
  // Reads only weights.
  NYBBLE_DEVICE Channel(const Arguments& a, int index)
      : taps_{}, bias_(0), history_{}, index_(index) {
    if (index < 0) return;
    taps_ = a.filters[index];
    if (a.filter_bias != nullptr) bias_ = a.filter_bias[index];
  }

  NYBBLE_DEVICE float input(const Arguments& a, int row) const {
    return index_ < 0 ? 0 : a.x_at(row, a.op.values() + index_);
  }

  // Moves to the place after `taken` of the sequence's rows.
  NYBBLE_DEVICE void seek(const Arguments& a, const Sequence& sequence, int taken) {
#pragma unroll
    for (int i = 0; i < kHistoryRows; ++i) {
      if (taken + i >= kHistoryRows) {
        history_[i] = input(a, sequence.first_row + taken + i - kHistoryRows);
      } else {
        history_[i] = index_ < 0 || sequence.from == nullptr
                          ? 0
                          : sequence.from[a.history_offset(taken + i, index_)];
      }
    }
  }

  NYBBLE_DEVICE float take(float x) {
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

 private:
  float4 taps_;
  float bias_;
  float history_[kHistoryRows];
  int index_;
};

class HeadRates {
 public:
  HeadRates() = default;
  // Reads only weights.
  NYBBLE_DEVICE HeadRates(const Arguments& a, int head)
      : head_(head), bias_(a.step_bias[head]), rate_(expf(a.log_rate[head])) {}

  NYBBLE_DEVICE HeadStep at(const Arguments& a, int row) const {
    return head_step(a.op.is_delta(), a.rate_at(row, a.op.rates() - a.op.heads + head_) + bias_,
                     a.rate_at(row, head_), rate_);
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
