#pragma once

// What an LLM and its ranks say to each other. Both ends are one build of nybble, so plain values
// travel as their bytes.

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/error.h"
#include "engine/step.h"
#include "nybble/llm.h"
#include "runtime/device.h"

namespace nybble::ranks {

// With what follows each, and what follows Reply::done.
enum class Command : uint8_t {
  open,     // ModelOptions -> rank 0's Device, and the least of the ranks' free bytes
  load,     // The folder, ModelOptions, Capacity -> nothing
  launch,   // A turn, a Step. No reply.
  result,   // A turn -> tokens, Logprobs
  logits,   // A count of rows -> their floats
  profile,  // A Step -> OpTimes
  unload,   // No reply. It also interrupts `open` and `load`.
  beat,     // From rank 0 to the others, while no command comes
  stop,     // The same, once the socket is closed
};

enum class Reply : uint8_t {
  done,
  progress,  // Bytes done, and in all
  failed,    // The reason
  opened,    // In place of `done`, which an interrupted load may have left unread.
};

// The structured bindings stop compiling when a struct gains a field that is not sent.
inline auto fields_of(engine::Adjustment& x) {
  auto& [penalties, edits, newest, mask] = x;
  return std::tie(penalties, edits, newest, mask);
}

inline auto fields_of(engine::Span& x) {
  auto& [request, admission, first_position, ids, pages, window_pages, read_slot, write_slot,
         leaves_snapshot, logit_rows, answers, settings, adjustment, logprobs, scored_ids,
         prompt_logprobs] = x;
  return std::tie(request, admission, first_position, ids, pages, window_pages, read_slot,
                  write_slot, leaves_snapshot, logit_rows, answers, settings, adjustment, logprobs,
                  scored_ids, prompt_logprobs);
}

inline auto fields_of(Logprobs& x) {
  auto& [logprob, rank, top] = x;
  return std::tie(logprob, rank, top);
}

inline auto fields_of(OpTime& x) {
  return std::tie(x.name, x.op, x.kernel, x.microseconds, x.experts_used);
}

inline auto fields_of(BarredKernels& x) { return std::tie(x.pattern, x.reason); }

inline auto fields_of(Device& x) {
  return std::tie(x.kind, x.name, x.architecture, x.instruction_sets, x.processors,
                  x.shared_bytes_per_block, x.memory_bytes, x.bytes_per_second, x.flops_per_second,
                  x.barred);
}

inline auto fields_of(KernelOptions& x) {
  return std::tie(x.forced, x.excluded, x.log, x.moe_overlap, x.target);
}

// The rest goes into the Capacity, or stays with the caller.
inline auto fields_of(ModelOptions& x) {
  return std::tie(x.device, x.threads, x.quantize, x.only_experts, x.activations, x.kv_cache_dtype,
                  x.random_weights, x.kernels, x.tensor_parallel_size, x.expert_parallel);
}

template <class A, class B>
auto fields_of(std::pair<A, B>& x) {
  return std::tie(x.first, x.second);
}

class Message {
 public:
  Message() = default;
  template <class... Values>
  static Message of(const Values&... values) {
    Message message;
    (message.put(values), ...);
    return message;
  }

  std::string& bytes() { return bytes_; }
  const std::string& bytes() const { return bytes_; }

  // The values, in the order that they were given.
  template <class T>
  T take() {
    T value{};
    get(value);
    return value;
  }

 private:
  template <class T>
  static constexpr bool kIsList = requires(T list) { list.resize(0); };
  template <class T>
  static constexpr bool kMayBeEmpty = requires(T maybe) { maybe.reset(); };

  template <class T>
  void put(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (kIsList<T>) {
      put(value.size());
      if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
        bytes_.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
      } else {
        for (const auto& item : value) put(item);
      }
    } else if constexpr (kMayBeEmpty<T>) {
      put(static_cast<bool>(value));
      if (value) put(*value);
    } else {
      std::apply([&](const auto&... field) { (put(field), ...); },
                 fields_of(const_cast<T&>(value)));
    }
  }

  template <class T>
  void get(T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      read(&value, sizeof value);
    } else if constexpr (kIsList<T>) {
      value.resize(take<size_t>());
      if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
        read(value.data(), value.size() * sizeof value[0]);
      } else {
        for (auto& item : value) get(item);
      }
    } else if constexpr (kMayBeEmpty<T>) {
      if (take<bool>()) get_present(value);
    } else {
      std::apply([&](auto&... field) { (get(field), ...); }, fields_of(value));
    }
  }

  template <class T>
  void get_present(std::optional<T>& value) {
    value = take<T>();
  }
  template <class T>
  void get_present(std::shared_ptr<const T>& value) {
    value = std::make_shared<const T>(take<T>());
  }

  void read(void* to, size_t size) {
    require(size <= bytes_.size() - taken_, "the ranks must all run one version of nybble");
    taken_ += bytes_.copy(static_cast<char*>(to), size, taken_);
  }

  std::string bytes_;
  size_t taken_ = 0;
};

}  // namespace nybble::ranks
