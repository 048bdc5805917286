#include "backends/cuda/runtime/device.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <map>

#include "backends/cuda/backend.h"
#include "core/text.h"

namespace rabbet::detail::cuda {
namespace {

std::atomic<int> latest_in_use = 0;

DeviceProperties properties_of(CUdevice device) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    RABBET_CU(cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  std::array<char, 256> name{};
  RABBET_CU(cuDeviceGetName, name.data(), name.size() - 1, device);
  size_t memory = 0;
  RABBET_CU(cuDeviceTotalMem, &memory, device);
  return {
      .model = name.data(),
      .memory_bytes = memory,
      .processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .compute_capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .warp_size = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
      .max_threads_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
      .max_threads_per_processor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .max_block = {attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X), attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y),
                    attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)},
      .max_grid = {attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X), attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y),
                   attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)},
      .max_shared_bytes_per_block =
          static_cast<size_t>(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)),
      .l2_bytes = static_cast<size_t>(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)),
  };
}

/// RABBET_MAX_ARCH makes a card pass for an older one.
DeviceProperties limited(DeviceProperties properties) {
  const char* setting = std::getenv("RABBET_MAX_ARCH");
  if (setting == nullptr || *setting == 0) return properties;
  const std::string_view text(setting);
  const char* const end = setting + text.size();
  int most = 0;
  if (!text.starts_with("sm_") || std::from_chars(setting + 3, end, most).ptr != end || most < 50)
    fail("RABBET_MAX_ARCH is '", text, "', but must name an architecture, such as sm_80");
  if (most >= properties.compute_capability) return properties;
  if (most == 90) fail("RABBET_MAX_ARCH is sm_90, whose wgmma no later card has");
  const auto shared_bytes = static_cast<size_t>(Target::gpu(most).shared_bytes_per_sm - (most >= 80 ? 1024 : 0));
  if (shared_bytes > properties.max_shared_bytes_per_block)
    fail("RABBET_MAX_ARCH is ", text, ", which has more shared memory than ", properties.model);
  properties.model += cat(" as ", text);
  properties.compute_capability = most;
  properties.max_shared_bytes_per_block = shared_bytes;
  return properties;
}

class DeviceMemory final : public MemorySource {
 public:
  explicit DeviceMemory(CudaDevice& device) : device_(device) {}

  std::byte* acquire(size_t bytes) override {
    const ContextScope scope(device_.context());
    CUdeviceptr region = 0;
    const CUresult result = RABBET_SYMBOL(driver, cuMemAlloc)(&region, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "cuMemAlloc");
    return reinterpret_cast<std::byte*>(region);  // NOLINT(performance-no-int-to-ptr): addressing is unified
  }

  void release(std::byte* region) noexcept override {
    const ContextScope scope(device_.context());
    RABBET_SYMBOL(driver, cuMemFree)(device_pointer(region));
  }

 private:
  CudaDevice& device_;
};

}  // namespace

CudaDevice::CudaDevice(int index, CUdevice handle)
    : DeviceImpl(DeviceKind::cuda, index, limited(properties_of(handle)), std::make_unique<DeviceMemory>(*this)),
      handle_(handle),
      architecture_(properties_of(handle).compute_capability) {}

CUcontext CudaDevice::context() {
  std::call_once(context_made_, [this] {
    RABBET_CU(cuDevicePrimaryCtxRetain, &context_, handle_);
    latest_in_use = index();
  });
  return context_;
}

std::shared_ptr<StreamImpl> CudaDevice::lease_stream() {
  std::unique_lock lock(streams_mutex_);
  idle_streams_.reserve(streams_.size() + 1);  // so that handing one back cannot fail
  const auto clean = std::ranges::find_if(idle_streams_, &CudaStream::recycle);
  CudaStream* stream =
      clean != idle_streams_.end() ? *clean : streams_.emplace_back(std::make_unique<CudaStream>(*this)).get();
  std::erase(idle_streams_, stream);
  lock.unlock();
  return {stream, [this](CudaStream* released) {
            const bool may_be_busy = released->is_captured();  // so no other user may have its memory
            released->stop_borrowing();
            if (may_be_busy) return;
            const std::scoped_lock relock(streams_mutex_);
            idle_streams_.push_back(released);
          }};
}

std::shared_ptr<StreamImpl> CudaDevice::wrap_stream(void* native) {
  const ContextScope scope(context());
  auto* const handle = static_cast<CUstream>(native);
  if (handle == CU_STREAM_PER_THREAD) fail("Stream::wrap: cudaStreamPerThread names another stream on each thread");
  CUcontext owner = nullptr;
  RABBET_CU(cuStreamGetCtx, handle, &owner);
  if (owner != context()) fail("Stream::wrap: the stream does not belong to the primary context of ", name());
  std::shared_ptr<StreamImpl> stream = lease_stream();
  static_cast<CudaStream&>(*stream).borrow(handle);
  return stream;
}

void CudaDevice::check_address(const void* begin, size_t bytes) {
  const ContextScope scope(context());
  for (const char* address : {static_cast<const char*>(begin), static_cast<const char*>(begin) + bytes - 1}) {
    unsigned type = 0;
    int ordinal = -1;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    std::array<void*, 2> values{&type, &ordinal};
    RABBET_CU(cuPointerGetAttributes, attributes.size(), attributes.data(), values.data(), device_pointer(address));
    if (type == CU_MEMORYTYPE_HOST || (type == CU_MEMORYTYPE_DEVICE && ordinal == index())) continue;
    fail("wrap: the ", address == begin ? "first" : "last", " element is not in memory of ", name());
  }
}

DeviceImpl& device_in_use() {
  CUcontext current = nullptr;
  CUdevice index = latest_in_use;
  RABBET_CU(cuCtxGetCurrent, &current);
  if (current != nullptr) RABBET_CU(cuCtxGetDevice, &index);
  return device(index);
}

DeviceImpl& device(int index) {
  if (index < 0 || index >= device_count()) {
    try {
      driver_version();
    } catch (const Error& error) {
      fail("cannot use cuda:", index, ": ", error.what());
    }
    fail("cannot use cuda:", index, ": this machine has ", device_count(), device_count() == 1 ? " GPU" : " GPUs");
  }
  static std::mutex mutex;
  static auto* const devices = new std::map<int, CudaDevice*>;
  const std::scoped_lock lock(mutex);
  CudaDevice*& found = (*devices)[index];
  if (found == nullptr) {
    CUdevice handle = 0;
    RABBET_CU(cuDeviceGet, &handle, index);
    found = new CudaDevice(index, handle);
  }
  return *found;
}

}  // namespace rabbet::detail::cuda
