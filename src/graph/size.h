// Integers that a trace follows as formulas of its arguments' lengths.
//
// A Size acts as its value in the call that is being traced, the example. Whatever code finds out about it becomes a
// guard, so the trace is proven for all the lengths that pass the guards.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace rabbet::detail {

class Polynomial;
class Symbols;

class Size {
 public:
  Size(std::int64_t value = 0) : example_(value) {}

  /// For messages. Nothing else may depend on it.
  std::int64_t example() const { return example_; }
  bool varies() const;
  /// Its value, which is then the only one that the trace serves.
  std::int64_t pinned(std::string_view why = "reads it as a number") const;
  /// Whether the two are equal at any lengths. It adds no guard.
  bool is(const Size& other) const;
  Polynomial polynomial() const;
  /// `values` come from Symbols::evaluate.
  std::int64_t at(std::span<const std::int64_t> values) const { return symbols_ ? values[formula_] : example_; }

  // These wrap around, as i64 does. What has no short formula pins its operands.
  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size operator-(const Size& a) { return Size() - a; }
  /// Rounds down. The divisor is positive.
  friend Size operator/(const Size& a, const Size& b);
  friend Size operator%(const Size& a, const Size& b) { return a - a / b * b; }

  friend bool operator==(const Size& a, const Size& b);
  friend bool operator<(const Size& a, const Size& b);
  friend bool operator>(const Size& a, const Size& b) { return b < a; }
  friend bool operator<=(const Size& a, const Size& b) { return !(b < a); }
  friend bool operator>=(const Size& a, const Size& b) { return !(a < b); }

 private:
  friend class Symbols;

  /// Null if both are fixed.
  static Symbols* symbols_of(const Size& a, const Size& b);
  /// Of two that are not both fixed. One that is near the end of i64 is compared as a smaller number.
  static Polynomial difference(const Size& a, const Size& b);
  static Size combined(const Size& a, const Size& b, std::uint64_t example, const Polynomial& formula, double weight);

  std::int64_t example_;
  std::shared_ptr<Symbols> symbols_;
  std::size_t formula_ = 0;
};

using Sizes = std::vector<Size>;

Size product_of(std::span<const Size> sizes);
bool any_varies(std::span<const Size> sizes);
std::vector<std::int64_t> examples_of(std::span<const Size> sizes);
inline Sizes as_sizes(std::span<const std::int64_t> numbers) { return {numbers.begin(), numbers.end()}; }

}  // namespace rabbet::detail
