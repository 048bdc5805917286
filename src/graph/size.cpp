#include "graph/size.h"

#include <algorithm>

#include "graph/symbols.h"

namespace rabbet::detail {
namespace {

constexpr std::size_t most_terms = 16;
constexpr std::size_t highest_degree = 8;

std::uint64_t bits_of(const Size& size) { return size.example(); }

}  // namespace

bool Size::varies() const { return symbols_ && !symbols_->resolved(formula_).constant(); }

Polynomial Size::polynomial() const { return symbols_ ? symbols_->resolved(formula_) : example_; }

std::int64_t Size::pinned(std::string_view why) const {
  if (varies()) symbols_->pin(polynomial(), why);
  return example_;
}

bool Size::is(const Size& other) const {
  return example_ == other.example_ && (symbols_of(*this, other) == nullptr || polynomial() == other.polynomial());
}

Symbols* Size::symbols_of(const Size& a, const Size& b) {
  return a.varies() ? a.symbols_.get() : b.varies() ? b.symbols_.get() : nullptr;
}

Size Size::combined(const Size& a, const Size& b, std::uint64_t example, const Polynomial& formula, double weight) {
  Symbols& symbols = *symbols_of(a, b);
  const Polynomial::Terms& terms = formula.terms();
  const bool is_short = terms.size() <= most_terms && (terms.empty() || terms.rbegin()->first.size() <= highest_degree);
  if (is_short && weight < static_cast<double>(Symbols::largest)) {
    if (std::optional<Size> followed = symbols.size_for(formula)) return *std::move(followed);
  }
  for (const Size* operand : {&a, &b}) operand->pinned("has arithmetic on it that is too large to follow");
  return static_cast<std::int64_t>(example);
}

Size operator+(const Size& a, const Size& b) {
  if (Size::symbols_of(a, b) == nullptr) return static_cast<std::int64_t>(bits_of(a) + bits_of(b));
  const Polynomial x = a.polynomial();
  const Polynomial y = b.polynomial();
  return Size::combined(a, b, bits_of(a) + bits_of(b), x + y, x.weight() + y.weight());
}

Size operator-(const Size& a, const Size& b) { return a + b * -1; }

Size operator*(const Size& a, const Size& b) {
  if (Size::symbols_of(a, b) == nullptr) return static_cast<std::int64_t>(bits_of(a) * bits_of(b));
  const Polynomial x = a.polynomial();
  const Polynomial y = b.polynomial();
  return Size::combined(a, b, bits_of(a) * bits_of(b), x * y, x.weight() * y.weight());
}

Size operator/(const Size& a, const Size& b) {
  const std::int64_t example = a.example_ / b.example_ - static_cast<int>(a.example_ % b.example_ < 0);
  if (b.varies() && b > 0) {
    if (const std::optional<Polynomial> exact = a.polynomial().divided_by(b.polynomial()))
      return Size::combined(a, b, example, *exact, exact->weight());
    // Exporters spell one length in several ways, which only a guard can show to be equal.
    if (a.example_ % b.example_ == 0 && a.varies() && a == b * example) return example;
    b.pinned("divides by it");
  }
  if (!a.varies()) return example;
  return Size::combined(a, b, example, a.symbols_->quotient(a.polynomial(), b.example_), 0);
}

Polynomial Size::difference(const Size& a, const Size& b) {
  const auto tame = [](const Size& size) {
    return size.varies() ? size.polynomial() : std::clamp(size.example_, -2 * Symbols::largest, 2 * Symbols::largest);
  };
  return tame(a) - tame(b);
}

bool operator==(const Size& a, const Size& b) {
  const bool equal = a.example_ == b.example_;
  if (Symbols* symbols = Size::symbols_of(a, b))
    symbols->guard(Size::difference(a, b), equal ? Symbols::Sign::zero : Symbols::Sign::not_zero);
  return equal;
}

bool operator<(const Size& a, const Size& b) {
  const bool less = a.example_ < b.example_;
  if (Symbols* symbols = Size::symbols_of(a, b))
    symbols->guard(less ? Size::difference(b, a) - 1 : Size::difference(a, b), Symbols::Sign::not_negative);
  return less;
}

Size product_of(std::span<const Size> sizes) {
  Size product = 1;
  for (const Size& size : sizes) product = product * size;
  return product;
}

bool any_varies(std::span<const Size> sizes) { return std::ranges::any_of(sizes, &Size::varies); }

std::vector<std::int64_t> examples_of(std::span<const Size> sizes) {
  std::vector<std::int64_t> examples(sizes.size());
  std::ranges::transform(sizes, examples.begin(), &Size::example);
  return examples;
}

}  // namespace rabbet::detail
