#pragma once

#include <cstddef>
#include <list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace rabbet::detail {

/// A map that forgets its least recently used entry when it is full. Not thread-safe.
template <class T>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}
  LruCache(const LruCache&) = delete;
  LruCache& operator=(const LruCache&) = delete;

  T* find(std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  T& put(std::string_view key, T value) {
    if (T* old = find(key)) return *old = std::move(value);
    Entries added;  // joins the others once nothing can fail
    added.emplace_front(key, std::move(value));
    index_.emplace(added.front().first, added.begin());
    entries_.splice(entries_.begin(), added);
    if (index_.size() > capacity_) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

  /// Both go from the most recently used to the least.
  template <class F>
  void for_each(const F& visit) const {
    for (const auto& entry : entries_) visit(entry.second);
  }
  template <class F>
  void erase_if(const F& goes) {
    entries_.remove_if([&](const auto& entry) { return goes(entry.second) && index_.erase(entry.first) > 0; });
  }

  void clear() {
    index_.clear();
    entries_.clear();
  }

 private:
  using Entries = std::list<std::pair<std::string, T>>;
  std::size_t capacity_;
  Entries entries_;
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace rabbet::detail
