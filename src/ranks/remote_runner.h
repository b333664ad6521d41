#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "engine/step_runner.h"
#include "ranks/channel.h"

namespace nybble::ranks {

// Runs an engine's steps on the ranks. Call `open`, then `load`.
class RemoteRunner final : public engine::StepRunner {
 public:
  struct Devices {
    Device device;           // Rank 0's.
    int64_t free_bytes = 0;  // The least that any rank may take.
  };

  explicit RemoteRunner(const ModelOptions& options);
  RemoteRunner(const RemoteRunner&) = delete;
  RemoteRunner& operator=(const RemoteRunner&) = delete;
  ~RemoteRunner() override;

  Devices open(const ModelOptions& options);
  void load(const std::string& folder, const ModelOptions& options,
            const engine::Capacity& capacity);
  // Calls `report` with the reason, on the returned thread, if the ranks end.
  std::jthread watch(std::function<void(const std::string&)> report) const;

  int launch(const engine::Step& step) override;
  engine::StepResult result(int turn) override;
  void read_logits(int64_t rows, float* logits) override;
  std::vector<OpTime> profile(const engine::Step& step) override;

 private:
  void send(const Message& command) const;
  Message await(Reply wanted, double seconds, const ModelOptions& options = {}) const;
  std::string reason_for_loss() const;

  std::function<RankConnection()> connect_;  // May own the ranks.
  RankConnection connection_;
  double patience_seconds_;
  Channel channel_;
  int turn_ = 0;
  std::vector<int32_t> tokens_;
};

}  // namespace nybble::ranks
