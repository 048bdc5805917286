#pragma once

#include <array>
#include <optional>
#include <vector>

#include "rabbet/compile.h"

namespace rabbet::detail {

/// Takes batches to a device, through a function and back to the CPU. On a GPU the three stages have streams of their
/// own, so one batch is copied while another is computed. For one thread.
class Pipeline {
 public:
  /// A batch on its way.
  struct Flight {
    std::vector<Tensor> arguments;
    std::vector<Tensor> results;
    std::vector<const void*> landing;  ///< From a GPU: where in pinned memory each result will be.
    Stream compute;
    std::optional<Event> landed;
  };

  explicit Pipeline(Device device);

  /// How many batches may be started and not yet finished.
  std::size_t depth() const { return device_.kind() == DeviceKind::cpu ? 1 : compute_.size(); }

  /// On a GPU it only queues the work.
  Flight start(const Function& function, const std::vector<Tensor>& arguments);
  /// Waits for the results, and throws if the batch met a bad index.
  static std::vector<Tensor> finish(const Flight& flight);

 private:
  void upload(Flight& flight, const std::vector<Tensor>& arguments) const;
  void compute(Flight& flight, const Function& function);
  void download(Flight& flight) const;

  Device device_;
  Stream upload_;
  Stream download_;
  /// Batches take turns on these, because a stream cannot tell which of its kernels met a bad index.
  std::array<Stream, 2> compute_;
  std::size_t started_ = 0;
  std::optional<Event> computed_;
};

}  // namespace rabbet::detail
