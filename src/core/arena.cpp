#include "core/arena.h"

#include <algorithm>
#include <utility>

#include "core/shapes.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

constexpr size_t largest_small_chunk = size_t{512} << 10;
constexpr size_t largest_medium_chunk = size_t{16} << 20;
constexpr size_t page_bytes = size_t{2} << 20;
constexpr size_t large_region_bytes = size_t{32} << 20;

/// Asking the driver is slow, so regions hold several chunks.
size_t region_size_for(size_t bytes) {
  return bytes <= largest_small_chunk ? page_bytes : std::max(round_up(bytes, page_bytes), large_region_bytes);
}

/// Folds `chunk->next` into `chunk`.
void absorb_next(Arena::Chunk* chunk) {
  const std::unique_ptr<Arena::Chunk> next(chunk->next);
  chunk->size += next->size;
  chunk->next = next->next;
  if (chunk->next != nullptr) chunk->next->previous = chunk;
}

}  // namespace

Arena::Arena(std::string name, std::unique_ptr<MemorySource> source)
    : name_(std::move(name)), source_(std::move(source)) {}

Arena::~Arena() { trim(); }

Arena::Chunk* Arena::allocate(size_t bytes, StreamImpl& stream) {
  const std::scoped_lock lock(mutex_);
  const size_t size = round_up(std::clamp(bytes, size_t{1}, size_t{1} << 62), alignment);
  if (unmerged_ != nullptr && unmerged_->size == size && unmerged_->bin->stream == &stream)
    return std::exchange(unmerged_, nullptr);
  collect_finished();
  Bin& bin = bin_for(size, stream);
  Chunk* chunk = take(bin, size);
  if (chunk == nullptr && size > largest_medium_chunk && size <= stats_.limit) {
    // Or sizes that keep rising would leave a region each. Larger ones stay, so a repeating pattern soon stops this.
    for (Bin& outgrown : std::span(bins_[&stream]).subspan(1)) release_free_regions(outgrown, region_size_for(size));
  }
  if (chunk == nullptr && grow(bin, region_size_for(size))) chunk = take(bin, size);
  if (chunk == nullptr && size <= stats_.limit) chunk = take_under_pressure(bin, size, stream);
  if (chunk == nullptr) {
    const MemoryStats now = stats_locked();
    const bool limited = now.limit != std::numeric_limits<size_t>::max();
    throw OutOfMemory(cat("out of memory on ", name_, ": asked for ", format_bytes(bytes), " with ",
                          format_bytes(now.in_use), " in use, ", format_bytes(now.reserved), " reserved, ",
                          "a largest free block of ", format_bytes(now.largest_free_block), " and ",
                          limited ? "a limit of " + format_bytes(now.limit) : "no limit set"));
  }
  stats_.in_use += chunk->size;
  stats_.peak = std::max(stats_.peak, stats_.in_use);
  return chunk;
}

void Arena::free(Chunk* chunk, std::span<StreamImpl* const> users) noexcept {
  const auto is_foreign = [&](const StreamImpl* user) { return user != chunk->bin->stream && user->asynchronous(); };
  try {
    try {
      std::vector<EventPtr> events;
      for (StreamImpl* user : users) {
        if (is_foreign(user)) events.push_back(user->record(StreamImpl::Timing::off));
      }
      if (!events.empty()) {
        const std::scoped_lock lock(mutex_);
        pending_.push_back({chunk, std::move(events)});
        return;
      }
    } catch (const std::exception&) {
      for (StreamImpl* user : users) user->synchronize();  // which, unlike an event, takes no memory
    }
    const std::scoped_lock lock(mutex_);
    merge_last_freed();
    unmerged_ = chunk;
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device is lost, and a chunk that may be busy is best left alone
  }
}

void Arena::set_limit(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  stats_.limit = bytes;
  merge_last_freed();
  if (stats_.reserved > bytes) release_free_regions();
}

void Arena::trim() {
  const std::scoped_lock lock(mutex_);
  merge_last_freed();
  while (!pending_.empty()) wait_for_oldest();
  release_free_regions();
}

void Arena::reset_peak() {
  const std::scoped_lock lock(mutex_);
  merge_last_freed();
  stats_.peak = stats_.in_use;
}

MemoryStats Arena::stats() {
  const std::scoped_lock lock(mutex_);
  collect_finished();
  return stats_locked();
}

Arena::Bin& Arena::bin_for(size_t bytes, StreamImpl& stream) {
  Bin& bin = bins_[&stream][bytes <= largest_small_chunk ? 0 : bytes <= largest_medium_chunk ? 1 : 2];
  if (bin.stream == nullptr) bin.stream = &stream;
  return bin;
}

