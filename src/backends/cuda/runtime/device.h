#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/runtime/stream.h"
#include "core/device.h"

namespace rabbet::detail::cuda {

/// One GPU, in its primary context, which is the one that the CUDA runtime uses too.
class CudaDevice final : public DeviceImpl {
 public:
  CudaDevice(int index, CUdevice handle);

  /// Made on first use: it takes hundreds of megabytes, and listing the devices needs none.
  CUcontext context();
  /// What its code is compiled for. Under RABBET_MAX_ARCH, the properties give a lower compute capability.
  int architecture() const { return architecture_; }

  std::shared_ptr<StreamImpl> lease_stream() override;
  std::shared_ptr<StreamImpl> wrap_stream(void* native) override;
  void check_address(const void* begin, size_t bytes) override;

 private:
  CUdevice handle_;
  int architecture_;
  std::once_flag context_made_;
  CUcontext context_ = nullptr;

  std::mutex streams_mutex_;
  std::vector<std::unique_ptr<CudaStream>> streams_;
  std::vector<CudaStream*> idle_streams_;
};

/// The GPU of this thread's context, or else one that Rabbet has a context on, or else the first.
DeviceImpl& device_in_use();

inline int architecture_of(const DeviceImpl& device) { return static_cast<const CudaDevice&>(device).architecture(); }
inline CUcontext context_of(DeviceImpl& device) { return static_cast<CudaDevice&>(device).context(); }

}  // namespace rabbet::detail::cuda
