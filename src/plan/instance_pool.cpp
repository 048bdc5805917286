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

InstancePool::Lease::Lease(InstancePool& pool, const StreamImpl& stream) : pool_(pool) {
  const std::scoped_lock lock(pool.mutex_);
  // Several threads may call on one stream of torch's.
  block_ =
      std::ranges::find_if(pool.blocks_, [&](const Block& one) { return one.stream == &stream && !one.is_leased; });
  if (block_ == pool.blocks_.end()) block_ = pool.blocks_.insert(block_, {&stream});
  block_->is_leased = true;
}

InstancePool::Lease::Lease(const Plan& plan, const StreamImpl& stream, size_t bytes)
    : Lease(of(plan.device()), stream) {
  std::unique_lock lock(pool_.mutex_);
  Instances& instances = block_->instances;
  if (!block_->memory || block_->bytes < bytes) {
    instances.clear();  // their graphs hold the old block's addresses
    block_->memory.reset();
    lock.unlock();
    block_->memory = plan.device().allocate(bytes);
    lock.lock();
    block_->bytes = bytes;
  }
  const auto found = std::ranges::find(instances, &plan, &Held::plan);
  if (found != instances.end()) {
    held_.splice(held_.end(), instances, found);
  } else {
    held_.push_back({&plan, bytes, {}});
  }
}

InstancePool::Lease::~Lease() {
  constexpr size_t most_instances = 512;  // a graph takes memory of the driver's that no count of bytes shows
  const std::scoped_lock lock(pool_.mutex_);
  block_->is_leased = false;
  block_->instances.splice(block_->instances.begin(), held_);
  if (block_->instances.size() > most_instances) block_->instances.pop_back();
  pool_.blocks_.splice(pool_.blocks_.begin(), pool_.blocks_, block_);
  size_t bytes = 0;
  pool_.blocks_.remove_if([&](const Block& block) {
    if (block.is_leased) return false;
    const bool is_past_limit = bytes > 0 && bytes + block.bytes > pool_.most_bytes_;
    bytes += block.bytes;
    return is_past_limit || block.instances.empty();
  });
}

void InstancePool::drop(const Plan* plan) {
  const std::scoped_lock lock(mutex_);
  for (Block& block : blocks_)
    block.instances.remove_if([&](const Held& held) { return plan == nullptr || held.plan == plan; });
  blocks_.remove_if([](const Block& block) {
    return !block.is_leased &&
           std::ranges::none_of(block.instances, [&](const Held& held) { return 2 * held.bytes >= block.bytes; });
  });
}

}  // namespace rabbet::detail
