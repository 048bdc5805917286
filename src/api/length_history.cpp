#include "api/length_history.h"

#include <algorithm>

#include "api/function.h"

namespace rabbet::detail {
namespace {

constexpr size_t early_shapes = 2;
constexpr size_t most_traces = 16;
// So many calls of one shape, among so many of any, earn it a plan.
constexpr int most_repeats = 32;
constexpr int window = 1024;
constexpr int calls_without_speculation = 64;

}  // namespace

bool LengthHistory::wants_range(const std::vector<Tensor>& arguments, std::string_view key, const LengthHints& hints) {
  if (first_.size() != arguments.size()) {
    std::vector<Shape> shapes;
    AxisKinds kinds;
    for (const Tensor& argument : arguments) kinds.emplace_back(shapes.emplace_back(header_of(argument).shape).size());
    for (const auto& [argument, axis, is_cache] : hints.axes) {
      if (argument < kinds.size() && axis < kinds[argument].size())
        kinds[argument][axis] = is_cache ? AxisKind::cache : AxisKind::free;
    }
    first_ = std::move(shapes);
    kinds_ = std::move(kinds);
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Shape& shape = header_of(arguments[i]).shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != first_[i][axis] && kinds_[i][axis] == AxisKind::fixed) kinds_[i][axis] = AxisKind::free;
    }
  }
  if (distrust_ > 0) --distrust_;
  if (!hints.axes.empty()) return true;
  const size_t hash = std::hash<std::string_view>()(key);
  if (early_.size() < early_shapes && !contains(early_, hash)) early_.push_back(hash);
  if (++calls_ == window) {
    calls_ = 0;
    repeats_.clear();
  }
  return !contains(early_, hash) && ++repeats_[hash] < most_repeats;
}

std::pair<LengthHistory::Entry*, RangedTrace::Match> LengthHistory::find(const std::vector<Tensor>& arguments) {
  std::erase_if(entries_, [](const Entry& entry) {
    return entry.common->captures.were_written() || entry.common->captures.were_shared();
  });
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->trace->speculates() != speculates()) continue;
    if (std::optional<RangedTrace::Match> match = entry->trace->match(arguments)) {
      entries_.splice(entries_.begin(), entries_, entry);
      return {&*entry, *std::move(match)};
    }
  }
  return {};
}

LengthHistory::Entry* LengthHistory::find(const RangedTrace& trace) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.trace.get() == &trace; });
  return found != entries_.end() ? &*found : nullptr;
}

void LengthHistory::add(Entry entry) {
  entries_.push_front(std::move(entry));
  if (entries_.size() > most_traces) entries_.pop_back();
}

void LengthHistory::stop_speculating() { distrust_ = calls_without_speculation; }

}  // namespace rabbet::detail
