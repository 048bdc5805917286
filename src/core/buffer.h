#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "core/arena.h"

namespace rabbet::detail {

/// Memory on a device, and the streams that are using it. Announcing each use orders those streams.
class Buffer : Immovable {
 public:
  /// From an arena, ready on `stream`. `pinned` memory belongs to the CPU, but GPUs can reach it.
  Buffer(Arena& arena, std::size_t bytes, StreamImpl& stream, bool pinned = false);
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

  /// Call before queuing the work.
  void read_on(StreamImpl& stream);
  void write_on(StreamImpl& stream);
  /// Throws if the finished work that wrote this met a bad index.
  void report_faults();

 private:
  DeviceImpl& device_;
  Arena* arena_ = nullptr;
  Arena::Chunk* chunk_ = nullptr;
  std::shared_ptr<const void> owner_;
  std::byte* data_;
  bool pinned_ = false;
  bool read_only_ = false;
  std::uint64_t id_;
  std::atomic<std::uint64_t> version_ = 0;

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
