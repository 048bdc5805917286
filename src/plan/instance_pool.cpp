#include "plan/instance_pool.h"

#include <algorithm>
#include <map>

namespace rabbet::detail {

InstancePool& InstancePool::of(DeviceImpl& device) {
  static std::mutex mutex;
  static auto* const pools = new std::map<const DeviceImpl*, InstancePool*>;
  const std::scoped_lock lock(mutex);
  InstancePool*& pool = (*pools)[&device];
  if (pool == nullptr) pool = new InstancePool(device);
  return *pool;
}

InstancePool::InstancePool(DeviceImpl& device) : most_bytes_(device.properties().memory_bytes / 8) {
  device.add_cache([this] { drop(nullptr); });
}

std::optional<Plan::Instance> InstancePool::take(const Plan* plan, const StreamImpl& stream) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(idle_, [&](const Entry& e) { return e.plan == plan && e.stream == &stream; });
  if (found == idle_.end()) return std::nullopt;
  Plan::Instance instance = std::move(found->instance);
  bytes_ -= found->bytes;
  idle_.erase(found);
  return instance;
}

void InstancePool::give(const Plan* plan, const StreamImpl& stream, Plan::Instance instance) {
  constexpr size_t most_instances = 512;  // a graph takes memory of the driver's that no count of bytes shows
  const size_t bytes = plan->explanation().activation_bytes + plan->explanation().workspace_bytes;
  const std::scoped_lock lock(mutex_);
  idle_.push_front({plan, &stream, bytes, std::move(instance)});
  bytes_ += bytes;
  while (idle_.size() > 1 && (bytes_ > most_bytes_ || idle_.size() > most_instances)) {
    bytes_ -= idle_.back().bytes;
    idle_.pop_back();
  }
}

void InstancePool::drop(const Plan* plan) {
  const std::scoped_lock lock(mutex_);
  idle_.remove_if([&](const Entry& entry) {
    const bool goes = plan == nullptr || entry.plan == plan;
    if (goes) bytes_ -= entry.bytes;
    return goes;
  });
}

}  // namespace rabbet::detail
