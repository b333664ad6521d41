#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "runtime/communicator.h"

namespace nybble::ranks {

constexpr double kStartSeconds = 600;  // For all ranks to join; some may be downloading the model.

// This process in its MPI job, which is also the communicator of CPUs. A rank sleeps while it waits
// for the others, and ends the job if they keep it waiting longer than the timeout.
class World final : public Communicator {
 public:
  World(const std::string& mpi_library, double timeout_seconds);
  ~World() override;

  int rank() const;
  int size() const;
  // Among the ranks of this machine.
  int local_rank() const;
  int local_size() const;

  void sum(const void* x, void* total, int64_t count, DType dtype, Stream stream) override;
  void gather(void* parts, int64_t part_bytes, Stream stream) override;

  void barrier();
  void broadcast(std::string& bytes, int root);
  // Replaces each value with its least over the ranks.
  void minimize(std::span<int64_t> values);
  void leave();
  // Has the launcher kill every rank. A mere exit would leave a stalled one where it is.
  [[noreturn]] void end_job() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nybble::ranks
