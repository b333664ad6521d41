// A slot holds each head's state as strips [key][kStripValues], of which the last may be narrower,
// then the history [row][channel]. A strip stays in the first-level cache while it meets every row.

#include "graph/ops/recurrent.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/team.h"
#include "core/error.h"
#include "core/recurrence.h"

namespace nybble::cpu {
namespace {

struct Recurrent {
  Cores cores;
  RecurrentOp op;
  int64_t rows = 0;
  int64_t width = 0;  // Of x.
  int64_t sequences = 0;
  Scratch<float> channels;  // After the convolution.
  Scratch<HeadStep> steps;
};

void set_length(float* x, int64_t count, float length) {
  float squares = kKeyLengthEpsilon;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i) squares += x[i] * x[i];
  const float factor = length / std::sqrt(squares);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) x[i] *= factor;
}

class Step {
 public:
  Step(const Recurrent& r, const LaunchArgs& args) : r_(r), op_(r.op), args_(args) {}

  void run() const {
    const int threads = threads_for(r_.cores.threads, r_.rows * op_.state_count());
    for_each_row(threads, r_.rows, op_.channels(), [&](int64_t row) { prepare(row); });
    parallel_for(threads, r_.sequences * op_.heads, [&](int64_t task) {
      const Sequence sequence = sequence_at(task / op_.heads);
      if (sequence.rows == 0) return;
      if (task % op_.heads == 0) keep_history(sequence);
      for (int64_t first = 0; first < op_.value_size; first += kStripValues) {
        scan(sequence, task % op_.heads, first);
      }
    });
    for_each_row(threads, r_.rows, op_.values(), [&](int64_t row) { finish(row); });
  }

 private:
  struct Sequence {
    int64_t first_row = 0;
    int64_t rows = 0;
    const float* from = nullptr;  // Null for zeros.
    float* to = nullptr;
  };

  Sequence sequence_at(int64_t index) const {
    const int32_t* span = input<int32_t>(args_, RecurrentOp::kSpans) + 2 * index;
    const int32_t* slots = input<int32_t>(args_, RecurrentOp::kSlots) + 2 * index;
    if (span[1] == 0) return {};
    auto* pool = static_cast<float*>(args_.state);
    return {span[0], span[1], slots[0] < 0 ? nullptr : pool + slots[0] * op_.slot_count(),
            pool + slots[1] * op_.slot_count()};
  }

  int32_t sequence_of(int64_t row) const {
    return input<int32_t>(args_, RecurrentOp::kRowSequences)[row];
  }
  const float* x(int64_t row) const { return input(args_, RecurrentOp::kX) + row * r_.width; }
  float* channels(int64_t row) const { return r_.channels.in(args_) + row * op_.channels(); }
  HeadStep* steps(int64_t row) const { return r_.steps.in(args_) + row * op_.heads; }
  float* y(int64_t row) const { return output(args_) + row * op_.values(); }
  int64_t history_offset(int64_t row) const { return op_.state_count() + row * op_.channels(); }

  // The channels before the convolution. Rows before the sequence's first come from its history.
  const float* raw_channels(const Sequence& sequence, int64_t row) const {
    if (row >= sequence.first_row) return x(row) + op_.values();
    return offset_or_null(sequence.from, history_offset(kHistoryRows + row - sequence.first_row));
  }

  void prepare(int64_t row) const {
    if (sequence_of(row) < 0) return;
    const Sequence sequence = sequence_at(sequence_of(row));
    ConvolveTask task{.filters = weight(args_, RecurrentOp::kFilters),
                      .bias = weight(args_, RecurrentOp::kFilterBias),
                      .channels = op_.channels(),
                      .y = channels(row)};
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      task.rows[tap] = raw_channels(sequence, row - kHistoryRows + tap);
    }
    r_.cores.routines->convolve(task);
    for (int64_t first = 0; first < op_.keys() && op_.is_delta(); first += op_.key_size) {
      set_length(task.y + op_.first_key() + first, op_.key_size, 1);
      set_length(task.y + op_.first_query() + first, op_.key_size,
                 1 / std::sqrt(static_cast<float>(op_.key_size)));
    }

