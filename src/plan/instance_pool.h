#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "plan/plan.h"

namespace rabbet::detail {

/// A device's idle plan instances. An instance stays with one stream, whose order alone keeps its calls apart.
/// The least recently used go when they hold more than an eighth of the memory, and all go when memory runs out.
class InstancePool : Immovable {
 public:
  static InstancePool& of(DeviceImpl& device);

  std::optional<Plan::Instance> take(const Plan* plan, const StreamImpl& stream);
  void give(const Plan* plan, const StreamImpl& stream, Plan::Instance instance);
  /// Null drops every plan's.
  void drop(const Plan* plan);

 private:
  struct Entry {
    const Plan* plan;
    const StreamImpl* stream;
    size_t bytes;
    Plan::Instance instance;
  };

  explicit InstancePool(DeviceImpl& device);

  size_t most_bytes_;
  std::mutex mutex_;
  std::list<Entry> idle_;  ///< Most recently used first.
  size_t bytes_ = 0;
};

}  // namespace rabbet::detail
