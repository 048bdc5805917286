// What the CPU's and the GPU's collectives share: the node, and the provider that runs it through a transport.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "backends/collectives/meeting.h"
#include "plan/provider.h"

namespace rabbet::detail {

class Transport;

/// One bucket. Each result has its operand's spec. Those of a sum have one type, of 32 or 64 bits.
struct Collective final : Routine {
  std::shared_ptr<Transport> transport;
  std::optional<int> root;  ///< Of a broadcast. Without one, it is a sum.
  /// A hash of all that the ranks must agree on. They compare it at every run: one may be replaying an old plan.
  std::uint64_t signature = 0;
};

/// A rank's connections to the others.
class Transport : Immovable {
 public:
  static constexpr size_t scratch_bytes = 16;

  explicit Transport(DeviceImpl& device) : device_(device) {}
  virtual ~Transport() = default;
  DeviceImpl& device() const { return device_; }

  /// There is an output for each input, and the workspace has `scratch_bytes`.
  virtual void run(const Collective& collective, const Launch& launch) = 0;

 private:
  DeviceImpl& device_;
};

class CollectiveProvider : public Provider {
 public:
  Fit accepts(const Group& group, const Target& target) const final;
  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const final;

  virtual std::shared_ptr<Transport> connect(Meeting& meeting, DeviceImpl& device) const = 0;
};

/// Only in a build that defines RABBET_WITH_GLOO.
const CollectiveProvider& gloo_provider();
/// Only in one that defines RABBET_WITH_CUDA.
const CollectiveProvider& nccl_provider();

}  // namespace rabbet::detail
