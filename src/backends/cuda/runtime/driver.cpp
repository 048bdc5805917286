#include "backends/cuda/runtime/driver.h"

#include "backends/cuda/backend.h"
#include "backends/cuda/runtime/toolkit.h"

namespace rabbet::detail::cuda {

const Library& driver() {
  static const auto* const library = new Library("libcuda.so.1");
  return *library;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  RABBET_SYMBOL(driver, cuGetErrorString)(result, &text);
  const std::string message = cat(call, ": ", text != nullptr ? text : "unknown error");
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw Error(message);
}

int driver_cuda_version() {
  static const int version = [] {
    int found = 0;
    if (driver().is_loaded()) RABBET_SYMBOL(driver, cuDriverGetVersion)(&found);
    return found;
  }();
  return version;
}

std::string driver_version() {
  if (!driver().is_loaded()) fail("no NVIDIA driver was found (", driver().failure(), ')');
  const CUresult result = RABBET_SYMBOL(driver, cuInit)(0);
  if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH) {
    fail("the NVIDIA driver does not start (error ", static_cast<int>(result), "). ",
         result == CUDA_ERROR_NOT_INITIALIZED ? "CUDA does not survive a fork: start the process with spawn."
                                              : "Its library and its kernel module differ: restart the machine.");
  }
  check(result, "the NVIDIA driver does not start");
  const int version = driver_cuda_version();
  const std::string text = cat(version / 1000, '.', version % 1000 / 10);
  if (version / 1000 < oldest_cuda)
    fail("the NVIDIA driver supports CUDA ", text, ", but Rabbet needs 12.0 or later. Install driver 525 or later.");
  return text;
}

int device_count() {
  static const int count = [] {
    int found = 0;
    try {
      driver_version();
      RABBET_CU(cuDeviceGetCount, &found);
    } catch (const Error&) {
      return 0;
    }
    return found;
  }();
  return count;
}

bool may_have_gpu() {
  if (!driver().is_loaded()) return false;
  const CUresult result = RABBET_SYMBOL(driver, cuInit)(0);
  return result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_STUB_LIBRARY;
}

}  // namespace rabbet::detail::cuda
