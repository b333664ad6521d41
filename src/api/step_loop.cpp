#include "nybble/step_loop.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <iterator>
#include <mutex>
#include <thread>
#include <utility>

#include "api/llm_access.h"
#include "core/error.h"

namespace nybble {

struct StepLoop::State {
  explicit State(engine::Engine& engine) : descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    require(descriptor >= 0, "the step loop needs a file descriptor, and none is left");
    thread = std::jthread([this, &engine](const std::stop_token& stop) { run(engine, stop); });
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    thread = {};
    close(descriptor);
  }

  void run(engine::Engine& engine, const std::stop_token& stop) {
    try {
      int64_t computed = engine.stats().computed_tokens;
      while (engine.wait_for_work(stop)) {
        std::vector<NewToken> tokens = engine.step();
        const int64_t before = std::exchange(computed, engine.stats().computed_tokens);
        const std::scoped_lock lock(mutex);
        if (computed != before) news.step_tokens.push_back(computed - before);
        std::ranges::move(tokens, std::back_inserter(news.tokens));
        if (!news.tokens.empty() || !news.step_tokens.empty()) eventfd_write(descriptor, 1);
      }
    } catch (...) {
      const std::scoped_lock lock(mutex);
      failure = std::current_exception();
      eventfd_write(descriptor, 1);
    }
  }

  int descriptor;
  std::mutex mutex;
  StepNews news;
  std::exception_ptr failure;
  std::jthread thread;
};

StepLoop::StepLoop(LLM& llm) : state_(std::make_unique<State>(engine_of(llm))) {}

StepLoop::~StepLoop() = default;

int StepLoop::descriptor() const { return state_->descriptor; }

StepNews StepLoop::take() {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->failure) {
    eventfd_t ignored = 0;
    eventfd_read(state_->descriptor, &ignored);
  } else if (state_->news.tokens.empty()) {
    std::rethrow_exception(state_->failure);
  }
  return std::exchange(state_->news, {});
}

}  // namespace nybble
