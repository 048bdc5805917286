#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "graph/polynomial.h"
#include "graph/size.h"

namespace rabbet::detail {

/// The lengths that one trace follows, the formulas that it made of them, and its guards.
/// One thread uses it until it is frozen, and any number afterwards.
class Symbols : public std::enable_shared_from_this<Symbols> {
 public:
  using Numbers = std::vector<std::int64_t>;
  enum class Sign : std::uint8_t { zero, not_zero, not_negative };
  /// No Size that varies reaches this magnitude.
  static constexpr std::int64_t largest = std::int64_t{1} << 60;

  /// `place` names the operation that is being traced.
  Symbols(Numbers examples, std::function<std::string()> place);

  std::size_t count() const { return count_; }
  Size size_of(std::size_t symbol) { return size_for({1, {symbol}}).value_or(examples_[symbol]); }
  /// Whether it is neither pinned nor a formula of others.
  bool is_free(std::size_t symbol) const { return !variables_[symbol].replacement; }
  /// What pinned it, or one that it is a formula of. Empty if it varies.
  std::string pinned_by(std::size_t symbol) const;

  /// Ends the trace. Nothing is pinned or guarded after this.
  void freeze();
  /// A length for each symbol, from those of the free ones.
  Numbers completed(Numbers lengths) const;
  /// The values of the formulas, for Size::at. Nothing if the lengths fail a guard.
  std::optional<Numbers> evaluate(Numbers lengths) const;

  // For Size.
  std::optional<Size> size_for(const Polynomial& formula);
  /// Without the symbols that are not free.
  const Polynomial& resolved(std::size_t formula);
  Polynomial quotient(const Polynomial& dividend, std::int64_t divisor);
  void pin(const Polynomial& formula, std::string_view why);
  void guard(const Polynomial& formula, Sign sign);

 private:
  /// A symbol or, after those, a quotient that is rounded down.
  struct Variable {
    Polynomial dividend;
    std::int64_t divisor = 0;
    std::optional<Polynomial> replacement;
    std::optional<Polynomial> first_replacement;
    std::string pinned_by;
  };

  Polynomial resolve(const Polynomial& formula);
  void collect_symbols(const Polynomial& formula, std::set<std::size_t>& found) const;
  void replace(std::size_t symbol, const Polynomial& formula, std::string_view why);
  void solve(const Polynomial& zero);
  /// Appends the quotients.
  bool extend(Numbers& lengths) const;

  std::size_t count_;
  std::function<std::string()> place_;
  Numbers examples_;  ///< By variable.
  std::vector<Variable> variables_;
  std::map<std::pair<Polynomial, std::int64_t>, std::size_t> quotients_;
  std::map<Polynomial, std::size_t> places_;
  std::vector<const Polynomial*> formulas_;
  std::map<std::size_t, Polynomial> resolved_;
  std::set<std::pair<Polynomial, Sign>> guards_;
  bool is_frozen_ = false;
};

}  // namespace rabbet::detail
