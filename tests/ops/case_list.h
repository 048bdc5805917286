// How cases are written down.
#pragma once

#include <initializer_list>

#include "ops/cases.h"

namespace rabbet::test::cases {

using enum DType;
using enum Layout;
using enum Accuracy;

inline Tensors results(const Tensor& only) { return {only}; }
inline Tensors results(const Tensors& several) { return several; }
inline Tensors results(const TopK& top) { return {top.values, top.indices}; }

/// The NumPy check evaluates the same text, so keep to calls, operators, numbers and braces.
#define CALL(...)                                                                                                \
  Call {                                                                                                         \
    #__VA_ARGS__,                                                                                                \
        []([[maybe_unused]] const Tensor& a, [[maybe_unused]] const Tensor& b, [[maybe_unused]] const Tensor& c, \
           [[maybe_unused]] const Tensor& d, [[maybe_unused]] const Tensor& e,                                   \
           [[maybe_unused]] Device device) { return results(__VA_ARGS__); }                                      \
  }

constexpr Values between(double low, double high) { return {Values::Kind::real, low, high}; }
constexpr Values whole(double low, double high) { return {Values::Kind::whole, low, high}; }
constexpr Values special{Values::Kind::special};
constexpr Values spiked{Values::Kind::spiked};
constexpr Values one_nan{Values::Kind::one_nan};
struct Captured {};
constexpr Captured captured;

/// An argument whose type and layout may be left to the variant.
struct Pattern {
  Shape shape;
  std::optional<DType> dtype;
  std::optional<Layout> layout;
  Values values;
  bool is_captured = false;

  void set(DType given) { dtype = given; }
  void set(Layout given) { layout = given; }
  void set(Values given) { values = given; }
  void set(Captured /*tag*/) { is_captured = true; }
};

/// Takes any of a dtype, a layout, values and `captured`.
template <class... Traits>
Pattern in(std::initializer_list<std::int64_t> shape, Traits... traits) {
  Pattern pattern{shape};
  (pattern.set(traits), ...);
  return pattern;
}

struct Variant {
  Variant(DType type, Layout of_arguments = row_major)
      : Variant(type, of_arguments, of_arguments == nhwc ? nhwc : row_major) {}
  Variant(DType type, Layout of_arguments, Layout of_results) : dtype(type), layout(of_arguments), output(of_results) {}
  DType dtype;
  Layout layout;
  Layout output;
};

struct Extras {
  std::optional<Accuracy> accuracy;
  Writes writes = Writes::nothing;
  Call meaning;
  Precision precision = Precision::f32;
};

class CaseList {
 public:
  /// Later cases belong to this family, which is one test.
  void begin(std::string_view family, Accuracy accuracy);
  /// One case for each variant.
  void add(const Call& call, std::initializer_list<Pattern> arguments, std::initializer_list<Variant> variants = {f32},
           const Extras& extras = {});

  std::vector<Case> cases;

 private:
  std::string_view family_;
  Accuracy accuracy_ = summed;
};

void add_elementwise(CaseList& list);
void add_movement(CaseList& list);
void add_reductions(CaseList& list);
void add_linalg(CaseList& list);
void add_layers(CaseList& list);

}  // namespace rabbet::test::cases
