#include "plan/memory_planner.h"

#include <map>
#include <numeric>
#include <queue>
#include <set>

#include "core/arena.h"
#include "core/shapes.h"

namespace rabbet::detail {
namespace {

/// Best fit in a block that grows at its end.
class Gaps {
 public:
  size_t end() const { return end_; }

  size_t take(size_t bytes) {
    if (const auto best = by_size_.lower_bound({bytes, 0}); best != by_size_.end()) {
      const auto [size, offset] = *best;
      erase(offset);
      if (size > bytes) insert(offset + bytes, size - bytes);
      return offset;
    }
    const size_t offset = absorb_gap_before(end_);
    end_ = offset + bytes;
    return offset;
  }

  void give(size_t offset, size_t bytes) {
    size_t end = offset + bytes;
    if (by_offset_.contains(end)) end += erase(end);
    offset = absorb_gap_before(offset);
    insert(offset, end - offset);
  }

 private:
  /// Returns where the gap that ends at `offset` began, or `offset` if there is none.
  size_t absorb_gap_before(size_t offset) {
    const auto after = by_offset_.lower_bound(offset);
    if (after == by_offset_.begin()) return offset;
    const auto [start, size] = *std::prev(after);
    if (start + size != offset) return offset;
    erase(start);
    return start;
  }

  void insert(size_t offset, size_t size) {
    by_offset_[offset] = size;
    by_size_.emplace(size, offset);
  }

  size_t erase(size_t offset) {
    const size_t size = by_offset_.extract(offset).mapped();
    by_size_.erase({size, offset});
    return size;
  }

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t end_ = 0;
};

}  // namespace

MemoryLayout plan_memory(std::span<const Lifetime> lifetimes) {
  const auto padded = [&](size_t i) { return round_up(std::max<size_t>(lifetimes[i].bytes, 1), Arena::alignment); };
  MemoryLayout layout{.offsets = std::vector<size_t>(lifetimes.size())};
  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return lifetimes[i].first; });
  Gaps gaps;
  using Ending = std::pair<size_t, size_t>;  // the last step, and the lifetime
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> live;
  for (const size_t i : order) {
    for (; !live.empty() && live.top().first < lifetimes[i].first; live.pop())
      gaps.give(layout.offsets[live.top().second], padded(live.top().second));
    layout.offsets[i] = gaps.take(padded(i));
    live.emplace(lifetimes[i].last, i);
  }
  layout.bytes = gaps.end();
  return layout;
}

}  // namespace rabbet::detail
