#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "backends/cuda/runtime/driver.h"
#include "core/faulting_stream.h"

namespace rabbet::detail::cuda {

class CudaDevice;

class CudaStream final : public FaultingStream {
 public:
  /// A stream that captures for another shares that one's fault word.
  explicit CudaStream(CudaDevice& device, std::shared_ptr<int> fault = nullptr, bool is_urgent = false);

  CUstream handle() const { return handle_.load(std::memory_order_relaxed); }
  CUcontext context() const { return context_; }

  /// Sends the work to the caller's stream from now on.
  void borrow(CUstream handle);
  /// Waits for the caller's stream, which they may then destroy.
  void stop_borrowing() noexcept;

  /// Prepares it for a new user, unless they would inherit work in flight or a fault that was never reported.
  bool recycle();

  bool is_captured() const override;
  void check_not_captured() const override;
  void tie_to_capture(std::shared_ptr<const void> resource) override;
  EventPtr record_now(Timing timing);

  void* native() const override { return handle(); }
  void synchronize() override;
  EventPtr record(Timing timing) override;
  void wait(const EventImpl& event) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void upload(void* to, const void* from, size_t bytes) override;
  void download(void* to, const void* from, size_t bytes) override;
  void copy_boxes(std::span<const Box> boxes) override;
  std::unique_ptr<CapturedGraph> capture(const std::function<void(StreamImpl&)>& work) override;
  StreamImpl& lane(size_t index) override;
  /// True once after this thread's `copy_boxes`. Kernels read those bytes before their wait, so the next must not use
  /// PDL.
  bool follows_boxes() const;

 private:
  CUcontext context_;
  OwnedInContext<CUstream> own_;
  std::atomic<CUstream> handle_;
  std::atomic<CUfunction> box_kernel_ = nullptr;
  std::map<size_t, std::unique_ptr<CudaStream>> lanes_;  ///< They must last until the capture has ended.
  mutable std::mutex handle_mutex_;  ///< Other threads record events here, and must not see a borrowed stream go.
};

/// The tool that listens to NVTX, such as Nsight Systems. Null if there is none, or if the build found no NVTX headers.
const Profiler* nvtx_profiler();

inline CudaStream& as_cuda(StreamImpl& stream) { return static_cast<CudaStream&>(stream); }

}  // namespace rabbet::detail::cuda
