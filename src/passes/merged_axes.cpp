#include "passes/merged_axes.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace rabbet::detail {
namespace {

bool is_varying(const Factor& factor) { return factor.size.varies(); }

/// Neighbours that are fixed become one.
class FactorQueue {
 public:
  FactorQueue(const Factors& all, std::span<const std::int64_t> capacity) : capacity_(capacity) {
    std::for_each(all.rbegin(), all.rend(), [&](const Factor& factor) { put_back(factor); });
  }

  /// The next factors, whose product is `size`.
  std::optional<Factors> take(const Size& size) {
    Factors taken;
    for (Polynomial rest = size.polynomial(); rest != 1;) {
      if (const std::optional<std::int64_t> number = rest.constant()) {
        if (!take_fixed(*number)) return std::nullopt;
        taken.push_back({*number});
        break;
      }
      if (queue_.empty()) return std::nullopt;
      const std::optional<Polynomial> left = rest.divided_by(queue_.front().polynomial());
      if (!left) return taken.empty() ? take_equivalent(size) : std::nullopt;
      rest = *left;
      taken.push_back(queue_.front());
      queue_.pop_front();
    }
    return taken;
  }

 private:
  void put_back(Factor factor) {
    if (!is_varying(factor) && !queue_.empty() && !is_varying(queue_.front())) {
      factor.size = factor.size * queue_.front().size;
      queue_.pop_front();
    }
    if (!factor.size.is(1)) queue_.push_front(std::move(factor));
  }

  bool take_fixed(std::int64_t number) {
    if (number == 1) return true;
    if (queue_.empty() || is_varying(queue_.front()) || queue_.front().size.example() % number != 0) return false;
    const std::int64_t left = queue_.front().size.example() / number;
    queue_.pop_front();
    put_back({left});
    return true;
  }

  /// For a length that equals another formula only by a guard, as n does n / 4 * 4. The reshape's own guard proves
  /// that for one pair.
  std::optional<Factors> take_equivalent(const Size& size) {
    if (!is_varying(queue_.front()) || std::exchange(has_guessed_, true)) return std::nullopt;
    const std::int64_t own = queue_.front().size.at(capacity_) / queue_.front().divisor;
    const std::int64_t wanted = size.at(capacity_);
    if (queue_.front().size.example() / queue_.front().divisor * wanted != size.example() * own) return std::nullopt;
    queue_.pop_front();
    if (own % wanted == 0) put_back({own / wanted});
    if (own % wanted != 0 && (wanted % own != 0 || !take_fixed(wanted / own))) return std::nullopt;
    return factors_of(size);
  }

  std::span<const std::int64_t> capacity_;
  std::deque<Factor> queue_;
  bool has_guessed_ = false;
};

}  // namespace

Factors factors_of(const Size& size) {
  if (!size.varies()) return {{size.example()}};
  const std::int64_t content = size.polynomial().content();
  return content == 1 ? Factors{{size}} : Factors{{size, content}, {content}};
}

bool has_gaps(const Factors& axis) { return !axis.empty() && std::any_of(axis.begin() + 1, axis.end(), is_varying); }

std::optional<std::vector<Factors>> regroup(const Factors& all, const Sizes& shape,
                                            std::span<const std::int64_t> capacity) {
  FactorQueue queue(all, capacity);
  std::vector<Factors> axes;
  for (const Size& size : shape) {
    std::optional<Factors> axis = queue.take(size);
    if (!axis) return std::nullopt;
    axes.push_back(*std::move(axis));
  }
  return axes;
}

}  // namespace rabbet::detail
