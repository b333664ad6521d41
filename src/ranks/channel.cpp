#include "ranks/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

namespace nybble::ranks {

bool Channel::wait_for(int16_t events, double seconds,
                       const std::function<void()>& on_signal) const {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::duration<double, std::milli>(1e3 * seconds);
  pollfd watched{.fd = descriptor_, .events = events};
  while (true) {
    const std::chrono::duration<double, std::milli> left = end - Clock::now();
    const int ready = poll(&watched, 1, static_cast<int>(std::max(left.count(), 0.0)));
    if (ready >= 0 || errno != EINTR) return ready > 0;
    if (on_signal) on_signal();
  }
}

template <class Byte, class Move>
bool Channel::transfer(Byte* data, size_t size, int16_t events, const Move& move) const {
  while (size > 0) {
    const ssize_t moved = move(descriptor_, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (moved > 0) {
      data += moved;
      size -= moved;
    } else if (moved == 0 || errno != EAGAIN || !wait_for(events, limit_seconds_)) {
      close();
      return false;
    }
  }
  return true;
}

bool Channel::send(const Message& message) const {
  const Message framed = Message::of(message.bytes());
  return transfer(framed.bytes().data(), framed.bytes().size(), POLLOUT, ::send);
}

std::optional<Message> Channel::receive() const {
  size_t size = 0;
  if (!transfer(reinterpret_cast<char*>(&size), sizeof size, POLLIN, ::recv)) return {};
  Message message;
  message.bytes().resize(size);
  if (!transfer(message.bytes().data(), size, POLLIN, ::recv)) return {};
  return message;
}

bool Channel::has_news(double seconds, const std::function<void()>& on_signal) const {
  return wait_for(POLLIN, seconds, on_signal);
}

bool Channel::is_closed(double seconds) const { return wait_for(POLLRDHUP, seconds); }

void Channel::close() const { shutdown(descriptor_, SHUT_RDWR); }

}  // namespace nybble::ranks
