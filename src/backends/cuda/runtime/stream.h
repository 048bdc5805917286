#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "backends/cuda/runtime/driver.h"
#include "core/stream.h"

namespace rabbet::detail::cuda {

class CudaDevice;

class CudaStream final : public StreamImpl {
 public:
  /// A stream that captures for another shares that one's fault word.
  explicit CudaStream(CudaDevice& device, std::shared_ptr<int> fault = nullptr);

  CUstream handle() const { return handle_.load(std::memory_order_relaxed); }
  CUcontext context() const { return context_; }
  /// In host memory that kernels can reach. They set it when they meet a bad index.
  int* fault() const { return fault_.get(); }

  /// Sends the work to the caller's stream from now on.
  void borrow(CUstream handle);
  /// Waits for the caller's stream, which they may then destroy.
  void stop_borrowing() noexcept;

  /// Whether it has neither work in flight nor a fault that was never reported, so that a new user inherits none.
  bool is_clean() const;

  void* native() const override { return handle(); }
  void synchronize() override;
  void report_faults() override;
  EventPtr record(Timing timing) override;
  void wait(const EventImpl& event) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void upload(void* to, const void* from, size_t bytes) override;
  void download(void* to, const void* from, size_t bytes) override;
  std::unique_ptr<Recording> capture(const std::function<void(StreamImpl&)>& work) override;

 private:
  CUcontext context_;
  Owned<CUstream> own_;
  std::shared_ptr<int> fault_;
  std::atomic<CUstream> handle_;
  std::mutex handle_mutex_;  ///< Other threads record events here, and must not see a borrowed stream go.
};

inline CudaStream& as_cuda(StreamImpl& stream) { return static_cast<CudaStream&>(stream); }

}  // namespace rabbet::detail::cuda
