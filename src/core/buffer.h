#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "core/arena.h"

namespace rabbet::detail {

class Buffer;

/// A buffer's values as they were when a compiled function captured them. While only Rabbet can write the buffer, which
/// shows in its version, they need no copy. One is made before anyone else gets the chance.
struct Snapshot {
  std::uint64_t version = 0;
  std::atomic<bool> is_copied = false;
  std::shared_ptr<Buffer> copy;
  const std::byte* origin = nullptr;  ///< The address in the source that the copy's first byte stands for.

  /// Changes whenever one is copied late, which spares each call a look at all of its own.
  static std::uint64_t late_copies();
};

/// Memory on a device, and the streams that are using it. Announcing each use orders those streams.
class Buffer : Immovable {
 public:
  /// From an arena, ready on `stream`. `pinned` memory belongs to the CPU, but GPUs can reach it.
  Buffer(Arena& arena, std::size_t bytes, StreamImpl& stream, bool pinned = false);
  /// Memory outside the arena that nobody else knows of.
  Buffer(DeviceImpl& device, const std::shared_ptr<void>& memory, std::size_t bytes, bool read_only);
  /// The caller's memory.
  Buffer(DeviceImpl& device, void* data, std::shared_ptr<const void> owner, bool read_only);
  ~Buffer();

  DeviceImpl& device() const { return device_; }
  std::byte* data() const { return data_; }
  bool pinned() const { return pinned_; }
  bool read_only() const { return read_only_; }
  /// Never reused, unlike an address.
  std::uint64_t id() const { return id_; }
  /// Greater after each write: the moment of the last one, or 0.
  std::uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  /// Its writes count in `watched_writes`, so that a function need not look at each of its weights in every call.
  void watch() { is_watched_ = true; }
  static std::uint64_t watched_writes();

  /// Call before queuing the work.
  void read_on(StreamImpl& stream);
  void write_on(StreamImpl& stream);
  /// Throws if the finished work that wrote this met a bad index.
  void report_faults();

  /// Of that range at least.
  std::shared_ptr<const Snapshot> snapshot(const std::byte* begin, std::size_t bytes);
  /// Call before its address goes to code that may write at any time.
  void share();
  bool is_callers() const { return arena_ == nullptr && bytes_ == 0; }

 private:
  bool is_shared() const { return shared_.load(std::memory_order_acquire); }
  void copy_into(Snapshot& snapshot, const std::byte* begin, std::size_t bytes);

  DeviceImpl& device_;
  Arena* arena_ = nullptr;
  Arena::Chunk* chunk_ = nullptr;
  std::shared_ptr<const void> owner_;
  std::byte* data_;
  std::size_t bytes_ = 0;  ///< Unknown for the caller's memory.
  bool pinned_ = false;
  bool read_only_ = false;
  std::atomic<bool> shared_ = false;
  std::weak_ptr<Snapshot> uncopied_;
  std::uint64_t id_;
  std::atomic<std::uint64_t> version_ = 0;
  std::atomic<bool> is_watched_ = false;

  std::atomic<StreamImpl*> last_user_ = nullptr;  ///< Which may read again without taking the lock.
  std::mutex mutex_;
  StreamImpl* writer_ = nullptr;
  std::vector<StreamImpl*> readers_;  ///< The other streams that have used it since the last write.
};

using BufferPtr = std::shared_ptr<Buffer>;

/// Copies between any two buffers, on the current stream of the GPU involved (the destination's, of two).
/// Waits only for a download into pageable memory.
void transfer(Buffer& to, std::byte* to_address, Buffer& from, const std::byte* from_address, std::size_t bytes);

}  // namespace rabbet::detail
