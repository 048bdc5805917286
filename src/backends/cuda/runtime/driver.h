#pragma once

#include <cuda.h>

#include "backends/cuda/runtime/library.h"
#include "core/stream.h"
#include "core/text.h"

namespace rabbet::detail::cuda {

const Library& driver();
void check(CUresult result, const char* call);

#define RABBET_CU(function, ...) RABBET_CHECKED(driver, function, __VA_ARGS__)

/// "libnvrtc.so.13": a library that is versioned with the toolkit.
inline std::string toolkit_soname(std::string_view name) { return cat("lib", name, ".so.", CUDA_VERSION / 1000); }

inline CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

/// Makes a context current. Another that the caller had made current comes back afterwards.
class ContextScope : Immovable {
 public:
  explicit ContextScope(CUcontext context) {
    RABBET_SYMBOL(driver, cuCtxGetCurrent)(&previous_);
    if (previous_ == context) {
      previous_ = nullptr;
    } else {
      RABBET_SYMBOL(driver, cuCtxSetCurrent)(context);  // if this fails, so does the call that needs it
    }
  }
  ~ContextScope() {
    if (previous_ != nullptr) RABBET_SYMBOL(driver, cuCtxSetCurrent)(previous_);
  }

 private:
  CUcontext previous_ = nullptr;
};

}  // namespace rabbet::detail::cuda
