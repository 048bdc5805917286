#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace rabbet::detail {

/// With integer coefficients, over numbered variables. Equal polynomials have equal terms.
class Polynomial {
 public:
  using Monomial = std::vector<std::size_t>;  ///< Its variables, sorted, with one entry for each power.

  /// Graded, so that multiplying keeps the order and long division ends.
  struct Order {
    bool operator()(const Monomial& a, const Monomial& b) const {
      return a.size() != b.size() ? a.size() < b.size() : a < b;
    }
  };
  using Terms = std::map<Monomial, std::int64_t, Order>;

  Polynomial(std::int64_t coefficient = 0, const Monomial& monomial = {}) { add(monomial, coefficient); }

  const Terms& terms() const { return terms_; }
  std::optional<std::int64_t> constant() const;
  /// The greatest common divisor of its coefficients.
  std::int64_t content() const;
  /// The sum of its coefficients' magnitudes.
  double weight() const;
  /// Nothing if that might not fit 63 bits.
  std::optional<std::int64_t> at(std::span<const std::int64_t> variables) const;
  /// Nothing if there is a remainder.
  std::optional<Polynomial> divided_by(const Polynomial& divisor) const;

  // Coefficients wrap around.
  friend Polynomial operator+(Polynomial a, const Polynomial& b);
  friend Polynomial operator*(const Polynomial& a, const Polynomial& b);
  friend Polynomial operator-(const Polynomial& a, const Polynomial& b) { return a + b * -1; }
  bool operator==(const Polynomial& other) const { return terms_ == other.terms_; }
  bool operator<(const Polynomial& other) const { return terms_ < other.terms_; }

 private:
  void add(const Monomial& monomial, std::uint64_t coefficient);

  Terms terms_;
};

}  // namespace rabbet::detail
