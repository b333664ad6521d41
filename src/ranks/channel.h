#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ranks/message.h"

namespace nybble::ranks {

// Whole messages over a borrowed stream socket. Once a wait has outlasted its limit, the channel is
// closed for good.
class Channel {
 public:
  Channel(int descriptor, double limit_seconds)
      : descriptor_(descriptor), limit_seconds_(limit_seconds) {}

  // False if the channel is closed.
  bool send(const Message& message) const;
  // Empty if the channel is closed.
  std::optional<Message> receive() const;

  // Whether a message, or the end of them, has come within this time. A signal calls `on_signal`.
  bool has_news(double seconds, const std::function<void()>& on_signal = {}) const;
  // Whether the other end has gone within this time.
  bool is_closed(double seconds) const;
  void close() const;

 private:
  bool wait_for(int16_t events, double seconds, const std::function<void()>& on_signal = {}) const;
  template <class Byte, class Move>
  bool transfer(Byte* data, size_t size, int16_t events, const Move& move) const;

  int descriptor_;
  double limit_seconds_;
};

}  // namespace nybble::ranks
