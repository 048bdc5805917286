#include "core/device.h"

#include <algorithm>
#include <atomic>

#include "core/joined_capture.h"
#include "core/parallel.h"
#include "core/per_thread.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

std::size_t next_slot() {
  static std::atomic<std::size_t> count = 0;
  return count++;
}

}  // namespace

DeviceImpl::DeviceImpl(DeviceKind kind, int index, DeviceProperties properties, std::unique_ptr<MemorySource> memory)
    : kind_(kind),
      index_(index),
      slot_(next_slot()),
      name_(kind == DeviceKind::cpu ? "cpu" : cat("cuda:", index)),
      properties_(std::move(properties)),
      arena_(name_, std::move(memory)) {}

Target Target::gpu(int compute_capability, int processors) {
  // Compute capability, SMs, KiB of shared memory, mma.sync, wgmma, TMA, clusters, PDL, fast tensor cores.
  // A row holds up to the next.
  constexpr auto cuda = DeviceKind::cuda;
  constexpr Target table[] = {{cuda, 0, 40, 64},
                              {cuda, 80, 108, 164, true, false, false, false, false, true},
                              {cuda, 86, 84, 100, true},
                              {cuda, 90, 132, 228, true, true, true, true, true, true},
                              {cuda, 91, 148, 228, true, false, true, true, true, true},
                              {cuda, 120, 170, 100, true, false, true, true, true}};
  Target target = std::ranges::upper_bound(table, std::max(compute_capability, 0), {}, &Target::compute_capability)[-1];
  target.compute_capability = compute_capability;
  target.shared_bytes_per_sm <<= 10;
  if (processors > 0) target.processors = processors;
  return target;
}

Target DeviceImpl::target() const { return is_cpu() ? Target{.processors = thread_count()} : Target::gpu(properties_); }

BufferPtr DeviceImpl::allocate(std::size_t bytes) {
  StreamImpl& stream = current_stream();
  BufferPtr buffer;
  try {
    buffer = std::make_shared<Buffer>(arena_, bytes, stream);
  } catch (const OutOfMemory&) {
    drop_caches();
    buffer = std::make_shared<Buffer>(arena_, bytes, stream);
  }
  if (JoinedCapture* capture = JoinedCapture::of(stream)) {
    capture->keep(buffer);
    buffer->share();  // each replay writes it unseen
  }
  return buffer;
}

void DeviceImpl::add_cache(std::function<void()> drop) {
  const std::scoped_lock lock(mutex_);
  caches_.push_back(std::move(drop));
}

void DeviceImpl::drop_caches() {
  std::unique_lock lock(mutex_);
  const auto caches = caches_;
  lock.unlock();
  for (const auto& drop : caches) drop();
}

void DeviceImpl::trim() {
  drop_caches();
  arena_.trim();
  release_finished_owners();
}

std::shared_ptr<StreamImpl>& DeviceImpl::current_stream_slot() {
  auto& streams = per_thread<std::vector<std::shared_ptr<StreamImpl>>, DeviceImpl>();
  if (streams.size() <= slot_) streams.resize(slot_ + 1);
  if (streams[slot_] == nullptr) streams[slot_] = lease_stream();
  return streams[slot_];
}

void DeviceImpl::keep_until_done(const std::shared_ptr<const void>& owner,
                                 std::span<StreamImpl* const> users) noexcept {
  try {
    for (StreamImpl* user : users) {
      if (!user->asynchronous()) continue;
      try {
        EventPtr event = user->record(StreamImpl::Timing::off);
        const std::scoped_lock lock(mutex_);
        kept_.push_back({owner, std::move(event)});
      } catch (const std::exception&) {
        user->synchronize();  // which, unlike an event, takes no memory
      }
    }
    release_finished_owners();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device is lost, so nothing reads the memory any more
  }
}

void DeviceImpl::release_finished_owners() {
  std::vector<Kept> finished;  // destroyed after the lock: an owner may itself hold tensors
  const std::scoped_lock lock(mutex_);
  for (; !kept_.empty() && kept_.front().event->done(); kept_.pop_front()) finished.push_back(std::move(kept_.front()));
}

}  // namespace rabbet::detail
