#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/runtime/device.h"

namespace rabbet::detail::cuda {

/// A library's handles. Each is slow to make, and serves one device and one thread at a time. They are never destroyed.
template <class Handle>
class HandlePool : Pinned {
 public:
  HandlePool(Handle (*make)(), void (*set_stream)(Handle, CUstream)) : make_(make), set_stream_(set_stream) {}

  /// A handle, with its device's context current, until the end of the scope.
  class Lease : Pinned {
   public:
    Lease(HandlePool& pool, DeviceImpl& device, CUstream stream)
        : pool_(pool), device_(device), scope_(context_of(device)) {
      std::unique_lock lock(pool.mutex_);
      std::vector<Handle>& idle = pool.idle_.try_emplace(&device).first->second;
      if (idle.empty()) {
        lock.unlock();
        handle_ = pool.make_();
      } else {
        handle_ = idle.back();
        idle.pop_back();
        lock.unlock();
      }
      pool.set_stream_(handle_, stream);  // always, since its last stream may be gone
    }
    ~Lease() {
      const std::scoped_lock lock(pool_.mutex_);
      pool_.idle_.at(&device_).push_back(handle_);
    }
    Handle get() const { return handle_; }

   private:
    HandlePool& pool_;
    DeviceImpl& device_;
    ContextScope scope_;
    Handle handle_;
  };

  /// For calls that launch nothing.
  Lease lease(DeviceImpl& device) { return {*this, device, nullptr}; }
  Lease lease(StreamImpl& stream) { return {*this, stream.device(), as_cuda(stream).handle()}; }

 private:
  Handle (*make_)();
  void (*set_stream_)(Handle, CUstream);
  std::mutex mutex_;
  std::map<const DeviceImpl*, std::vector<Handle>> idle_;
};

}  // namespace rabbet::detail::cuda
