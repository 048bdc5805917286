// Ties what a call uses to the life of the caller's CUDA graph.
#include <algorithm>
#include <atomic>
#include <list>

#include "backends/cuda/runtime/device.h"

namespace rabbet::detail::cuda {
namespace {

/// The driver tells of a graph's end on a thread that may not call it back, so the memory is freed later.
class TiedResources {
 public:
  void tie(CUgraph graph, std::shared_ptr<const void> resource, DeviceImpl& device) {
    release_unused();
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(devices_, &device) == devices_.end())
      devices_.emplace_back(&device)->add_cache([this] { release_unused(); });
    Tied& tied = tied_.emplace_back();
    CUuserObject object = nullptr;
    const auto on_end = [](void* flag) { static_cast<std::atomic<bool>*>(flag)->store(true); };
    RABBET_CU(cuUserObjectCreate, &object, &tied.is_unused, on_end, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    RABBET_CU(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    tied.resource = std::move(resource);
  }

 private:
  struct Tied {
    std::shared_ptr<const void> resource;
    std::atomic<bool> is_unused = false;
  };

  void release_unused() {
    std::vector<std::shared_ptr<const void>> unused;  // destroyed after the lock
    const std::scoped_lock lock(mutex_);
    tied_.remove_if([&](Tied& tied) {
      if (!tied.is_unused) return false;
      unused.push_back(std::move(tied.resource));
      return true;
    });
  }

  std::mutex mutex_;
  std::list<Tied> tied_;
  std::vector<DeviceImpl*> devices_;
};

}  // namespace

void CudaStream::tie_to_capture(std::shared_ptr<const void> resource) {
  // Later headers know only a version that drivers before 12.3 lack.
  using CaptureInfo = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, size_t*);
  static auto* const capture_info = reinterpret_cast<CaptureInfo*>(driver().symbol("cuStreamGetCaptureInfo_v2"));
  const ContextScope scope(context_);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  if (capture_info(handle(), &status, nullptr, &graph, nullptr, nullptr) != CUDA_SUCCESS ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
    fail(
        "the stream cannot be used: its capture has failed, or it is the default stream and another is being captured");
  immortal<TiedResources>().tie(graph, std::move(resource), device());
}

}  // namespace rabbet::detail::cuda