    const float* b = offset_or_null(input(args_, RecurrentOp::kRates), row * op_.rates());
    if (b == nullptr) b = x(row) + op_.values() + op_.channels();
    const float* a = b + op_.rates() - op_.heads;
    for (int64_t head = 0; head < op_.heads; ++head) {
      steps(row)[head] =
          head_step(op_.is_delta(), a[head] + weight(args_, RecurrentOp::kStepBias)[head], b[head],
                    std::exp(weight(args_, RecurrentOp::kLogRate)[head]));
    }
  }

  // Oldest first, so that a history that stays in its slot is read before it is overwritten.
  void keep_history(const Sequence& sequence) const {
    const int64_t first = sequence.first_row + sequence.rows - kHistoryRows;
    for (int64_t i = 0; i < kHistoryRows; ++i) {
      float* to = sequence.to + history_offset(i);
      if (const float* from = raw_channels(sequence, first + i)) {
        std::copy_n(from, op_.channels(), to);
      } else {
        std::fill_n(to, op_.channels(), 0.0F);
      }
    }
  }

  void scan(const Sequence& sequence, int64_t head, int64_t first_of_head) const {
    const int64_t first_value = head * op_.value_size + first_of_head;
    const int64_t first_key = head / op_.group_heads() * op_.key_size;
    AdvanceTask task{.delta = op_.is_delta(),
                     .key_size = op_.key_size,
                     .width = std::min(kStripValues, op_.value_size - first_of_head),
                     .skip = op_.is_delta() ? 0 : weight(args_, RecurrentOp::kSkip)[head],
                     .from = offset_or_null(sequence.from, first_value * op_.key_size),
                     .to = sequence.to + first_value * op_.key_size};
    if (task.from == nullptr) {
      std::fill_n(task.to, task.width * task.key_size, 0.0F);
      task.from = task.to;
    }
    for (int64_t row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      task.decay = std::exp(steps(row)[head].log_decay);
      task.strength = steps(row)[head].strength;
      task.query = channels(row) + op_.first_query() + first_key;
      task.key = channels(row) + op_.first_key() + first_key;
      task.value = channels(row) + op_.first_value() + first_value;
      task.y = y(row) + first_value;
      r_.cores.routines->advance(task);
      task.from = task.to;
    }
  }

  void finish(int64_t row) const {
    float* values = y(row);
    if (sequence_of(row) < 0) {
      std::fill_n(values, op_.values(), 0.0F);
      return;
    }
    const Routines& routines = *r_.cores.routines;
    const auto gate = [&] {
      routines.activate(Activation::silu, x(row), values, op_.values(), values);
    };
    if (!op_.is_delta()) gate();
    for (int64_t first = 0; first < op_.values(); first += op_.norm_size()) {
      routines.rms_norm(values + first, weight(args_, RecurrentOp::kGain) + first % op_.gain_size(),
                        op_.norm_epsilon, op_.norm_size(), values + first);
    }
    if (op_.is_delta()) gate();
  }

  const Recurrent& r_;
  const RecurrentOp& op_;
  const LaunchArgs& args_;
};

}  // namespace

Plan plan_recurrent(const Problem& problem, const InstructionSet& set) {
  const auto op = problem.node.as<RecurrentOp>();
  const Shape& x = problem.inputs[RecurrentOp::kX].shape;
  Recurrent r{.cores = cores_of(problem, set),
              .op = op,
              .rows = x[0],
              .width = x[1],
              .sequences = problem.inputs[RecurrentOp::kSpans].shape[0]};
  const int64_t state_bytes = std::min(r.rows, r.sequences) * op.slot_count() * size_of(DType::f32);
  Plan plan{.microseconds = estimate_microseconds(problem, set, 8.0 * op.key_size,
                                                  2 * static_cast<double>(state_bytes)),
            .summary = text("strips of {} values", kStripValues)};
  r.channels = reserve<float>(plan, r.rows * op.channels());
  r.steps = reserve<HeadStep>(plan, r.rows * op.heads);
  plan.set_parameters(r);
  return plan;
}

void launch_recurrent(const Plan& plan, const LaunchArgs& args) {
  const auto recurrent = plan.parameters<Recurrent>();
  Step(recurrent, args).run();
}

}  // namespace nybble::cpu
