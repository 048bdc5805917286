#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace rabbet {

namespace detail {
class DeviceImpl;
class EventImpl;
class StreamImpl;
struct Access;
}  // namespace detail

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct DeviceProperties {
  std::string model;  ///< "NVIDIA H100 80GB HBM3"
  std::size_t memory_bytes = 0;
  int processors = 0;  ///< Multiprocessors, or the CPU threads that Rabbet uses.
  // The rest are zero on the CPU.
  int compute_capability = 0;  ///< 90 for sm_90.
  int warp_size = 0;
  int max_threads_per_block = 0;
  int max_threads_per_processor = 0;
  std::array<int, 3> max_block{};
  std::array<int, 3> max_grid{};
  std::size_t max_shared_bytes_per_block = 0;
  std::size_t l2_bytes = 0;
};

struct MemoryStats {
  std::size_t in_use = 0;    ///< Held by tensors and plans, or freed with work still pending.
  std::size_t reserved = 0;  ///< Taken from the driver or the system.
  std::size_t peak = 0;      ///< The most ever in use.
  std::size_t largest_free_block = 0;
  std::size_t limit = 0;  ///< The most that may be reserved.
};

/// The CPU or one GPU. A cheap handle that stays valid for the life of the process.
class Device {
 public:
  /// The CPU.
  Device();
  static Device cpu();
  /// Throws, with the reason, if there is no such GPU.
  static Device cuda(int index = 0);
  /// The first usable GPU, else the CPU.
  static Device best();
  /// Every usable GPU, then the CPU. The warning handler hears why any other GPU is not.
  static std::vector<Device> all();
  /// "auto", "cpu", "cuda" or "cuda:N".
  static Device parse(std::string_view name);

  DeviceKind kind() const;
  int index() const;
  /// "cpu" or "cuda:N".
  std::string name() const;
  const DeviceProperties& properties() const;

  /// Waits for this thread's current stream.
  void synchronize() const;

  MemoryStats memory() const;
  /// Allocations that would reserve more than this throw OutOfMemory.
  void set_memory_limit(std::size_t bytes) const;
  /// Hands unused memory back to the driver or the system.
  void trim_memory() const;
  void reset_peak_memory() const;

  bool operator==(const Device&) const = default;

 private:
  friend struct detail::Access;
  explicit Device(detail::DeviceImpl* impl) : impl_(impl) {}
  detail::DeviceImpl* impl_;
};

/// A point in a stream's work.
class Event {
 public:
  bool done() const;
  void synchronize() const;
  /// Device time from an earlier event on the same device to this one. Waits for both.
  double milliseconds_since(const Event& start) const;

 private:
  friend class Stream;
  explicit Event(std::shared_ptr<detail::EventImpl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<detail::EventImpl> impl_;
};

/// An ordered queue of work. Each thread starts with its own on each device.
/// A tensor that moves between streams orders them itself: events are for work that Rabbet does not see.
class Stream {
 public:
  explicit Stream(Device device);
  static Stream current(Device device);
  /// Uses the caller's cudaStream_t, which must outlive every copy of the result. The last copy waits for it.
  static Stream wrap(void* cuda_stream, Device device);

  Device device() const;
  /// The cudaStream_t, or null on the CPU.
  void* native() const;
  void synchronize() const;
  Event record() const;
  /// Later work on this stream starts after the event.
  void wait(const Event& event) const;

 private:
  friend class StreamScope;
  explicit Stream(std::shared_ptr<detail::StreamImpl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<detail::StreamImpl> impl_;
};

/// Makes a stream this thread's current one on its device, until the end of the scope.
class StreamScope {
 public:
  explicit StreamScope(const Stream& stream);
  ~StreamScope();
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

 private:
  std::shared_ptr<detail::StreamImpl> previous_;
};

struct BackendStatus {
  std::string name;  ///< "cuda" (the driver) or a provider, such as "cudnn".
  bool available = false;
  std::string detail;  ///< Its version, or why it is off.
};

/// Loads every optional library and says how that went.
std::vector<BackendStatus> backends();

/// Rabbet's own, as "major.minor.patch".
std::string version();

}  // namespace rabbet
