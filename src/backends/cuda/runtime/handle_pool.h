#pragma once

#include <list>
#include <map>
#include <mutex>

#include "backends/cuda/runtime/device.h"

namespace rabbet::detail::cuda {

/// A library's handles. Each is slow to make, and serves one device and one thread at a time. They are never destroyed.
template <class Handle>
class HandlePool : Immovable {
 public:
  HandlePool(Handle (*make)(), void (*set_stream)(Handle, CUstream)) : make_(make), set_stream_(set_stream) {}

  /// A handle, with its device's context current, until the end of the scope.
  class Lease : Immovable {
   public:
    Lease(HandlePool& pool, DeviceImpl& device, CUstream stream) : Lease(pool, device) {
      if (held_.empty()) held_.push_back(nullptr);
      if (held_.front() == nullptr) held_.front() = pool.make_();
      pool.set_stream_(get(), stream);  // always, since its last stream may be gone
    }
    ~Lease() {
      const std::scoped_lock lock(pool_.mutex_);
      idle_->splice(idle_->begin(), held_);
    }
    Handle get() const { return held_.front(); }

   private:
    /// Once this has run, so will the destructor, even if the other constructor throws.
    Lease(HandlePool& pool, DeviceImpl& device) : pool_(pool), scope_(context_of(device)) {
      const std::scoped_lock lock(pool.mutex_);
      idle_ = &pool.idle_.try_emplace(&device).first->second;
      if (!idle_->empty()) held_.splice(held_.begin(), *idle_, idle_->begin());
    }

    HandlePool& pool_;
    ContextScope scope_;
    std::list<Handle>* idle_ = nullptr;
    std::list<Handle> held_;  ///< A list's node goes back with no allocation.
  };

  /// For calls that launch nothing.
  Lease lease(DeviceImpl& device) { return {*this, device, nullptr}; }
  Lease lease(StreamImpl& stream) { return {*this, stream.device(), as_cuda(stream).handle()}; }

 private:
  Handle (*make_)();
  void (*set_stream_)(Handle, CUstream);
  std::mutex mutex_;
  std::map<const DeviceImpl*, std::list<Handle>> idle_;
};

}  // namespace rabbet::detail::cuda
