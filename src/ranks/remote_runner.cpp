#include "ranks/remote_runner.h"

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

#include "ranks/world.h"

namespace nybble::ranks {
namespace {

constexpr double kWatchSeconds = 0.05;

std::mutex connections_mutex;
std::set<int> connections_in_use;

}  // namespace

// The ranks time each other, and are fed by each collective. This end sees only whole steps, so its
// own limit is a last resort, for when all of them have stopped.
RemoteRunner::RemoteRunner(const ModelOptions& options)
    : connect_(options.connect_ranks),
      connection_(connect_()),
      patience_seconds_(2 * connection_.timeout_seconds),
      channel_(connection_.descriptor, patience_seconds_) {
  const std::scoped_lock lock(connections_mutex);
  require(connections_in_use.insert(connection_.descriptor).second,
          "these ranks already hold a model; delete it before loading another");
}

RemoteRunner::~RemoteRunner() {
  channel_.send(Message::of(Command::unload));
  const std::scoped_lock lock(connections_mutex);
  connections_in_use.erase(connection_.descriptor);
}

RemoteRunner::Devices RemoteRunner::open(const ModelOptions& options) {
  send(Message::of(Command::open, options));
  Message reply = await(Reply::opened, kStartSeconds + patience_seconds_, options);
  return {reply.take<Device>(), reply.take<int64_t>()};
}

void RemoteRunner::load(const std::string& folder, const ModelOptions& options,
                        const engine::Capacity& capacity) {
  send(Message::of(Command::load, std::filesystem::absolute(folder).string(), options, capacity));
  await(Reply::done, patience_seconds_, options);
}

std::jthread RemoteRunner::watch(std::function<void(const std::string&)> report) const {
  return std::jthread([this, report = std::move(report)](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (channel_.is_closed(kWatchSeconds)) return report(reason_for_loss());
    }
  });
}

int RemoteRunner::launch(const engine::Step& step) {
  turn_ = 1 - turn_;
  send(Message::of(Command::launch, turn_, step));
  return turn_;
}

engine::StepResult RemoteRunner::result(int turn) {
  send(Message::of(Command::result, turn));
  Message reply = await(Reply::done, patience_seconds_);
  tokens_ = reply.take<std::vector<int32_t>>();
  return {.tokens = tokens_, .logprobs = reply.take<std::vector<Logprobs>>()};
}

void RemoteRunner::read_logits(int64_t rows, float* logits) {
  send(Message::of(Command::logits, rows));
  std::ranges::copy(await(Reply::done, patience_seconds_).take<std::vector<float>>(), logits);
}

std::vector<OpTime> RemoteRunner::profile(const engine::Step& step) {
  send(Message::of(Command::profile, step));
  return await(Reply::done, patience_seconds_).take<std::vector<OpTime>>();
}

void RemoteRunner::send(const Message& command) const {
  if (!channel_.send(command)) throw Error(reason_for_loss());
}

Message RemoteRunner::await(Reply wanted, double seconds, const ModelOptions& options) const {
  std::pair<int64_t, int64_t> bytes{0, 1};
  const auto report = [&] {
    if (options.progress) options.progress(bytes.first, bytes.second);
  };
  while (true) {
    if (!channel_.has_news(seconds, report)) channel_.close();
    std::optional<Message> reply = channel_.receive();
    if (!reply) throw Error(reason_for_loss());
    const auto kind = reply->take<Reply>();
    if (kind == wanted) return std::move(*reply);
    if (kind == Reply::failed) throw Error(reply->take<std::string>());
    if (kind != Reply::progress || wanted == Reply::opened) continue;
    bytes = reply->take<decltype(bytes)>();
    report();
  }
}

std::string RemoteRunner::reason_for_loss() const {
  return text("a rank has died, or stalled for longer than the rank_timeout of {} s",
              connection_.timeout_seconds);
}

}  // namespace nybble::ranks