Arena::Chunk* Arena::take(Bin& bin, size_t bytes) {
  const auto best = bin.chunks.lower_bound(bytes);
  if (best == bin.chunks.end()) return nullptr;
  Chunk* chunk = *best;
  if (chunk->size > bytes) {
    auto rest =
        std::make_unique<Chunk>(Chunk{chunk->data + bytes, chunk->size - bytes, &bin, chunk, chunk->next, true});
    bin.chunks.insert(rest.get());
    if (rest->next != nullptr) rest->next->previous = rest.get();
    chunk->next = rest.release();
  }
  chunk->node = bin.chunks.extract(best);
  chunk->size = bytes;
  chunk->free = false;
  return chunk;
}

/// Tries the remedies in order of their cost.
Arena::Chunk* Arena::take_under_pressure(Bin& bin, size_t bytes, StreamImpl& stream) {
  while (!pending_.empty()) {
    wait_for_oldest();
    if (Chunk* chunk = take(bin, bytes)) return chunk;
  }
  release_free_regions();
  if (grow(bin, region_size_for(bytes)) || grow(bin, bytes)) return take(bin, bytes);
  for (auto& [owner, bins] : bins_) {
    for (Bin& other : bins) {
      if (other.chunks.lower_bound(bytes) == other.chunks.end()) continue;
      stream.follow(*owner);
      return take(other, bytes);
    }
  }
  return nullptr;
}

bool Arena::grow(Bin& bin, size_t bytes) {
  if (bytes > stats_.limit || stats_.reserved > stats_.limit - bytes) return false;
  auto chunk = std::make_unique<Chunk>(Chunk{.size = bytes, .bin = &bin, .free = true});
  FreeChunks region{chunk.get()};  // first, so that nothing can fail once the memory is ours
  chunk->data = source_->acquire(bytes);
  if (chunk->data == nullptr) return false;
  stats_.reserved += bytes;
  bin.chunks.insert(region.extract(chunk.release()));
  return true;
}

void Arena::merge_back(Chunk* chunk) {
  stats_.in_use -= chunk->size;
  auto& chunks = chunk->bin->chunks;
  FreeChunks::node_type node = std::move(chunk->node);
  if (chunk->next != nullptr && chunk->next->free) {
    chunks.erase(chunk->next);
    absorb_next(chunk);
  }
  if (chunk->previous != nullptr && chunk->previous->free) {
    chunk = chunk->previous;
    chunks.erase(chunk);
    absorb_next(chunk);
  }
  chunk->free = true;
  node.value() = chunk;
  chunks.insert(std::move(node));
}

void Arena::merge_last_freed() {
  if (unmerged_ != nullptr) merge_back(std::exchange(unmerged_, nullptr));
}

void Arena::collect_finished() {
  merge_last_freed();
  // Stopping at the first busy one keeps an allocation's cost constant.
  while (!pending_.empty() && std::ranges::all_of(pending_.front().events, &EventImpl::done)) {
    merge_back(pending_.front().chunk);
    pending_.pop_front();
  }
}

void Arena::wait_for_oldest() {
  for (const EventPtr& event : pending_.front().events) event->synchronize();
  merge_back(pending_.front().chunk);
  pending_.pop_front();
}

void Arena::release_free_regions() {
  for (auto& [stream, bins] : bins_) {
    for (Bin& bin : bins) release_free_regions(bin, std::numeric_limits<size_t>::max());
  }
}

void Arena::release_free_regions(Bin& bin, size_t smaller_than) {
  const auto goes = [&](const Chunk* chunk) {
    return chunk->previous == nullptr && chunk->next == nullptr && chunk->size < smaller_than;
  };
  // A stream that is being captured cannot be waited for.
  if (std::ranges::none_of(bin.chunks, goes) || bin.stream->is_captured()) return;
  bin.stream->record(StreamImpl::Timing::off)->synchronize();  // free chunks may still have queued work
  for (auto at = bin.chunks.begin(); at != bin.chunks.end();) {
    if (!goes(*at)) {
      ++at;
      continue;
    }
    const std::unique_ptr<Chunk> region(*at);
    at = bin.chunks.erase(at);
    source_->release(region->data);
    stats_.reserved -= region->size;
  }
}

MemoryStats Arena::stats_locked() const {
  MemoryStats stats = stats_;
  for (const auto& [stream, bins] : bins_) {
    for (const Bin& bin : bins) {
      if (!bin.chunks.empty())
        stats.largest_free_block = std::max(stats.largest_free_block, (*bin.chunks.rbegin())->size);
    }
  }
  return stats;
}

}  // namespace rabbet::detail
