// A device whose time is simulated, so that tests of ordering and of timing are exact.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "core/device.h"
#include "rabbet/error.h"

namespace rabbet::test {

/// For each fake stream, a count of microseconds of its work: a vector clock.
struct Clock {
  static constexpr size_t streams = 3;
  std::array<std::int64_t, streams> at{};

  bool covers(const Clock& other) const { return std::ranges::equal(at, other.at, std::greater_equal{}); }
  void join(const Clock& other) {
    for (size_t i = 0; i < streams; ++i) at[i] = std::max(at[i], other.at[i]);
  }
};

/// Its work takes effect at once, but counts as finished only when something has waited for it.
class FakeStream final : public detail::StreamImpl {
 public:
  FakeStream(detail::DeviceImpl& device, size_t index, Clock& finished)
      : StreamImpl(device, true), index_(index), finished_(finished) {}

  /// Queues work, and returns the moment of its end.
  const Clock& work(std::int64_t microseconds = 1) {
    queued_.at[index_] += microseconds;
    return queued_;
  }
  /// Whether work that is queued now starts after that moment.
  bool is_after(const Clock& moment) const {
    Clock known = queued_;
    known.join(finished_);
    return known.covers(moment);
  }

  void* native() const override { return nullptr; }
  void synchronize() override {
    if (is_lost) throw Error("the device is lost");
    finished_.join(queued_);
  }
  detail::EventPtr record(Timing /*timing*/) override { return std::make_shared<Event>(*this); }
  void wait(const detail::EventImpl& event) override { queued_.join(static_cast<const Event&>(event).moment); }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void upload(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  std::unique_ptr<detail::CapturedGraph> capture(const std::function<void(StreamImpl&)>& launches) override {
    return std::make_unique<Rerun>(launches);
  }

  bool is_lost = false;

 private:
  struct Event final : detail::EventImpl {
    explicit Event(FakeStream& on) : stream(on), moment(on.queued_) {}
    bool done() const override { return stream.finished_.covers(moment); }
    void synchronize() const override { stream.finished_.join(moment); }
    double milliseconds_since(const EventImpl& start) const override {
      const Clock& earlier = static_cast<const Event&>(start).moment;
      return static_cast<double>(moment.at[stream.index_] - earlier.at[stream.index_]) / 1e3;
    }
    FakeStream& stream;
    Clock moment;
  };

  struct Rerun final : detail::CapturedGraph {
    explicit Rerun(std::function<void(StreamImpl&)> all) : launches(std::move(all)) {}
    void replay(StreamImpl& stream) const override { launches(stream); }
    std::function<void(StreamImpl&)> launches;
  };

  size_t index_;
  Clock& finished_;
  Clock queued_;
};

/// Host memory, with fake streams. Every thread's current stream is the first.
class FakeDevice final : public detail::DeviceImpl {
 public:
  static FakeDevice& instance() {
    static auto* const device = new FakeDevice;
    return *device;
  }

  std::shared_ptr<detail::StreamImpl> lease_stream() override { return {std::shared_ptr<void>(), streams.data()}; }
  std::shared_ptr<detail::StreamImpl> wrap_stream(void* /*native*/) override { return lease_stream(); }

  Clock finished;
  std::array<FakeStream, Clock::streams> streams{{{*this, 0, finished}, {*this, 1, finished}, {*this, 2, finished}}};

 private:
  struct Heap final : detail::MemorySource {
    std::byte* acquire(size_t bytes) override {
      return static_cast<std::byte*>(std::aligned_alloc(detail::Arena::alignment, bytes));
    }
    void release(std::byte* region) noexcept override { std::free(region); }
  };

  FakeDevice() : DeviceImpl(DeviceKind::cpu, 1, {.model = "fake", .processors = 1}, std::make_unique<Heap>()) {}
};

}  // namespace rabbet::test
