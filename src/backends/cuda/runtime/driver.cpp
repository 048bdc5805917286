#include "backends/cuda/runtime/driver.h"

#include "backends/cuda/backend.h"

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

std::string driver_version() {
  try {
    driver().symbol("cuInit");
  } catch (const Error& error) {
    fail("no NVIDIA driver was found (", error.what(), ')');
  }
  int version = 0;
  RABBET_CU(cuDriverGetVersion, &version);
  const std::string text = cat(version / 1000, '.', version % 1000 / 10);
  if (version / 1000 < CUDA_VERSION / 1000) {
    fail("the NVIDIA driver supports CUDA ", text, ", but this build needs ", CUDA_VERSION / 1000, ".0 or later");
  }
  RABBET_CU(cuInit, 0);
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

}  // namespace rabbet::detail::cuda
