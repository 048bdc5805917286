#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/stream.h"
#include "rabbet/device.h"

namespace rabbet::detail {

/// Where an arena gets its regions: the driver, or the system.
class MemorySource : Immovable {
 public:
  virtual ~MemorySource() = default;
  /// Aligned to Arena::alignment. Null if there is no more.
  virtual std::byte* acquire(std::size_t bytes) = 0;
  virtual void release(std::byte* region) noexcept = 0;
};

/// A best-fit allocator with coalescing.
///
/// Every region belongs to one stream. A chunk that only this stream has used is free again at once, because its next
/// user queues behind its last. One that other streams have used waits for their events first.
class Arena : Immovable {
 public:
  static constexpr std::size_t alignment = 256;

  struct Bin;
  struct Chunk;
  struct BySize {
    using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard's spelling
    bool operator()(const Chunk* a, const Chunk* b) const {
      return a->size != b->size ? a->size < b->size : a->data < b->data;
    }
    bool operator()(const Chunk* a, std::size_t size) const { return a->size < size; }
    bool operator()(std::size_t size, const Chunk* b) const { return size < b->size; }
  };
  using FreeChunks = std::set<Chunk*, BySize>;

  struct Chunk {
    std::byte* data;
    std::size_t size;
    Bin* bin;
    Chunk* previous = nullptr;  ///< The neighbours within the region.
    Chunk* next = nullptr;
    bool free = false;
    FreeChunks::node_type node;  ///< Held while it is in use, so that freeing allocates nothing.
  };

  /// `name` is for messages.
  Arena(std::string name, std::unique_ptr<MemorySource> source);
  ~Arena();

  /// The chunk may be used on `stream` at once. Throws OutOfMemory.
  Chunk* allocate(std::size_t bytes, StreamImpl& stream);
  /// `users` are the streams that may still have work on the chunk.
  void free(Chunk* chunk, std::span<StreamImpl* const> users) noexcept;

  void set_limit(std::size_t bytes);
  /// Waits for pending frees, and releases every region that is wholly free.
  void trim();
  void reset_peak();
  MemoryStats stats();

  /// The free chunks of one stream and one size class.
  struct Bin {
    StreamImpl* stream = nullptr;
    FreeChunks chunks;
  };

 private:
  struct Pending {
    Chunk* chunk;
    std::vector<EventPtr> events;
  };

  Bin& bin_for(std::size_t bytes, StreamImpl& stream);
  Chunk* take(Bin& bin, std::size_t bytes);
  Chunk* take_under_pressure(Bin& bin, std::size_t bytes, StreamImpl& stream);
  bool grow(Bin& bin, std::size_t bytes);
  void merge_back(Chunk* chunk);
  void merge_last_freed();
  void collect_finished();
  void wait_for_oldest();
  void release_free_regions();
  void release_free_regions(Bin& bin, std::size_t smaller_than);
  MemoryStats stats_locked() const;

  std::string name_;
  std::unique_ptr<MemorySource> source_;
  std::mutex mutex_;
  /// Small, medium and large chunks come from separate regions, so that a long-lived one pins no far larger region.
  std::map<StreamImpl*, std::array<Bin, 3>> bins_;
  std::deque<Pending> pending_;
  /// The last chunk freed, still counted as in use. A loop is likely to ask for its size next.
  Chunk* unmerged_ = nullptr;
  MemoryStats stats_{.limit = std::numeric_limits<std::size_t>::max()};
};

}  // namespace rabbet::detail
