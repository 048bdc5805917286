#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <fstream>

#include "backends/cpu/cpu.h"
#include "core/parallel.h"
#include "core/poison.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

size_t physical_memory() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

std::string processor_model() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class SystemMemory final : public MemorySource {
 public:
  std::byte* acquire(size_t bytes) override {
    // Linux may grant more than exists, and kill the process when it is touched.
    if (bytes > physical_memory()) return nullptr;
    constexpr size_t huge_page = size_t{2} << 20;
    void* region = nullptr;
    if (posix_memalign(&region, bytes >= huge_page ? huge_page : Arena::alignment, bytes) != 0) return nullptr;
    if (bytes >= huge_page) madvise(region, bytes, MADV_HUGEPAGE);
    poison(region, bytes);
    return static_cast<std::byte*>(region);
  }
  void release(std::byte* region) noexcept override { std::free(region); }
};

class Timestamp final : public EventImpl {
 public:
  bool done() const override { return true; }
  void synchronize() const override {}
  double milliseconds_since(const EventImpl& start) const override {
    const auto* earlier = dynamic_cast<const Timestamp*>(&start);
    if (earlier == nullptr) fail("milliseconds_since: the events are from different devices");
    return std::chrono::duration<double, std::milli>(time_ - earlier->time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

class Rerun final : public CapturedGraph {
 public:
  explicit Rerun(std::function<void(StreamImpl&)> work) : work_(std::move(work)) {}
  void replay(StreamImpl& stream) const override { work_(stream); }

 private:
  std::function<void(StreamImpl&)> work_;
};

/// Work runs in the call that launches it, so one stream serves every thread.
class ImmediateStream final : public StreamImpl {
 public:
  explicit ImmediateStream(DeviceImpl& device) : StreamImpl(device, false) {}

  void* native() const override { return nullptr; }
  void synchronize() override {}
  EventPtr record(Timing /*timing*/) override { return std::make_shared<Timestamp>(); }
  void wait(const EventImpl& event) override { event.synchronize(); }
  void copy(void* to, const void* from, size_t bytes) override { parallel_copy(to, from, bytes); }
  void upload(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  std::unique_ptr<CapturedGraph> capture(const std::function<void(StreamImpl&)>& work) override {
    return std::make_unique<Rerun>(work);
  }
};

class CpuDevice final : public DeviceImpl {
 public:
  CpuDevice()
      : DeviceImpl(DeviceKind::cpu, 0,
                   {.model = processor_model(), .memory_bytes = physical_memory(), .processors = thread_count()},
                   std::make_unique<SystemMemory>()) {}

  std::shared_ptr<StreamImpl> lease_stream() override { return stream_; }
  std::shared_ptr<StreamImpl> wrap_stream(void* /*native*/) override {
    fail("Stream::wrap: a CUDA stream needs a CUDA device, not the CPU");
  }

 private:
  std::shared_ptr<StreamImpl> stream_ = std::make_shared<ImmediateStream>(*this);
};

}  // namespace

DeviceImpl& device() { return immortal<CpuDevice>(); }

}  // namespace rabbet::detail::cpu
