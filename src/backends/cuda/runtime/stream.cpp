#include "backends/cuda/runtime/stream.h"

#include "backends/cuda/runtime/device.h"
#include "core/joined_capture.h"

namespace rabbet::detail::cuda {
namespace {

class CudaEvent final : public EventImpl {
 public:
  CudaEvent(CUstream stream, CUcontext context, StreamImpl::Timing timing)
      : context_(context), event_(nullptr, {context, RABBET_SYMBOL(driver, cuEventDestroy)}) {
    const ContextScope scope(context);
    CUevent event = nullptr;
    RABBET_CU(cuEventCreate, &event, timing == StreamImpl::Timing::on ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
    event_.reset(event);
    RABBET_CU(cuEventRecord, event, stream);
  }

  CUevent handle() const { return event_.get(); }

  bool done() const override {
    const ContextScope scope(context_);
    const CUresult result = RABBET_SYMBOL(driver, cuEventQuery)(handle());
    if (result != CUDA_ERROR_NOT_READY) check(result, "cuEventQuery");
    return result == CUDA_SUCCESS;
  }

  void synchronize() const override {
    const ContextScope scope(context_);
    RABBET_CU(cuEventSynchronize, handle());
  }

  double milliseconds_since(const EventImpl& start) const override {
    const auto* earlier = dynamic_cast<const CudaEvent*>(&start);
    if (earlier == nullptr || earlier->context_ != context_)
      fail("milliseconds_since: the events are from different devices");
    const ContextScope scope(context_);
    float milliseconds = 0;
    // Later headers rename it to a version that drivers before 12.8 lack.
    static auto* const elapsed = reinterpret_cast<decltype(&cuEventElapsedTime)>(driver().symbol("cuEventElapsedTime"));
    check(elapsed(&milliseconds, earlier->handle(), handle()), "cuEventElapsedTime");
    return milliseconds;
  }

 private:
  CUcontext context_;
  OwnedInContext<CUevent> event_;
};

/// Stands for the work on a stream that the caller is capturing, where an event would become part of their graph.
/// It is recorded once they have finished.
class LateEvent final : public EventImpl {
 public:
  explicit LateEvent(CudaStream& stream) : stream_(stream) {}

  const EventImpl& recorded() const {
    const std::scoped_lock lock(mutex_);
    if (!event_) event_ = stream_.record_now(StreamImpl::Timing::off);
    return *event_;
  }

  bool done() const override { return !stream_.is_captured() && recorded().done(); }
  void synchronize() const override { recorded().synchronize(); }
  double milliseconds_since(const EventImpl& start) const override { return recorded().milliseconds_since(start); }

 private:
  CudaStream& stream_;
  mutable std::mutex mutex_;
  mutable EventPtr event_;
};

class CudaGraph final : public CapturedGraph {
 public:
  CudaGraph(CUgraph graph, CUcontext context, bool has_lanes)
      : executable_(nullptr, {context, RABBET_SYMBOL(driver, cuGraphExecDestroy)}) {
    CUgraphExec executable = nullptr;
    RABBET_CU(cuGraphInstantiateWithFlags, &executable, graph,
              has_lanes ? CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY : 0);
    executable_.reset(executable);
  }

  void replay(StreamImpl& stream) const override {
    const ContextScope scope(as_cuda(stream).context());
    RABBET_CU(cuGraphLaunch, executable_.get(), as_cuda(stream).handle());
  }

