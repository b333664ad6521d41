#include "engine/runner.h"

#include <utility>

#include "engine/profile.h"
#include "engine/step_block.h"

namespace nybble::engine {
namespace {

constexpr int64_t kTokenBytes = sizeof(int32_t);
constexpr int64_t kLogitBytes = sizeof(float);

int64_t vocabulary_of(const Graph& graph) {
  return graph.values[graph.outputs[StepGraph::kLogits]].type.shape.back().factor;
}

}  // namespace

Runner::Runner(Executor executor, std::shared_ptr<Backend> backend, const Capacity& capacity,
               bool pad_decode)
    : executor_(std::move(executor)),
      backend_(std::move(backend)),
      capacity_(capacity),
      pad_decode_(pad_decode),
      vocabulary_(vocabulary_of(executor_.graph())),
      stream_(backend_->make_stream()),
      logits_(backend_->allocate(capacity.logit_rows * vocabulary_ * kLogitBytes)) {
  const StepShape largest = largest_shape(capacity);
  executor_.allocate_state({.paged = capacity.pages, .windowed = capacity.pages});
  executor_.reserve(largest.sizes());
  const int64_t input_bytes = StepBlock(largest).bytes();
  for (Slot& slot : slots_) {
    slot.host_inputs = backend_->allocate_staging(input_bytes);
    slot.inputs = backend_->allocate(input_bytes);
    slot.tokens = backend_->allocate(capacity.logit_rows * kTokenBytes);
    slot.host_tokens = backend_->allocate_staging(capacity.logit_rows * kTokenBytes);
    slot.done = backend_->make_event();
    slot.done->mark(stream_.get());
  }
}

int64_t Runner::buffer_bytes(const Capacity& capacity, int64_t vocabulary) {
  const int64_t slot_bytes =
      StepBlock(largest_shape(capacity)).bytes() + capacity.logit_rows * kTokenBytes;
  return capacity.logit_rows * vocabulary * kLogitBytes + 2 * slot_bytes;
}

int Runner::launch(const Step& step) {
  const StepShape shape = shape_of(step, capacity_, pad_decode_);
  const Sizes sizes = shape.sizes();
  const Addresses addresses = upload(step, shape);
  Slot& slot = slots_.at(current_);
  if (is_decode(step)) {
    std::unique_ptr<Recording>& recording = slot.recordings[sizes];
    if (!recording) recording = executor_.record(sizes, addresses);
    recording->replay(stream_.get());
  } else {
    executor_.run(sizes, addresses, stream_.get());
  }
  backend_->copy(slot.host_tokens.get(), slot.tokens.get(), shape.logit_rows * kTokenBytes,
                 stream_.get());
  slot.done->mark(stream_.get());
  return current_;
}

std::span<const int32_t> Runner::tokens(int slot) {
  slots_.at(slot).done->wait();
  return {reinterpret_cast<const int32_t*>(slots_.at(slot).host_tokens.get()),
          static_cast<size_t>(capacity_.logit_rows)};
}

void Runner::read_logits(int64_t rows, float* logits) {
  backend_->copy(logits, logits_.get(), rows * vocabulary_ * kLogitBytes, stream_.get());
  backend_->synchronize(stream_.get());
}

std::vector<OpTime> Runner::profile(const Step& step) {
  const StepShape shape = shape_of(step, capacity_, pad_decode_);
  return profile_run(executor_, *backend_, shape.sizes(), upload(step, shape), std::ssize(step),
                     stream_.get());
}

Addresses Runner::upload(const Step& step, const StepShape& shape) {
  const Slot& earlier = slots_.at(current_);
  current_ = 1 - current_;
  const Slot& slot = slots_.at(current_);

  const StepBlock block(shape);
  slot.done->wait();  // The device may not yet have read the slot's last inputs.
  block.write(step, slot.host_inputs.get());
  backend_->copy(slot.inputs.get(), slot.host_inputs.get(), block.bytes(), stream_.get());

  Addresses addresses{.outputs = {logits_.get(), slot.tokens.get()}};
  for (int input = 0; input < StepBlock::kInputs; ++input) {
    addresses.inputs.push_back(slot.inputs.get() + block.offset(input));
  }
  addresses.inputs.push_back(earlier.tokens.get());
  return addresses;
}

}  // namespace nybble::engine
