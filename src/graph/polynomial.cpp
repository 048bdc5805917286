#include "graph/polynomial.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

namespace rabbet::detail {

void Polynomial::add(const Monomial& monomial, std::uint64_t coefficient) {
  std::int64_t& sum = terms_[monomial];
  sum = static_cast<std::int64_t>(sum + coefficient);
  if (sum == 0) terms_.erase(monomial);
}

std::optional<std::int64_t> Polynomial::constant() const {
  if (terms_.empty()) return 0;
  const auto& [monomial, coefficient] = *terms_.rbegin();
  return monomial.empty() ? std::optional(coefficient) : std::nullopt;
}

std::int64_t Polynomial::content() const {
  std::int64_t common = 0;
  for (const auto& [monomial, coefficient] : terms_) common = std::gcd(common, coefficient);
  return common;
}

double Polynomial::weight() const {
  double sum = 0;
  for (const auto& [monomial, coefficient] : terms_) sum += std::abs(static_cast<double>(coefficient));
  return sum;
}

std::optional<std::int64_t> Polynomial::at(std::span<const std::int64_t> variables) const {
  std::int64_t sum = 0;
  for (const auto& [monomial, coefficient] : terms_) {
    std::int64_t term = coefficient;
    for (const std::size_t variable : monomial) {
      if (__builtin_mul_overflow(term, variables[variable], &term)) return std::nullopt;
    }
    if (__builtin_add_overflow(sum, term, &sum)) return std::nullopt;
  }
  return sum;
}

std::optional<Polynomial> Polynomial::divided_by(const Polynomial& divisor) const {
  if (divisor.terms_.empty()) return std::nullopt;
  const auto& [lead, factor] = *divisor.terms_.rbegin();
  Polynomial quotient;
  for (Polynomial rest = *this; !rest.terms_.empty();) {
    const auto& [monomial, coefficient] = *rest.terms_.rbegin();
    if (!std::ranges::includes(monomial, lead) || rest.weight() > 0x1p62 || coefficient % factor != 0)
      return std::nullopt;
    Monomial others;
    std::ranges::set_difference(monomial, lead, std::back_inserter(others));
    const Polynomial term(coefficient / factor, others);
    quotient = quotient + term;
    rest = rest - term * divisor;
  }
  return quotient;
}

Polynomial operator+(Polynomial a, const Polynomial& b) {
  for (const auto& [monomial, coefficient] : b.terms_) a.add(monomial, coefficient);
  return a;
}

Polynomial operator*(const Polynomial& a, const Polynomial& b) {
  Polynomial product;
  for (const auto& [left, x] : a.terms_) {
    for (const auto& [right, y] : b.terms_) {
      Polynomial::Monomial both;
      std::ranges::merge(left, right, std::back_inserter(both));
      product.add(both, static_cast<std::uint64_t>(x) * y);
    }
  }
  return product;
}

}  // namespace rabbet::detail
