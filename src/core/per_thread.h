#pragma once

#include <utility>

namespace rabbet::detail {

/// This thread's T, one for each Tag. A plain thread_local would be gone before the destructors of the caller's statics
/// run, and those may still use tensors. This one is made again for them, and then never freed.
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
    if (!ended) thread_local const Cleanup cleanup;
  }
  return *value;
}

}  // namespace rabbet::detail
