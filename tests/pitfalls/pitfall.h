// Faults that other engines shipped. Each runs on every device, eagerly and compiled.
#pragma once

#include <limits>
#include <tuple>

#include "support/support.h"

namespace rabbet::test {

using Floats = std::vector<float>;

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
constexpr float infinity = std::numeric_limits<float>::infinity();

class Pitfall : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) == "cuda" && !has_gpu()) GTEST_SKIP() << "no GPU";
    device = Device::parse(std::get<0>(GetParam()));
  }

  bool is_compiled() const { return std::get<1>(GetParam()) == "compiled"; }

  /// `body` as it is, or compiled.
  template <class F>
  Function::Body prepare(const F& body, const CompileOptions& options = {.tune = Tune::off}) const {
    return prepare_body(detail::adapt(body, std::index_sequence<>{}), options);
  }

  /// The first result of one call.
  template <class F>
  Tensor run(const F& body, const Tensors& arguments, Precision precision = Precision::f32) const {
    return prepare(body, {.precision = precision, .tune = Tune::off})(arguments).at(0);
  }

  Tensor floats(const Floats& values, const Shape& shape, DType dtype = DType::f32) const {
    return cast(from_host(values, shape), dtype).to(device);
  }

  Device device;

 private:
  Function::Body prepare_body(const Function::Body& body, const CompileOptions& options) const {
    if (!is_compiled()) return body;
    return [function = Function(body, options)](const Tensors& arguments) { return function.run(arguments); };
  }
};

inline Floats values(const Tensor& tensor) { return tensor.to(Device::cpu()).to_vector<float>(); }

/// Equal, with NaN equal to NaN.
inline auto are(const Floats& want, float tolerance = 0) {
  return testing::Pointwise(testing::NanSensitiveFloatNear(tolerance), want);
}

/// The least and the greatest value, which says more briefly than a list that all are one number.
inline Floats range_of(const Tensor& tensor) { return {min(tensor).item<float>(), max(tensor).item<float>()}; }

}  // namespace rabbet::test
