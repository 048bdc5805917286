// NCCL's kernels wait for a lost rank for ever, and when they are aborted they end as if they had worked.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "backends/cuda/nccl/nccl.h"
#include "core/faults.h"

namespace rabbet::detail::cuda::nccl {

/// In host memory that kernels can reach. Kernels around each collective keep it, so it counts a graph's replays too.
struct Progress {
  int ticks = 0;  ///< Odd while a collective is under way.
  int fault = 0;  ///< A Fault. Once it is set, every collective that ends passes it to its stream.
};

/// Owns a communicator of NCCL's, and a thread that aborts it at an error, or when a collective outlasts the timeout.
class Watchdog : Immovable {
 public:
  /// Connects to the other ranks, or throws within the timeout.
  Watchdog(const Meeting& meeting, const UniqueId& id, CUcontext context);
  /// Waits for the work on the GPU.
  ~Watchdog();

  Progress* progress() const;
  /// Throws if the communicator has failed. If `calls` throw, it has.
  void use(const std::function<void(Comm)>& calls) const;

 private:
  class Watch;
  std::shared_ptr<Watch> watch_;  ///< Shared with the thread, which NCCL may hold up for longer than this lives.
  std::future<void> ended_;
};

}  // namespace rabbet::detail::cuda::nccl
