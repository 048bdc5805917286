// The device, its memory, and streams that finish their work before they return.
#include "driver.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <ranges>
#include <utility>

#include "machine.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h chose these names
struct CUctx_st {};
struct CUgraph_st {
  struct Node {
    std::function<void()> work;
    std::vector<size_t> after;
  };
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
  std::vector<CUstream> streams;  ///< That capture into it. The first began that.
};
struct CUuserObject_st {
  std::shared_ptr<void> held;
};
struct CUgraphExec_st : CUgraph_st {
  int launches = 0;
};
/// A place in a graph that is being captured.
struct CapturePoint {
  CUgraph capture = nullptr;
  std::vector<size_t> after;
};
struct CUstream_st : CapturePoint {};
struct CUevent_st : CapturePoint {
  uint64_t ticks = 0;
};
// NOLINTEND(readability-identifier-naming)

namespace simulator {
namespace {

constexpr size_t memory_bytes = size_t{8} << 30;

std::recursive_mutex mutex;
CUctx_st primary_context;
thread_local CUcontext current_context = nullptr;
CUresult failure = CUDA_SUCCESS;  // as on a GPU, a kernel's fault spoils the context
auto& memory = *new std::map<u64, std::shared_ptr<u8>>;

int setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : usual;
}

int architecture() { return setting("RABBET_SIMULATOR_ARCH", 90); }

template <class T, class Value>
CUresult give(T* result, Value value) {
  *result = std::move(value);
  return CUDA_SUCCESS;
}

template <class T>
CUresult destroy(T* object) {
  delete object;
  return CUDA_SUCCESS;
}

CUresult reserve(u64& address, size_t bytes, bool on_host) {
  const auto body = [&] {
    const std::shared_ptr<u8> data = bytes <= memory_bytes ? allocate(bytes, on_host) : nullptr;
    address = reinterpret_cast<u64>(data.get());
    if (data) memory[address] = data;
  };
  const CUresult result = call("cuMemAlloc", body);
  return result == CUDA_SUCCESS && address == 0 ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

bool is_capturing(CUstream stream) { return stream > CU_STREAM_PER_THREAD && stream->capture != nullptr; }

/// An order that its edges allow. Every other launch takes the last node that is ready, so that a missing edge shows.
std::vector<std::function<void()>> in_some_order(const CUgraph_st& graph, bool last_first) {
  std::vector<std::function<void()>> steps;
  std::vector<bool> done(graph.nodes.size());
  const std::function<void(size_t)> take = [&](size_t i) {
    if (done[i]) return;
    done[i] = true;
    for (const size_t earlier : graph.nodes[i].after | std::views::reverse) take(earlier);
    steps.push_back(graph.nodes[i].work);
  };
  for (size_t i = 0; i < done.size(); ++i) take(last_first && graph.streams.size() > 1 ? done.size() - 1 - i : i);
  return steps;
}

/// Work that is not a kernel, and so waits for all before it.
CUresult enqueue_in_order(CUstream stream, const std::function<void()>& work) {
  return enqueue(stream, [=] {
    launches.drain();
    ++ticks;
    work();
  });
}

void* checked_range(u64 address, size_t bytes) {
  const Allocation* home = find_allocation(address);
  if (home != nullptr && address + bytes > home->end) fault("a copy or a fill runs past the end of its allocation");
  return reinterpret_cast<void*>(address);
}

template <class T>
CUresult fill(CUdeviceptr to, T value, size_t count, CUstream stream) {
  return enqueue_in_order(stream,
                          [=] { std::fill_n(static_cast<T*>(checked_range(to, count * sizeof(T))), count, value); });
}

}  // namespace

u32 most_shared_bytes() {
  // From the CUDA programming guide's table of compute capabilities.
  const int major = architecture() / 10;
  return (major < 8 ? 64 : architecture() == 80 ? 163 : major == 9 || major == 10 ? 227 : 99) << 10;
}

CUresult call(const char* name, const std::function<void()>& body, CUresult refusal) {
  if (current_context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  const std::scoped_lock lock(mutex);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "simulator: %s: %s\n", name, error.what());
    return refusal;
  }
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  const std::scoped_lock lock(mutex);
  if (failure != CUDA_SUCCESS) return failure;
  if (is_capturing(stream)) {
    auto& nodes = stream->capture->nodes;
    nodes.push_back({std::move(work), std::exchange(stream->after, {nodes.size()})});
    return CUDA_SUCCESS;
  }
  const CUresult result = call("fault", work, CUDA_ERROR_LAUNCH_FAILED);
  return result == CUDA_ERROR_LAUNCH_FAILED ? failure = result : result;
}

}  // namespace simulator

using namespace simulator;

// NOLINTBEGIN(readability-identifier-naming)
CUresult cuInit(unsigned) { return static_cast<CUresult>(setting("RABBET_SIMULATOR_INIT", CUDA_SUCCESS)); }
CUresult cuDriverGetVersion(int* version) { return give(version, setting("RABBET_SIMULATOR_DRIVER", CUDA_VERSION)); }
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }  // NVRTC asks

