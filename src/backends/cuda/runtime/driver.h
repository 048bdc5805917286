#pragma once

#include <cuda.h>

#include "backends/cuda/runtime/library.h"
#include "core/stream.h"
#include "core/text.h"

namespace rabbet::detail::cuda {

const Library& driver();
void check(CUresult result, const char* call);

#define RABBET_CU(function, ...) RABBET_CHECKED(driver, function, __VA_ARGS__)

/// The latest CUDA that the driver runs, such as 12040 for 12.4. 0 without a driver.
int driver_cuda_version();

inline CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

/// Makes a context current for launches. What was current before, or nothing, comes back afterwards: the CUDA runtime,
/// and so torch, takes the current context's device for its own.
class LaunchScope : Immovable {
 public:
  explicit LaunchScope(CUcontext context) : context_(context) {
    RABBET_SYMBOL(driver, cuCtxGetCurrent)(&previous_);
    if (previous_ != context) RABBET_SYMBOL(driver, cuCtxSetCurrent)(context);  // if this fails, so does the next call
  }
  ~LaunchScope() {
    if (previous_ != context_) RABBET_SYMBOL(driver, cuCtxSetCurrent)(previous_);
  }

 private:
  CUcontext context_;
  CUcontext previous_ = nullptr;
};

/// The same for any work. While a thread captures a graph in CUDA's default mode, as torch does, an allocation or a
/// wait anywhere in the process would fail and spoil that capture. Rabbet's never touch a capturing stream.
class ContextScope : LaunchScope {
 public:
  explicit ContextScope(CUcontext context) : LaunchScope(context) { exchange_mode(); }
  ~ContextScope() { exchange_mode(); }

 private:
  void exchange_mode() { RABBET_SYMBOL(driver, cuThreadExchangeStreamCaptureMode)(&mode_); }

  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Destroys a handle in its context.
template <class Handle>
struct ContextDeleter {
  CUcontext context;
  CUresult (*destroy)(Handle);

  void operator()(Handle handle) const {
    const ContextScope scope(context);
    destroy(handle);
  }
};

template <class Handle>
using OwnedInContext = std::unique_ptr<std::remove_pointer_t<Handle>, ContextDeleter<Handle>>;

}  // namespace rabbet::detail::cuda
