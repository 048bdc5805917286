#pragma once

#include <pthread.h>

#include <optional>
#include <utility>

namespace rabbet::detail {

/// This thread's T, one for each Tag. A plain thread_local would be gone before the destructors of the caller's statics
/// run, and those may still use tensors. This one is made again for them.
template <class T, class Tag>
T& per_thread() {
  thread_local T* value = nullptr;
  thread_local bool ended = false;
  struct Cleanup {
    ~Cleanup() {
      ended = true;
      delete std::exchange(value, nullptr);
    }
  };
  if (value == nullptr) [[unlikely]] {
    value = new T;
    if (!ended) {
      thread_local const Cleanup cleanup;
    } else {
      // A key's destructor runs after those of a thread's thread_locals, and not at all when the process exits.
      static const auto key = []() -> std::optional<pthread_key_t> {
        pthread_key_t made{};
        if (pthread_key_create(&made, [](void* /*unused*/) { const Cleanup cleanup; }) != 0) return std::nullopt;
        return made;
      }();
      if (key) pthread_setspecific(*key, value);
    }
  }
  return *value;
}

}  // namespace rabbet::detail
