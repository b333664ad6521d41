#include "engine/runner.h"

#include <utility>

#include "engine/profile.h"
#include "engine/step_block.h"

namespace nybble::engine {
namespace {

constexpr int64_t kTokenBytes = sizeof(int32_t);
constexpr int64_t kLogitBytes = sizeof(float);

}  // namespace

Runner::Runner(Executor executor, const SamplingSetup& setup, bool pad_decode)
    : executor_(std::move(executor)),
      backend_(setup.backend),
      capacity_(setup.capacity),
      pad_decode_(pad_decode),
      vocabulary_(setup.vocabulary),
      stream_(backend_->make_stream()),
      inputs_(*backend_, StepBlock(largest_shape(capacity_)).bytes()),
      logits_(backend_->allocate(capacity_.logit_rows * vocabulary_ * kLogitBytes)),
      adjuster_(setup),
      scorer_(setup) {
  executor_.allocate_state(
      {.paged = capacity_.pages, .windowed = capacity_.window_pages, .fixed = capacity_.slots});
  executor_.reserve(largest_shape(capacity_).sizes());
  for (Turn& turn : turns_) {
    turn.tokens = backend_->allocate(capacity_.logit_rows * kTokenBytes);
    turn.host_tokens = backend_->allocate_staging(capacity_.logit_rows * kTokenBytes);
    turn.done = backend_->make_event();
    turn.done->mark(stream_.get());
  }
}

int64_t Runner::buffer_bytes(const Capacity& capacity, int64_t vocabulary) {
  return capacity.logit_rows * vocabulary * kLogitBytes +
         StepBlock(largest_shape(capacity)).bytes() + Adjuster::device_bytes(capacity, vocabulary);
}

int Runner::launch(const Step& step) {
  const StepShape shape = shape_of(step, capacity_, pad_decode_);
  const Sizes sizes = shape.sizes();
  const Addresses addresses = upload(step, shape);
  Turn& turn = turns_.at(current_);
  if (is_decode(step)) {
    std::unique_ptr<Recording>& recording = turn.recordings[sizes];
    if (!recording) recording = executor_.record(sizes, addresses);
    recording->replay(stream_.get());
  } else {
    executor_.run(sizes, addresses, stream_.get());
  }

  const QueuedStep queued{.step = step,
                          .logit_rows = shape.logit_rows,
                          .turn = current_,
                          .logits = logits_.get(),
                          .settings = addresses.inputs[StepGraph::kSettings],
                          .earlier_tokens = addresses.inputs[StepGraph::kEarlierTokens],
                          .tokens = turn.tokens.get(),
                          .stream = stream_.get()};
  adjuster_.launch(queued);
  scorer_.launch(queued);
  backend_->copy(turn.host_tokens.get(), turn.tokens.get(), shape.logit_rows * kTokenBytes,
                 stream_.get());
  turn.done->mark(stream_.get());
  return current_;
}

StepResult Runner::result(int turn) {
  turns_.at(turn).done->wait();
  return {.tokens = {reinterpret_cast<const int32_t*>(turns_.at(turn).host_tokens.get()),
                     static_cast<size_t>(capacity_.logit_rows)},
          .logprobs = scorer_.read(turn)};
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
  const Turn& earlier = turns_.at(current_);
  current_ = 1 - current_;
  const Turn& turn = turns_.at(current_);

  const StepBlock block(shape);
  turn.done->wait();  // The device may not yet have read the turn's last inputs.
  block.write(step, inputs_.host(current_));
  inputs_.send(current_, block.bytes(), stream_.get());

  Addresses addresses{.outputs = {logits_.get(), turn.tokens.get()}};
  for (int input = 0; input < StepBlock::kInputs; ++input) {
    addresses.inputs.push_back(inputs_.device() + block.offset(input));
  }
  addresses.inputs.push_back(earlier.tokens.get());
  return addresses;
}

}  // namespace nybble::engine