CUresult cuGetErrorString(CUresult error, const char** text) {
  if (error == CUDA_ERROR_OUT_OF_MEMORY) return give(text, "out of memory");
  if (error == CUDA_ERROR_INVALID_CONTEXT) return give(text, "no context is current");
  if (error == CUDA_ERROR_NOT_FOUND) return give(text, "named symbol not found");
  return give(text, error == CUDA_ERROR_LAUNCH_FAILED ? "a kernel failed in the simulator, which printed why"
                                                      : "the simulator refused the call, and printed why");
}

CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return index == 0 ? give(device, 0) : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, memory_bytes); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Simulator of sm_%d with %u SMs", architecture(), processor_count());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, processor_count());
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, architecture() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, architecture() % 10);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return give(value, 32);
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return give(value, 2048);
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return give(value, 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return give(value, 64);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return give(value, INT32_MAX);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return give(value, 65535);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, most_shared_bytes());
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return give(value, most_shared_bytes() + first_shared_address);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 50 << 20);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &primary_context); }
CUresult cuDevicePrimaryCtxReset(CUdevice) { return give(&failure, CUDA_SUCCESS); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current_context); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, 0); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current_context, context); }

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  u64 address = 0;
  const CUresult result = reserve(address, bytes, false);
  *pointer = address;
  return result;
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  u64 address = 0;
  const CUresult result = reserve(address, bytes, true);
  *pointer = reinterpret_cast<void*>(address);
  return result;
}

CUresult cuMemFree(CUdeviceptr address) {
  const std::scoped_lock lock(mutex);
  return memory.erase(address) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemFreeHost(void* address) { return cuMemFree(reinterpret_cast<u64>(address)); }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return call(__func__, [&] {
    *free = *total = memory_bytes;
    for (const auto& [address, data] : memory) {
      if (const Allocation* region = find_allocation(address); !region->on_host) *free -= region->end - region->begin;
    }
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  return call(__func__, [&] {
    const Allocation* home = find_allocation(address);
    const int type = home == nullptr ? 0 : home->on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    for (unsigned i = 0; i < count; ++i) {
      REQUIRE(attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ||
              attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
      *static_cast<int*>(values[i]) = attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : 0;
    }
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enqueue_in_order(stream, [=] { std::memmove(checked_range(to, bytes), checked_range(from, bytes), bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return cuMemcpyAsync(reinterpret_cast<u64>(to), from, bytes, stream);
}
CUresult cuMemsetD8Async(CUdeviceptr to, u8 value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}
CUresult cuMemsetD32Async(CUdeviceptr to, u32 value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, new CUstream_st); }
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamGetCtx(CUstream, CUcontext* context) { return give(context, &primary_context); }
CUresult cuStreamQuery(CUstream) {
  return enqueue(nullptr, [] {});
}
CUresult cuStreamSynchronize(CUstream) {
  return enqueue_in_order(nullptr, [] {});
}
CUresult cuCtxSynchronize() { return cuStreamSynchronize(nullptr); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (event->capture == nullptr) return enqueue_in_order(stream, [] {});
  if (std::exchange(stream->capture, event->capture) == nullptr) event->capture->streams.push_back(stream);
  stream->after.insert(stream->after.end(), event->after.begin(), event->after.end());
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return enqueue_in_order(stream, [=] { function(data); });
}

CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (is_capturing(stream)) return give<CapturePoint, CapturePoint>(event, *stream);
  return enqueue(nullptr, [=] { event->ticks = ++ticks; });
}
CUresult cuEventQuery(CUevent) { return cuStreamQuery(nullptr); }
CUresult cuEventSynchronize(CUevent) { return cuStreamSynchronize(nullptr); }

/// A tick counts as long as it takes to simulate, roughly, so the tuner asks for few repeats.
#undef cuEventElapsedTime  // the version that every driver has
extern "C" [[gnu::visibility("default")]] CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return give(milliseconds, 1e-4F * i64(end->ticks - start->ticks));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return call(__func__, [&] { stream->capture = new CUgraph_st{.streams = {stream}}; });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = stream->capture;
  for (CUstream joined : (*graph)->streams) *joined = {};
  return CUDA_SUCCESS;
}
extern "C" [[gnu::visibility("default")]] CUresult cuStreamGetCaptureInfo_v2(CUstream stream,
                                                                             CUstreamCaptureStatus* status, cuuint64_t*,
                                                                             CUgraph* graph, const CUgraphNode**,
                                                                             size_t*) {
  if (is_capturing(stream)) *graph = stream->capture;
  return cuStreamIsCapturing(stream, status);
}
CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn on_end, unsigned, unsigned) {
  return give(object, new CUuserObject_st{{data, on_end}});
}
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  graph->user_objects.push_back(object->held);
  return destroy(object);
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph); }

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return give(executable, new CUgraphExec_st{*graph});
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return enqueue_in_order(stream, [steps = in_some_order(*graph, ++graph->launches % 2 == 1)] {
    for (const auto& step : steps) step();
    launches.drain();
  });
}
// NOLINTEND(readability-identifier-naming)
