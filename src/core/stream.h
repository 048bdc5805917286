// What a back end supplies to order and move work.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace rabbet::detail {

class DeviceImpl;
class StreamImpl;
struct Box;

/// A base for objects that others point to, and that therefore stay where they are.
struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

/// The one of its type. It is never destroyed, since the destructors of statics may still use it.
template <class T>
T& immortal() {
  static T* const instance = new T;
  return *instance;
}

class EventImpl : Immovable {
 public:
  virtual ~EventImpl() = default;
  virtual bool done() const = 0;
  virtual void synchronize() const = 0;
  /// Both must be timed, done and from one device.
  virtual double milliseconds_since(const EventImpl& start) const = 0;
};

using EventPtr = std::shared_ptr<EventImpl>;

/// Launches that were captured once: a CUDA graph. It holds raw addresses.
class CapturedGraph : Immovable {
 public:
  virtual ~CapturedGraph() = default;
  virtual void replay(StreamImpl& stream) const = 0;
};

/// A profiler that is attached to the process, and shows launches under the names of the ranges around them.
class Profiler : Immovable {
 public:
  virtual ~Profiler() = default;
  /// Ranges nest on each thread.
  virtual void begin_range(const std::string& name) const = 0;
  virtual void end_range() const noexcept = 0;
};

/// Streams live as long as their device and are recycled, so a pointer to one is always safe to keep.
class StreamImpl : Immovable {
 public:
  StreamImpl(DeviceImpl& device, bool asynchronous, const Profiler* profiler = nullptr)
      : device_(device), asynchronous_(asynchronous), profiler_(profiler) {}
  virtual ~StreamImpl() = default;

  DeviceImpl& device() const { return device_; }
  /// If not, work is done when its call returns.
  bool asynchronous() const { return asynchronous_; }
  /// Null if there is none.
  const Profiler* profiler() const { return profiler_; }

  virtual void* native() const = 0;
  virtual void synchronize() = 0;
  /// Whether the stream is the caller's, and they are capturing it into a graph of their own.
  virtual bool is_captured() const { return false; }
  virtual void check_not_captured() const {}
  /// Keeps `resource` for as long as that graph, or any executable made from it, lives.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps it
  virtual void tie_to_capture(std::shared_ptr<const void> /*resource*/) {}
  /// Throws, once, if a kernel that has finished met a bad index.
  virtual void report_faults() {}

  enum class Timing : bool { off, on };
  virtual EventPtr record(Timing timing) = 0;
  virtual void wait(const EventImpl& event) = 0;

  /// Between memory that the device can reach: its own, a peer's, or pinned.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// From any host memory, which may be reused on return.
  virtual void upload(void* to, const void* from, std::size_t bytes) = 0;
  /// To any host memory. Waits.
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;

  /// Within the device. All earlier work ends before it starts, and it ends before any later work starts.
  virtual void copy_boxes(std::span<const Box> boxes);

  /// Captures what `work` launches on the stream that it is given, for replay on this one.
  virtual std::unique_ptr<CapturedGraph> capture(const std::function<void(StreamImpl&)>& work) = 0;

  /// Within `capture`: a stream whose work may run beside this one's. Only events order it. Lane 0 goes first.
  virtual StreamImpl& lane(std::size_t /*index*/) { return *this; }

  /// Makes later work here wait for what `other` holds now.
  void follow(StreamImpl& other) {
    if (&other != this && other.asynchronous()) wait(*other.record(Timing::off));
  }

 private:
  DeviceImpl& device_;
  bool asynchronous_;
  const Profiler* profiler_;
};

}  // namespace rabbet::detail
