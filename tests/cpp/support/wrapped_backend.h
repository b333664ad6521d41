#pragma once

#include <memory>
#include <utility>

#include "runtime/backend.h"

namespace nybble::test {

// Passes everything on to another back end. Tests override what they want to watch or break.
class WrappedBackend : public Backend {
 public:
  explicit WrappedBackend(std::shared_ptr<Backend> inner) : inner_(std::move(inner)) {}

  const Device& device() const override { return inner_->device(); }
  int64_t free_bytes() const override { return inner_->free_bytes(); }
  Launch find_launch(std::string_view kernel) const override { return inner_->find_launch(kernel); }
  void run(Launch launch, const Plan& plan, const LaunchArgs& args) override {
    inner_->run(launch, plan, args);
  }
  Memory allocate(int64_t bytes) override {
    ++allocations;
    return inner_->allocate(bytes);
  }
  Memory allocate_staging(int64_t bytes) override { return inner_->allocate_staging(bytes); }
  std::shared_ptr<void> make_stream() override { return inner_->make_stream(); }
  std::unique_ptr<Event> make_event() override { return inner_->make_event(); }
  void copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    inner_->copy(to, from, bytes, stream);
  }
  void fill(void* to, uint8_t byte, int64_t bytes, Stream stream) override {
    inner_->fill(to, byte, bytes, stream);
  }
  void synchronize(Stream stream) override { inner_->synchronize(stream); }
  std::unique_ptr<Recording> record(std::function<void(Stream)> enqueue) override {
    return inner_->record(std::move(enqueue));
  }
  double measure_read_bytes_per_second() override {
    return inner_->measure_read_bytes_per_second();
  }

  int allocations = 0;

 private:
  std::shared_ptr<Backend> inner_;
};

}  // namespace nybble::test
