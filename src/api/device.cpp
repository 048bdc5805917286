#include "rabbet/device.h"

#include <charconv>
#include <utility>

#include "api/backends.h"
#include "api/tensor_impl.h"

namespace rabbet {

using detail::Access;

Device::Device() : impl_(&detail::cpu_device()) {}
Device Device::cpu() { return {}; }
Device Device::cuda(int index) { return Device(&detail::gpu_device(index)); }
Device Device::best() { return all().front(); }

std::vector<Device> Device::all() {
  std::vector<Device> devices;
  for (detail::DeviceImpl* gpu : detail::usable_gpus()) devices.push_back(Device(gpu));
  devices.push_back(cpu());
  return devices;
}

Device Device::parse(std::string_view name) {
  if (name == "auto") return best();
  if (name == "cpu") return cpu();
  if (name == "cuda") return cuda();
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    int index = 0;
    const auto [end, error] = std::from_chars(name.begin() + prefix.size(), name.end(), index);
    if (error == std::errc() && end == name.end()) return cuda(index);
  }
  detail::fail("unknown device '", name, "': expected auto, cpu, cuda or cuda:N");
}

DeviceKind Device::kind() const { return impl_->kind(); }
int Device::index() const { return impl_->index(); }
std::string Device::name() const { return impl_->name(); }
const DeviceProperties& Device::properties() const { return impl_->properties(); }
void Device::synchronize() const { Stream::current(*this).synchronize(); }
MemoryStats Device::memory() const { return impl_->arena().stats(); }
void Device::set_memory_limit(std::size_t bytes) const { impl_->arena().set_limit(bytes); }
void Device::trim_memory() const { impl_->trim(); }
void Device::reset_peak_memory() const { impl_->arena().reset_peak(); }
bool Event::done() const { return impl_->done(); }
void Event::synchronize() const { impl_->synchronize(); }

double Event::milliseconds_since(const Event& start) const {
  start.synchronize();
  synchronize();
  return impl_->milliseconds_since(*start.impl_);
}

Stream::Stream(Device device) : impl_(Access::impl(device).lease_stream()) {}
Stream Stream::current(Device device) { return Stream(Access::impl(device).current_stream_slot()); }
Stream Stream::wrap(void* cuda_stream, Device device) { return Stream(Access::impl(device).wrap_stream(cuda_stream)); }
Device Stream::device() const { return Access::device(impl_->device()); }
void* Stream::native() const { return impl_->native(); }

void Stream::synchronize() const {
  impl_->synchronize();
  impl_->device().release_finished_owners();
  impl_->report_faults();
}

Event Stream::record() const { return Event(impl_->record(detail::StreamImpl::Timing::on)); }
void Stream::wait(const Event& event) const { impl_->wait(*event.impl_); }

StreamScope::StreamScope(const Stream& stream)
    : previous_(std::exchange(stream.impl_->device().current_stream_slot(), stream.impl_)) {}

StreamScope::~StreamScope() {
  std::shared_ptr<detail::StreamImpl>& current = previous_->device().current_stream_slot();
  current = std::move(previous_);
}

}  // namespace rabbet
