#include "graph/symbols.h"

#include <algorithm>
#include <ranges>

#include "core/text.h"

namespace rabbet::detail {
namespace {

std::int64_t floored(std::int64_t dividend, std::int64_t divisor) {
  return dividend / divisor - static_cast<int>(dividend % divisor < 0);
}

bool is_in_range(std::optional<std::int64_t> value) {
  return value && *value > -Symbols::largest && *value < Symbols::largest;
}

}  // namespace

Symbols::Symbols(Numbers examples, std::function<std::string()> place)
    : count_(examples.size()), place_(std::move(place)), examples_(std::move(examples)), variables_(count_) {}

std::optional<Size> Symbols::size_for(const Polynomial& formula) {
  const std::optional<std::int64_t> example = formula.at(examples_);
  if (!example || !is_in_range(example)) return std::nullopt;
  Size size(*example);
  if (is_frozen_ || formula.constant()) return size;
  formulas_.reserve(formulas_.size() + 1);
  const auto [place, is_new] = places_.try_emplace(formula, formulas_.size());
  if (is_new) formulas_.push_back(&place->first);
  size.symbols_ = shared_from_this();
  size.formula_ = place->second;
  return size;
}

const Polynomial& Symbols::resolved(std::size_t formula) {
  if (const auto known = resolved_.find(formula); known != resolved_.end()) return known->second;
  return resolved_[formula] = resolve(*formulas_[formula]);
}

Polynomial Symbols::resolve(const Polynomial& formula) {
  Polynomial sum;
  for (const auto& [monomial, coefficient] : formula.terms()) {
    Polynomial term = coefficient;
    for (const std::size_t index : monomial) {
      const Variable variable = variables_[index];  // a new quotient moves them
      term = term * (index >= count_        ? quotient(resolve(variable.dividend), variable.divisor)
                     : variable.replacement ? resolve(*variable.replacement)
                                            : Polynomial(1, {index}));
    }
    sum = sum + term;
  }
  return sum;
}

Polynomial Symbols::quotient(const Polynomial& dividend, std::int64_t divisor) {
  Polynomial whole;
  for (const auto& [monomial, coefficient] : dividend.terms()) {
    if (monomial.empty() || coefficient % divisor == 0)
      whole = whole + Polynomial(floored(coefficient, divisor), monomial);
  }
  const Polynomial rest = dividend - whole * divisor;
  if (rest.constant()) return whole;
  if (!quotients_.contains({rest, divisor})) {
    variables_.push_back({rest, divisor});
    examples_.push_back(floored(rest.at(examples_).value_or(0), divisor));
    quotients_[{rest, divisor}] = variables_.size() - 1;
  }
  return whole + Polynomial(1, {quotients_[{rest, divisor}]});
}

void Symbols::collect_symbols(const Polynomial& formula, std::set<std::size_t>& found) const {
  for (const auto& [monomial, coefficient] : formula.terms()) {
    for (const std::size_t index : monomial) {
      if (index < count_) found.insert(index);
      if (index >= count_) collect_symbols(variables_[index].dividend, found);
    }
  }
}

void Symbols::replace(std::size_t symbol, const Polynomial& formula, std::string_view why) {
  Variable& variable = variables_[symbol];
  if (formula.constant()) variable.pinned_by = cat(place_(), ' ', why);
  variable.replacement = variable.first_replacement = formula;
  resolved_.clear();
}

void Symbols::pin(const Polynomial& formula, std::string_view why) {
  if (is_frozen_) return;
  std::set<std::size_t> symbols;
  collect_symbols(formula, symbols);
  for (const std::size_t symbol : symbols) replace(symbol, examples_[symbol], why);
}

void Symbols::guard(const Polynomial& formula, Sign sign) {
  if (is_frozen_ || formula.constant()) return;
  guards_.emplace(formula, sign);
  if (sign == Sign::zero) solve(formula);
}

/// Makes one symbol a formula of the others, such as a mask's length of the cache's. An equation that allows none
/// stays a guard alone.
void Symbols::solve(const Polynomial& zero) {
  for (const auto& [monomial, coefficient] : std::views::reverse(zero.terms())) {
    if (monomial.size() != 1 || monomial[0] >= count_) continue;
    const std::optional<Polynomial> value = (Polynomial(coefficient, monomial) - zero).divided_by(coefficient);
    if (!value || std::ranges::any_of(value->terms(), [](const auto& term) { return term.second < 0; })) continue;
    std::set<std::size_t> others;
    collect_symbols(*value, others);
    if (!others.contains(monomial[0]))
      return replace(monomial[0], *value, cat("needs it to be ", examples_[monomial[0]]));
  }
}

std::string Symbols::pinned_by(std::size_t symbol) const {
  const Variable& variable = variables_[symbol];
  if (!variable.replacement || !variable.replacement->constant()) return {};
  std::set<std::size_t> others;
  collect_symbols(variable.first_replacement.value_or(0), others);
  return others.empty() ? variable.pinned_by : pinned_by(*others.begin());
}

void Symbols::freeze() {
  for (std::size_t formula = 0; formula < formulas_.size(); ++formula) resolved(formula);
  for (std::size_t symbol = 0; symbol < count_; ++symbol) {
    if (is_free(symbol)) continue;
    Polynomial formula = resolve({1, {symbol}});
    guards_.emplace(formula - Polynomial(1, {symbol}), Sign::zero);
    variables_[symbol].replacement = std::move(formula);
  }
  is_frozen_ = true;
}

bool Symbols::extend(Numbers& lengths) const {
  for (const Variable& variable : std::span(variables_).subspan(count_)) {
    const std::optional<std::int64_t> dividend = variable.dividend.at(lengths);
    if (!dividend) return false;
    lengths.push_back(floored(*dividend, variable.divisor));
  }
  return true;
}

Symbols::Numbers Symbols::completed(Numbers lengths) const {
  Numbers variables = lengths;
  if (!extend(variables)) return lengths;
  for (std::size_t symbol = 0; symbol < count_; ++symbol) {
    if (const auto& formula = variables_[symbol].replacement) lengths[symbol] = formula->at(variables).value_or(0);
  }
  return lengths;
}

std::optional<Symbols::Numbers> Symbols::evaluate(Numbers lengths) const {
  if (!extend(lengths)) return std::nullopt;
  for (const auto& [formula, sign] : guards_) {
    const std::optional<std::int64_t> value = formula.at(lengths);
    if (!value || (sign == Sign::not_negative ? *value < 0 : (*value == 0) != (sign == Sign::zero)))
      return std::nullopt;
  }
  Numbers values;
  values.reserve(formulas_.size());
  for (const Polynomial* formula : formulas_) {
    const std::optional<std::int64_t> value = formula->at(lengths);
    if (!value || !is_in_range(value)) return std::nullopt;
    values.push_back(*value);
  }
  return values;
}

}  // namespace rabbet::detail
