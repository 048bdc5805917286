// Work that several processes do together, such as summing their gradients. docs/distributed.md is the guide.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "rabbet/tensor.h"

namespace rabbet {

namespace detail {
class Transport;
}

struct CommunicatorOptions {
  /// The longest wait for the other ranks. It must cover their compiling, and whatever one of them does alone.
  double timeout_seconds = 300;
  /// The network interface to listen on. Ranks on several machines need another than loopback.
  std::string interface = "lo";
};

enum class Combine : std::uint8_t { sum, mean };

/// One process's place in a group. Every rank makes the same calls in the same order, from one thread at a time.
///
/// A rank that is lost, is late or passes other shapes gives the others an Error: on a GPU, at their next wait. From
/// then on every call fails. Copies share the connections, and so do the functions that were compiled with one.
class Communicator {
 public:
  /// Waits for the others. They find each other through `folder`, which all of them can write to, and which is left as
  /// it was found. A rank that is alone needs none.
  Communicator(int rank, int size, const std::string& folder, Device device, const CommunicatorOptions& options = {});

  int rank() const { return rank_; }
  int size() const { return size_; }
  Device device() const { return device_; }

  /// Each tensor's sum or mean over the ranks, which all get the same bits. Narrow floats are summed in f32.
  /// Inside `compile` the tensors go in buckets, each as soon as it is ready. The ranks must agree on `tag` too.
  std::vector<Tensor> all_reduce(const std::vector<Tensor>& tensors, Combine combine = Combine::sum,
                                 std::string_view tag = {}) const;
  Tensor all_reduce(const Tensor& x, Combine combine = Combine::sum) const;

  /// New tensors, with the values that `root` passed. It has no gradient.
  std::vector<Tensor> broadcast(const std::vector<Tensor>& tensors, int root = 0, std::string_view tag = {}) const;
  Tensor broadcast(const Tensor& x, int root = 0) const;

  /// Returns when every rank has called it, and has finished the work on its current stream.
  void barrier() const;

 private:
  int rank_;
  int size_;
  Device device_;
  std::shared_ptr<detail::Transport> transport_;  ///< Null for a rank that is alone on the CPU.
};

}  // namespace rabbet
