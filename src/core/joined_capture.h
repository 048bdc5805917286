// A call as a part of a CUDA graph that the caller is capturing, as torch.cuda.graph does.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "core/stream.h"

namespace rabbet::detail {

/// While one lives, this thread may launch on the captured stream. What it keeps lives as long as the caller's graph,
/// and so does all the memory that is allocated meanwhile.
class JoinedCapture : Immovable {
 public:
  explicit JoinedCapture(StreamImpl& stream) : stream_(stream) {
    stream.tie_to_capture(kept_);
    previous_ = std::exchange(innermost, this);
  }
  ~JoinedCapture() { innermost = previous_; }

  /// Null unless this thread has joined that stream's capture.
  static JoinedCapture* of(const StreamImpl& stream) {
    return innermost != nullptr && &innermost->stream_ == &stream ? innermost : nullptr;
  }
  void keep(std::shared_ptr<const void> resource) { kept_->push_back(std::move(resource)); }

 private:
  using Kept = std::vector<std::shared_ptr<const void>>;
  static inline thread_local JoinedCapture* innermost = nullptr;

  StreamImpl& stream_;
  std::shared_ptr<Kept> kept_ = std::make_shared<Kept>();
  JoinedCapture* previous_ = nullptr;
};

/// Throws if the caller is capturing the stream, and this thread has not joined them.
inline void check_may_launch(const StreamImpl& stream) {
  if (JoinedCapture::of(stream) == nullptr) stream.check_not_captured();
}

}  // namespace rabbet::detail
