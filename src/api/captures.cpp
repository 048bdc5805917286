#include "api/captures.h"

#include <algorithm>
#include <atomic>

namespace rabbet::detail {

std::shared_ptr<const Snapshot> Snapshots::of(const TensorImpl& tensor) {
  Buffer& buffer = *tensor.buffer;
  const auto [begin, end] = byte_range(tensor);
  for (auto at = entries_.lower_bound({buffer.id(), nullptr, nullptr}); at != entries_.end(); ++at) {
    const auto [id, first, last] = at->first;
    if (id != buffer.id() || first > begin) break;
    if (last >= end && at->second.snapshot->version == buffer.version()) return at->second.snapshot;
  }
  credit_ += (end - begin) >> 10;
  return (entries_[{buffer.id(), begin, end}] = {tensor.buffer, buffer.snapshot(begin, end - begin)}).snapshot;
}

void Snapshots::prune() {
  credit_ += 64;
  if (credit_ < entries_.size()) return;
  credit_ = 0;
  std::erase_if(entries_, [](const auto& entry) { return entry.second.source.expired(); });
}

TensorImpl Captures::add(const TensorImpl& tensor, Snapshots* snapshots) {
  tensor.buffer->watch();
  if (!tensor.buffer->read_only()) versions_.try_emplace(tensor.buffer, tensor.buffer->version());
  if (snapshots == nullptr || element_count(tensor.shape) == 0) return tensor;
  const std::shared_ptr<const Snapshot> snapshot = snapshots->of(tensor);
  if (!snapshot->is_copied) {
    in_place_.emplace(snapshot, tensor.buffer->id());
    return tensor;
  }
  std::byte* data = snapshot->copy->data() + (tensor.data - snapshot->origin);
  return {tensor.dtype, tensor.shape, tensor.strides, tensor.device, snapshot->copy, data};
}

void Captures::add(const Captures& others, std::uint64_t moment) {
  writes_seen_ = 0;
  std::ranges::copy_if(others.versions_, std::inserter(versions_, versions_.end()),
                       [&](const auto& seen) { return seen.first->id() < moment; });
  std::ranges::copy_if(others.in_place_, std::inserter(in_place_, in_place_.end()),
                       [&](const auto& read) { return read.second < moment; });
  late_copies_seen_ = 0;
}

bool Captures::were_written() const {
  const std::uint64_t writes = Buffer::watched_writes();
  const std::atomic_ref seen(writes_seen_);
  if (seen.load(std::memory_order_relaxed) == writes) return false;
  if (std::ranges::any_of(versions_, [](const auto& read) { return read.first->version() != read.second; }))
    return true;
  seen.store(writes, std::memory_order_relaxed);
  return false;
}

bool Captures::were_shared() const {
  const std::uint64_t late_copies = Snapshot::late_copies();
  const std::atomic_ref seen(late_copies_seen_);
  if (seen.load(std::memory_order_relaxed) == late_copies) return false;
  if (std::ranges::any_of(in_place_, [](const auto& read) { return read.first->is_copied.load(); })) return true;
  seen.store(late_copies, std::memory_order_relaxed);
  return false;
}

}  // namespace rabbet::detail