 private:
  OwnedInContext<CUgraphExec> executable_;
};

OwnedInContext<CUstream> new_stream(CUcontext context, bool is_urgent) {
  const ContextScope scope(context);
  CUstream stream = nullptr;
  RABBET_CU(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, is_urgent ? -1 : 0);
  return {stream, {context, RABBET_SYMBOL(driver, cuStreamDestroy)}};
}

std::shared_ptr<int> new_fault_word(CUcontext context) {
  const ContextScope scope(context);
  void* word = nullptr;
  RABBET_CU(cuMemHostAlloc, &word, sizeof(int), CU_MEMHOSTALLOC_DEVICEMAP);
  return {new (word) int(0), ContextDeleter<void*>{context, RABBET_SYMBOL(driver, cuMemFreeHost)}};
}

bool is_being_captured(CUstream stream, CUcontext context) {
  const LaunchScope scope(context);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = RABBET_SYMBOL(driver, cuStreamIsCapturing)(stream, &status);
  return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace

CudaStream::CudaStream(CudaDevice& device, std::shared_ptr<int> fault, bool is_urgent)
    : FaultingStream(device, nvtx_profiler(), fault ? std::move(fault) : new_fault_word(device.context())),
      context_(device.context()),
      own_(new_stream(context_, is_urgent)),
      handle_(own_.get()) {}

bool CudaStream::is_captured() const {
  if (handle() == own_.get()) return false;
  const std::scoped_lock lock(handle_mutex_);
  return handle() != own_.get() && is_being_captured(handle(), context_);
}

void CudaStream::check_not_captured() const {
  if (handle() == own_.get() || !is_being_captured(handle(), context_)) return;
  fail(
      "the stream is being captured into a CUDA graph, as by torch.cuda.graph. Only a compiled function can be part of "
      "that, once it has run with such arguments, and if they are on its device and it need not wait for a result");
}

void CudaStream::borrow(CUstream handle) {
  const ContextScope scope(context_);
  const std::scoped_lock lock(handle_mutex_);
  // The arena counts on this object's order, so the caller's stream takes over where ours left off.
  if (is_being_captured(handle, context_)) {
    RABBET_CU(cuStreamSynchronize, own_.get());
  } else {
    RABBET_CU(cuStreamWaitEvent, handle, CudaEvent(own_.get(), context_, Timing::off).handle(), 0);
  }
  handle_ = handle;
}

void CudaStream::stop_borrowing() noexcept {
  const std::scoped_lock lock(handle_mutex_);
  if (handle() == own_.get()) return;
  const ContextScope scope(context_);
  CUstream theirs = handle_.exchange(own_.get());
  if (!is_being_captured(theirs, context_))
    RABBET_SYMBOL(driver, cuStreamSynchronize)(theirs);  // or it would spoil that
}

bool CudaStream::recycle() {
  const ContextScope scope(context_);
  return RABBET_SYMBOL(driver, cuStreamQuery)(handle()) == CUDA_SUCCESS && start_afresh();
}

void CudaStream::synchronize() {
  check_not_captured();
  const ContextScope scope(context_);
  RABBET_CU(cuStreamSynchronize, handle());
  settle();
}

EventPtr CudaStream::record(Timing timing) {
  return timing == Timing::off && is_captured() ? std::make_shared<LateEvent>(*this) : record_now(timing);
}

EventPtr CudaStream::record_now(Timing timing) {
  const std::scoped_lock lock(handle_mutex_);
  check_not_captured();
  return std::make_shared<CudaEvent>(handle(), context_, timing);
}

void CudaStream::wait(const EventImpl& event) {
  if (is_captured()) return event.synchronize();  // a graph cannot wait for work outside it
  const auto* late = dynamic_cast<const LateEvent*>(&event);
  const auto* own_kind = dynamic_cast<const CudaEvent*>(late != nullptr ? &late->recorded() : &event);
  if (own_kind == nullptr) return;  // the CPU's events are done when they are made
  const ContextScope scope(context_);
  RABBET_CU(cuStreamWaitEvent, handle(), own_kind->handle(), 0);
}

void CudaStream::copy(void* to, const void* from, size_t bytes) {
  check_may_launch(*this);
  const ContextScope scope(context_);
  RABBET_CU(cuMemcpyAsync, device_pointer(to), device_pointer(from), bytes, handle());
}

std::unique_ptr<CapturedGraph> CudaStream::capture(const std::function<void(StreamImpl&)>& work) {
  const ContextScope scope(context_);
  // A stream that nobody else knows: an event that another thread recorded here would become part of the graph.
  CudaStream capturing(static_cast<CudaDevice&>(device()), shared_word());
  RABBET_CU(cuStreamBeginCapture, capturing.handle(), CU_STREAM_CAPTURE_MODE_RELAXED);
  std::exception_ptr failure;
  try {
    work(capturing);
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph captured = nullptr;
  const CUresult result = RABBET_SYMBOL(driver, cuStreamEndCapture)(capturing.handle(), &captured);
  const Owned<CUgraph> graph(captured, [](CUgraph old) { RABBET_SYMBOL(driver, cuGraphDestroy)(old); });
  if (failure) std::rethrow_exception(failure);
  check(result, "cuStreamEndCapture");
  return std::make_unique<CudaGraph>(captured, context_, !capturing.lanes_.empty());
}

StreamImpl& CudaStream::lane(size_t index) {
  std::unique_ptr<CudaStream>& made = lanes_[index];
  if (!made) made = std::make_unique<CudaStream>(static_cast<CudaDevice&>(device()), shared_word(), index == 0);
  return *made;
}

}  // namespace rabbet::detail::cuda
